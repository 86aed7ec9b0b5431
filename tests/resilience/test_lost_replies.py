"""Storage applies a write to a table, and its reply does not arrive."""

from functools import partial

import pytest

from support import codes
from support.data import ids, partitioned, rows
from support.faults import FaultyStorage
from support.holds import is_table_commit
from support.outcomes import at_once, stored_ids


@pytest.fixture
def storage(bucket):
    with FaultyStorage(bucket) as running:
        yield running


def table_call(operation, **body):
    return lambda api, id: api.table(id, operation, **body)


# Each change to a table that holds 0 and then 1, and the ids that it leaves.
CHANGES = {
    "insert": (lambda api, id: api.insert(id, rows([2])), [0, 1, 2]),
    "routed": (lambda api, id: api.insert(id, rows([2])), [0, 1, 2]),
    "merge": (lambda api, id: api.merge(id, rows([1, 2])), [0, 1, 2]),
    "update": (table_call("update", updates=[["id", "id + 1"]]), [1, 2]),
    "delete": (table_call("delete", predicate="id = 0"), [1]),
    "restore": (table_call("restore", version=1), [0]),
    "index": (table_call("create_scalar_index", column="id", index_type="BTREE"), [0, 1]),
    "column": (table_call("add_columns", new_columns=[{"name": "n", "expression": "id"}]), [0, 1]),
    "optimize": (table_call("optimize"), [0, 1]),
}


def test_a_commit_in_doubt_gives_code_17_and_keeps_its_files(serve, storage):
    api = serve(storage.root).admin
    partitioned(api, name="routed")
    for name in CHANGES:
        (api.insert if name == "routed" else api.create)(name, rows([0]))
        api.insert(name, rows([1]))
    cut_off = set()

    def hide_the_versions_of_each_table_once_it_commits(sent):
        if is_table_commit(sent) and (folder := sent.target.split("/")[3]) not in cut_off:
            cut_off.add(folder)
            sent.apply_silently()
            return sent.fail()
        # A repeated put finds the version taken, and nothing tells by whom.
        is_hidden = sent.command != "PUT" and "/_versions" in sent.target
        if is_hidden and any(f"/{it}/" in sent.target for it in set(cut_off)):
            return sent.fail()
        return sent.forward()

    with storage.following(hide_the_versions_of_each_table_once_it_commits):
        results = at_once([partial(change, api, name) for name, (change, _) in CHANGES.items()])
    assert dict(zip(CHANGES, results, strict=True)) == dict.fromkeys(CHANGES, codes.UNAVAILABLE)
    for name, (_, expected) in CHANGES.items():
        assert ids(api.query(name)) == expected, name


def misreporting_each_first_write(storage):
    """The server's client then sends the write again, and finds the file there."""
    seen = set()

    def rule(sent):
        if sent.command != "PUT" or sent.target in seen:
            return sent.forward()
        seen.add(sent.target)
        sent.apply_silently()
        return sent.fail(500)

    return storage.following(rule)


def test_a_new_tag_survives_a_retried_put(serve, storage):
    api = serve(storage.root).admin
    api.create("t", rows([0]))
    with misreporting_each_first_write(storage):
        api.table("t", "tags/create", tag="first", version=1)
    api.insert("t", rows([1]))
    assert ids(api.query("t", tag="first")) == [0]


def test_a_new_branch_survives_a_retried_put(serve, storage):
    api = serve(storage.root).admin
    api.create("t", rows([0]))
    with misreporting_each_first_write(storage):
        api.table("t", "branches/create", name="dev")
    api.insert("t", rows([1]), branch="dev")
    assert ids(api.query("t", branch="dev")) == [0, 1]
    assert stored_ids(api, "t") == [0]

"""An erasure beside writes that are under way, and what stock clients find after one."""

import time
from datetime import timedelta
from functools import partial

import pyarrow as pa
import pytest

from support import clients, contexts
from support.contexts import Memory
from support.faults import FaultyStorage
from support.holds import held, is_data_file, is_table_commit
from support.roots import files_holding

MARKER = "zq8marker4xv"
ERASURES = {
    "purge": lambda api: Memory(api, "memory$tenant=gone").call("forget", ids=["x"], purge=True),
    "drop": lambda api: api.table("memory$tenant=gone", "drop"),
}


@pytest.fixture
def storage(bucket):
    with FaultyStorage(bucket) as running:
        yield running


def share_a_partition(api, **properties):
    contexts.create(api, "bucket(tenant, 1) AS shared", name="memory", **properties)
    Memory(api, "memory").add(
        {"id": "old", "tenant": "kept", "text": "stays"},
        {"id": "x", "tenant": "gone", "text": MARKER},
    )


def open_directly(api):
    return clients.connect(api).open_table("shared.0", namespace_path=["memory"])


def add_through_server(api, id="new"):
    Memory(api, "memory$tenant=kept").add({"id": id, "text": "stays"})


def add_directly(api, id="new"):
    table = open_directly(api)
    record = table.search().where("id = 'old'").to_arrow()
    table.add(record.set_column(0, record.field("id"), pa.array([id])))


def data_files(root):
    return {path for path in root.files() if "$dataset/data/" in path}


def record_ids(api):
    """Read from the data files, which a count alone would leave unopened."""
    return sorted(api.query("memory")["id"].to_pylist())


@pytest.mark.parametrize(
    ("erasure", "mode", "add"),
    [
        ("purge", "independent", add_through_server),
        ("purge", "independent", add_directly),
        ("purge", "atomic", add_through_server),
        ("drop", "independent", add_through_server),
        ("drop", "independent", add_directly),
    ],
)
def test_an_erasure_spares_the_files_of_a_write_that_has_yet_to_commit(
    serve, storage, bucket, erasure, mode, add
):
    eraser, writer = serve(bucket).admin, serve(storage.root).admin
    share_a_partition(eraser, commit_mode=mode)
    before = data_files(bucket)
    with held(storage, partial(add, writer), is_data_file, applied=True) as write:
        (staged,) = data_files(bucket) - before
        # A bucket gives times in whole seconds, and the file is to be older than the erasure.
        time.sleep(1.1)
        ERASURES[erasure](eraser)
        assert staged in data_files(bucket)
    write.result()
    assert record_ids(eraser) == record_ids(writer) == ["new", "old"]


@pytest.mark.parametrize(
    ("erasure", "add"), [("purge", add_through_server), ("drop", add_directly)]
)
def test_a_commit_that_an_erasure_overtakes_lands_above_the_head(
    serve, storage, bucket, erasure, add
):
    eraser, writer = serve(bucket).admin, serve(storage.root).admin
    share_a_partition(eraser)
    with held(storage, partial(add, writer), is_table_commit) as write:
        ERASURES[erasure](eraser)
    write.result()
    assert record_ids(eraser) == record_ids(writer) == ["new", "old"]


def test_a_purge_that_loses_its_commits_to_appends_rewrites_once(serve, storage, bucket):
    eraser, writer = serve(storage.root).admin, serve(bucket, "--upkeep-interval=0s").admin
    share_a_partition(eraser)
    rewrites, added = [], []

    def append_first(sent):
        if is_data_file(sent):
            rewrites.append(sent.target)
        elif is_table_commit(sent) and rewrites and len(added) < 3:
            added.append(f"new{len(added)}")
            add_through_server(writer, added[-1])
        sent.forward()

    with storage.following(append_first):
        ERASURES["purge"](eraser)
    assert len(rewrites) == 1
    assert record_ids(writer) == ["new0", "new1", "new2", "old"]


@pytest.mark.filterwarnings("ignore:optimize.cleanup_older_than=0")
def test_a_slow_drop_spares_rows_that_follow_its_end(serve, storage, bucket):
    slow, other = serve(storage.root).admin, serve(bucket).admin
    share_a_partition(other)
    with held(storage, partial(ERASURES["drop"], slow), is_table_commit):
        ERASURES["drop"](other)
        Memory(other, "memory$tenant=gone").add({"id": "later", "text": "stays"})
    assert record_ids(other) == ["later", "old"]


def test_an_index_that_was_built_before_a_purge_is_refused(serve, storage, bucket):
    eraser, indexer = serve(bucket).admin, serve(storage.root).admin
    contexts.create(eraser, "bucket(tenant, 1) AS shared", name="memory")
    Memory(eraser, "memory").add({"id": "old", "tenant": "kept", "text": "stays"})
    Memory(eraser, "memory").add({"id": "x", "tenant": "gone", "text": MARKER})
    table = open_directly(indexer)
    with held(
        storage,
        partial(table.create_scalar_index, "text_payload", name="late"),
        lambda sent: sent.command == "PUT" and "/_indices/" in sent.target,
    ) as build:
        ERASURES["purge"](eraser)
    assert build.exception() is not None
    assert "late" not in [index.name for index in open_directly(eraser).list_indices()]


def test_lancedb_lists_versions_and_optimizes_after_a_purge(serve, root):
    api = serve(root).admin
    share_a_partition(api)
    open_directly(api).delete("id = 'none'")
    ERASURES["purge"](api)
    add_directly(api)

    table = open_directly(api)
    assert table.list_versions()[-1]["version"] == table.version
    table.optimize()
    add_through_server(api, "newer")
    open_directly(api).optimize(cleanup_older_than=timedelta(0))
    add_through_server(api, "newest")
    assert record_ids(api) == ["new", "newer", "newest", "old"]
    assert open_directly(api).to_arrow().num_rows == 4


@pytest.mark.parametrize("erasure", ERASURES)
def test_an_erasure_leaves_the_predicate_of_a_direct_delete_in_no_file(serve, directory, erasure):
    api = serve(directory).admin
    share_a_partition(api)
    open_directly(api).delete(f"text_payload = '{MARKER}'")
    assert any(path.endswith(".manifest") for path in files_holding(directory, MARKER))
    ERASURES[erasure](api)
    assert files_holding(directory, MARKER) == []
    assert record_ids(api) == ["old"]

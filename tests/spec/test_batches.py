"""BatchCreateTableVersions and BatchCommitTables: all or nothing, under races and crashes too."""

import threading
from concurrent.futures import ThreadPoolExecutor

import lance
import pytest

from support import clients, codes, generated
from support.api import ApiError, grant, refused
from support.data import ids, partitioned, rows, unique
from support.faults import FaultyStorage
from support.generated import rejected
from support.process import wait_until
from support.staging import Files, manifest_name, stage_row

FIRST = [{"start_version": 1, "end_version": 2}]


def commit(api, *operations):
    return api.call("POST", "/v1/table/batch-commit", {"operations": list(operations)})["results"]


def create_versions(api, *entries):
    return api.call("POST", "/v1/table/version/batch-create", {"entries": list(entries)})


def staged(api, id):
    """Creates a table with the row 1, and stages a version 2 that adds the row 2."""
    api.create(id, rows([1]))
    return stage_row(api, id, 2)


def stored(api, id):
    return ids(clients.dataset(api, id).to_table())


def test_versions_of_a_table_a_branch_and_a_partition_are_created_together(server):
    admin, name, contexts = server.admin, unique("t"), partitioned(server.admin)
    partition = f"{contexts}$tenant=acme"
    entries = [staged(admin, name), staged(admin, partition)]
    admin.table(name, "branches/create", name="dev")
    admin.insert(name, rows([7]), branch="dev")
    entries.append(stage_row(admin, name, 8, "dev"))

    writer = admin.with_key(grant("", "writer"))
    created = generated.tables(writer).batch_create_table_versions({"entries": entries}).versions
    assert [version.version for version in created] == [2, 2, 3]
    assert created[0].manifest_size == len(Files(admin, name).read(manifest_name(2)))
    assert admin.count(name, "id > 0", branch="dev") == 3
    for id in [name, partition]:
        clients.write(writer, id, rows([3]), "append")
        admin.insert(id, rows([4]))
        assert stored(admin, id) == [1, 2, 3, 4]
        assert all(".manifest-" not in path for path in Files(admin, id).paths("_versions"))


def test_one_taken_version_fails_the_batch_and_writes_nothing(admin, ns):
    entries = [staged(admin, f"{ns}${name}") for name in "ab"]
    admin.insert(f"{ns}$b", rows([7]))
    with rejected(codes.CONFLICT):
        generated.tables(admin).batch_create_table_versions({"entries": entries})
    assert (admin.versions(f"{ns}$a"), stored(admin, f"{ns}$b")) == ([1], [1, 7])
    create_versions(admin, entries[0])
    assert stored(admin, f"{ns}$a") == [1, 2]


def test_all_four_kinds_of_operation_commit_together(server):
    admin, (new, old, kept) = server.admin, (unique("t") for _ in range(3))
    admin.create(old, rows([1]))
    operations = [
        {"declare_table": {"id": [new], "properties": {"a": "b"}}},
        {"create_table_version": staged(admin, kept)},
        {"delete_table_versions": {"id": [kept], "ranges": FIRST}},
        {"deregister_table": {"id": [old]}},
    ]
    client = generated.tables(admin)
    with rejected(codes.TABLE_EXISTS):
        client.batch_commit_tables({"operations": [*operations, {"declare_table": {"id": [kept]}}]})
    assert ({new, old} & set(admin.tables()), admin.versions(kept)) == ({old}, [1])

    results = client.batch_commit_tables({"operations": operations}).results
    declared = results[0].declare_table
    assert results[1].create_table_version.version.version == 2
    assert results[2].delete_table_versions.deleted_count == 1
    assert results[3].deregister_table.id == [old]
    assert ({new, old} & set(admin.tables()), admin.versions(kept)) == ({new}, [2])
    lance.write_dataset(rows([5]), declared.location, storage_options=declared.storage_options)
    assert (stored(admin, new), stored(admin, kept)) == ([5], [1, 2])
    assert admin.namespace("", "describe").get("properties", {}) == {}


def test_tables_of_one_batch_cannot_share_a_location(admin, ns):
    location = unique("folder")
    with refused(codes.INVALID_INPUT, "overlaps"):
        commit(admin, *({"declare_table": {"id": [ns, it], "location": location}} for it in "ab"))
    assert admin.tables(ns) == []


def test_each_operation_needs_its_own_grant(admin, ns):
    contexts = partitioned(admin)
    own, foreign = staged(admin, f"{ns}$t"), staged(admin, f"{contexts}$tenant=acme")
    writer = admin.with_key(grant(ns, "writer"), grant(contexts, "admin", tenant="globex"))
    for operation in [
        {"create_table_version": foreign},
        {"declare_table": {"id": foreign["id"]}},
        {"declare_table": {"id": [unique()]}},
        {"declare_table": {"id": [ns, "u"], "location": "chosen"}},
        {"deregister_table": {"id": own["id"]}},
        {"delete_table_versions": {"id": own["id"], "ranges": FIRST}},
    ]:
        with refused(codes.DENIED):
            commit(writer, {"create_table_version": own}, operation)
    assert (admin.tables(ns), admin.versions(f"{ns}$t")) == (["t"], [1])


def test_what_cannot_be_one_batch_is_refused_by_name(admin, ns):
    version = {"create_table_version": staged(admin, f"{ns}$t")}
    declare, partition = {"declare_table": {"id": [ns, "u"]}}, [partitioned(admin), "tenant=acme"]
    everything = {"id": [ns, "t"], "ranges": [{"start_version": 0, "end_version": -1}]}
    for code, word, operations in [
        (codes.UNSUPPORTED, "two versions", [version, version]),
        (codes.UNSUPPORTED, "twice", [declare, declare]),
        (codes.UNSUPPORTED, "that it creates", [version, {"delete_table_versions": everything}]),
        (codes.UNSUPPORTED, "partition", [version, {"declare_table": {"id": partition}}]),
        (codes.INVALID_INPUT, "exactly one", [version | declare]),
        (codes.INVALID_INPUT, "exactly one", [version, {}]),
        (codes.INVALID_INPUT, "needs an id", [{"declare_table": {}}]),
        (codes.INVALID_INPUT, "--max-commit-operations", [declare] * 101),
    ]:
        with refused(code, word):
            commit(admin, *operations)
    assert (admin.tables(ns), admin.versions(f"{ns}$t")) == (["t"], [1])


def test_of_two_batches_for_the_same_versions_one_wins_whole(admin, ns):
    tables = [f"{ns}${name}" for name in "abc"]
    one = [staged(admin, id) for id in tables]
    other = [stage_row(admin, id, 3) for id in reversed(tables)]

    def attempt(entries):
        try:
            create_versions(admin, *entries)
        except ApiError as error:
            return error.code
        return None

    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(attempt, [one, other]))
    assert set(outcomes) == {None, codes.CONFLICT}
    assert [stored(admin, id) for id in tables] == [[1, 2 + outcomes.index(None)]] * 3


def direct(bucket, name):
    return lance.dataset(f"{bucket.uri}/{name}.lance", storage_options=bucket.storage_options)


def test_a_direct_commit_in_the_middle_of_a_batch_gets_it_taken_back(serve, bucket):
    reached, go = threading.Event(), threading.Event()

    def pause(exchange):
        if exchange.is_commit and "/c.lance/" in exchange.target:
            reached.set()
            go.wait()
        exchange.forward()

    with FaultyStorage(bucket) as storage, ThreadPoolExecutor(1) as pool:
        api = serve(storage.root).admin
        api.create("a", rows([0]))
        direct(bucket, "a").create_scalar_index("id", "BTREE")
        api.table("b", "declare")
        api.create("old", rows([1]))
        entries = [stage_row(api, "a", 2), stage_row(api, "b", 2), staged(api, "c")]
        opened_before = direct(bucket, "a")
        with storage.following(pause):
            others = [{"declare_table": {"id": ["new"]}}, {"deregister_table": {"id": ["old"]}}]
            versions = [{"create_table_version": entry} for entry in entries]
            batch = pool.submit(commit, api, *others, *versions)
            try:
                assert reached.wait(60)
                # Nobody can build on what the batch holds.
                for dataset in [opened_before, direct(bucket, "a")]:
                    with pytest.raises(Exception, match="cannot be written"):
                        lance.write_dataset(rows([9]), dataset, mode="append")
                with refused(codes.CONFLICT, "batch"):
                    api.insert("a", rows([9]))
                with refused(codes.CONFLICT, "batch"):
                    api.table("a", "version/delete", ranges=FIRST)
                lance.write_dataset(rows([7]), direct(bucket, "c"), mode="append")
            finally:
                go.set()
            with refused(codes.CONFLICT):
                batch.result()

        assert api.tables() == ["a", "b", "c", "old"]
        assert [ids(direct(bucket, name).to_table()) for name in "abc"] == [[0], [], [1, 7]]
        assert ids(direct(bucket, "a").to_table(filter="id = 0")) == [0]
        assert len(direct(bucket, "a").describe_indices()) == 1
        for name in "ab":
            lance.write_dataset(rows([8]), direct(bucket, name), mode="append")
            api.insert(name, rows([9]))
        assert [stored(api, name) for name in "ab"] == [[0, 8, 9], [8, 9]]


def test_batches_that_a_crash_cut_short_are_finished_or_taken_back(serve, bucket):
    """One dies before its second table is held, the other before that table is released."""
    undecided, decided = threading.Event(), threading.Event()

    def stall(exchange):
        is_release = "if-none-match" not in exchange.headers
        if exchange.is_commit and "/b.lance/" in exchange.target:
            undecided.set()
            exchange.hang()
        elif exchange.is_commit and "/d.lance/" in exchange.target and is_release:
            decided.set()
            exchange.hang()
        else:
            exchange.forward()

    with FaultyStorage(bucket) as storage, ThreadPoolExecutor(2) as pool:
        doomed = serve(storage.root)
        api = doomed.admin
        a, b, c, d = ({"create_table_version": staged(api, name)} for name in "abcd")
        prune = {"delete_table_versions": {"id": ["c"], "ranges": FIRST}}
        with storage.following(stall):
            pool.submit(commit, api, a, b, {"declare_table": {"id": ["never"]}})
            pool.submit(commit, api, c, d, prune, {"declare_table": {"id": ["new"]}})
            assert undecided.wait(60)
            assert decided.wait(60)
            doomed.process.kill()
            doomed.process.wait()

    api = serve(bucket).admin
    wait_until(lambda: (api.versions("a"), api.versions("c")) == ([1, 2, 3], [2]), "both settle")
    assert api.tables() == ["a", "b", "c", "d", "new"]
    for name in "abcd":
        lance.write_dataset(rows([9]), direct(bucket, name), mode="append")
    assert [stored(api, name) for name in "abcd"] == [[1, 9], [1, 9], [1, 2, 9], [1, 2, 9]]

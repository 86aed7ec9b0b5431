"""Compaction, pruning, repartition and schema changes beside other writers and idle clients."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import clients, codes
from support.api import refused
from support.data import ids, partitioned, rows, rows_of
from support.faults import FaultyStorage
from support.holds import held, is_data_file, is_table_commit
from support.outcomes import stored_ids
from support.process import wait_until

ACME = "t$tenant=acme"


@pytest.fixture
def storage(bucket):
    with FaultyStorage(bucket) as running:
        yield running


def open_directly(api):
    return clients.connect(api).open_table("tenant.acme", namespace_path=["t"])


def versions_in_storage(root):
    return {path for path in root.files() if "$dataset/_versions/" in path}


def fragments(api):
    return api.table(ACME, "stats")["fragment_stats"]["num_fragments"]


def test_direct_adds_after_a_snapshot_survive_pruning(serve, directory):
    api = serve(directory).admin
    partitioned(api, name="t")
    api.insert("t", rows([0]))
    api.table("t", "tags/create", tag="snapshot", version=0)
    table = open_directly(api)
    for n in [1, 2, 3, 4]:
        table.add(rows([n]))

    pruner = serve(directory, "--upkeep-interval=200ms", "--version-retention=1s")
    wait_until(lambda: 2 not in api.versions(ACME), "the first direct add's version is pruned")
    pruner.stop()
    fresh = serve(directory).admin
    assert ids(fresh.query("t")) == stored_ids(fresh, ACME) == [0, 1, 2, 3, 4]
    assert ids(fresh.query("t", tag="snapshot")) == [0]


@pytest.mark.parametrize("base", ["pruned", "tagged"])
def test_a_compaction_that_outlasts_retention_undoes_no_change(serve, storage, bucket, base):
    slow = serve(storage.root).admin
    other = serve(bucket, "--upkeep-interval=200ms", "--version-retention=1s").admin
    partitioned(other, name="t")
    other.insert("t", rows([0, 1]))
    other.insert("t", rows([2, 3]))
    if base == "tagged":
        other.table("t", "tags/create", tag="snapshot", version=0)
    with held(storage, lambda: slow.table("t", "optimize"), is_data_file) as compaction:
        other.table("t", "delete", predicate="id = 0")
        other.merge("t", rows([2], agent="changed"))
        changed = max(other.versions(ACME))
        other.insert("t", rows([4]))
        wait_until(lambda: changed not in other.versions(ACME), "the changes are pruned")
    compaction.result()
    assert stored_ids(other, ACME) == [1, 2, 3, 4]
    assert ids(other.query("t", filter="agent = 'changed'")) == [2]


def test_compaction_keeps_up_with_the_server_s_own_appends(serve, storage):
    api = serve(storage.root).admin
    partitioned(api, name="t")
    api.insert("t", rows([0]))
    numbers, stop = itertools.count(1), threading.Event()

    def commit_slowly(sent):
        # Appends queue up meanwhile, so one is always ready for the next version.
        if is_table_commit(sent):
            time.sleep(0.05)
        sent.forward()

    def append():
        while not stop.is_set():
            api.insert("t", rows([next(numbers)]))

    counts = [0]

    def has_compacted():
        time.sleep(0.2)
        counts.append(fragments(api))
        assert counts[-1] < 100
        return counts[-1] < counts[-2]

    with storage.following(commit_slowly), ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(append) for _ in range(4)]
        try:
            wait_until(has_compacted, "fragments are joined")
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    assert stored_ids(api, ACME) == list(range(next(numbers)))


@pytest.mark.parametrize("step", [is_data_file, is_table_commit], ids=["copying", "sealing"])
def test_a_repartition_succeeds_while_another_replica_writes(serve, storage, bucket, step):
    mover, writer = serve(storage.root).admin, serve(bucket).admin
    partitioned(writer, "agent", name="t")
    writer.insert("t", rows([0]))
    writer.partition("t", "evolve", partition_by="tenant")
    with held(storage, lambda: mover.partition("t", "repartition"), step) as repartition:
        writer.insert("t", rows([1]))
        # A replica that starts takes up the jobs that it finds, whoever is running them.
        serve(bucket)
        wait_until(
            lambda: {found["spec_id"] for found in writer.partitions("t")} == {2},
            "another replica has moved the rows",
        )
    repartition.result()
    assert stored_ids(mover, ACME) == [0, 1]


def test_a_change_to_a_partition_that_is_moved_and_deleted_meanwhile_is_a_conflict(
    serve, storage, bucket
):
    slow, mover = serve(storage.root).admin, serve(bucket).admin
    partitioned(mover, "agent", name="t")
    mover.insert("t", rows_of(("acme", "bot"), ("gone", "bot")))
    mover.partition("t", "evolve", partition_by="tenant")

    def update():
        slow.table("t", "update", predicate="id = 0", updates=[["id", "5"]])

    def reads_rows(sent):
        return sent.command == "GET" and "$dataset/data/" in sent.target

    with held(storage, update, reads_rows) as late:
        mover.partition("t", "repartition")
        # An erasure deletes the files that a repartition has left for readers.
        mover.table("t$tenant=gone", "drop")
    with refused(codes.CONFLICT):
        late.result()
    update()
    assert ids(mover.query("t")) == [5]


def test_a_slow_replica_does_not_repeat_a_finished_schema_change(serve, storage, bucket):
    slow, writer = serve(storage.root).admin, serve(bucket).admin
    partitioned(writer, name="t")
    writer.insert("t", rows([0]))
    column = {"name": "n", "expression": "id + 1"}
    with held(storage, lambda: slow.table("t", "add_columns", new_columns=[column]), is_data_file):
        writer.insert("t", rows([1]))
        serve(bucket)
        wait_until(lambda: "n" in writer.query("t").column_names, "the new replica has added it")
        writer.table("t", "drop_columns", columns=["n"])
        before = versions_in_storage(bucket)
    assert versions_in_storage(bucket) == before
    writer.insert("t", rows([2]))
    assert slow.query("t").sort_by("id") == rows([0, 1, 2])


@pytest.mark.parametrize("way", ["server", "direct"])
def test_a_restore_does_not_undo_a_schema_change_that_is_under_way(serve, storage, bucket, way):
    slow, other = serve(storage.root).admin, serve(bucket).admin
    partitioned(other, name="t")
    other.insert("t", rows([0]))
    table = clients.dataset(other, "t$tenant.acme")
    column = {"name": "n", "expression": "id + 1"}

    def alter():
        slow.table("t", "add_columns", new_columns=[column])

    with held(storage, alter, is_table_commit, applied=True) as altering:
        if way == "server":
            with refused(codes.CONFLICT, "being changed"):
                other.table(ACME, "restore", version=1)
        else:
            with pytest.raises(OSError, match=r"(?i)commit"):
                table.restore()
    altering.result()
    assert other.query("t")["n"].to_pylist() == [1]


def test_a_snapshot_that_is_refused_leaves_no_tag_to_block_an_erasure(serve, storage, bucket):
    slow, other = serve(storage.root).admin, serve(bucket).admin
    partitioned(other, name="t")
    other.insert("t", rows_of(("acme", "bot"), ("globex", "bot")))

    def is_tag(sent):
        return sent.command == "PUT" and "/tags/" in sent.target

    def snapshot():
        with refused(codes.TABLE_NOT_FOUND):
            slow.table("t", "tags/create", tag="s", version=1)

    with held(storage, snapshot, is_tag, applied=True) as tagging:
        other.table("t$tenant=globex", "drop")
    tagging.result()
    assert other.table(ACME, "tags/list")["tags"] == {}


def test_a_direct_restore_brings_back_no_pruned_version(serve, root):
    api = serve(root).admin
    partitioned(api, name="t")
    for n in range(3):
        api.insert("t", rows([n]))
    api.table(ACME, "tags/create", tag="first", version=1)
    api.table("t", "optimize", retention="0s")
    kept = api.versions(ACME)
    table = open_directly(api)
    table.restore(1)
    table.add(rows([3]))
    assert sorted(api.versions(ACME)) == [*sorted(kept), max(kept) + 1, max(kept) + 2]
    assert ids(api.query("t")) == ids(open_directly(api).to_arrow()) == [0, 3]


def test_a_branch_that_is_named_like_a_folder_of_lance_keeps_its_new_column(admin, ns):
    table, branch = f"{ns}$t", "_transactions"
    admin.create(table, rows([1]))
    admin.table(table, "branches/create", name=branch)
    column = {"name": "n", "expression": "id + 1"}
    admin.table(table, "add_columns", new_columns=[column], branch=branch)
    assert admin.query(table, branch=branch)["n"].to_pylist() == [2]


def test_an_idle_handle_reads_within_retention_and_appends_after_a_prune(serve, root):
    api = serve(root).admin
    partitioned(api, name="t")
    api.insert("t", rows([0]))
    api.insert("t", rows([1]))
    reader, writer = open_directly(api), open_directly(api)
    # Retention counts from when a version was replaced, and not from when it was made.
    time.sleep(3)
    api.insert("t", rows([2]))
    assert api.table("t", "optimize", retention="3s")["versions_removed"] == 1
    assert ids(reader.to_arrow()) == [0, 1]

    api.table("t", "optimize", retention="0s")
    writer.add(rows([3]))
    assert ids(writer.to_arrow()) == ids(api.query("t")) == [0, 1, 2, 3]


def test_a_pruned_version_is_neither_restored_nor_given_a_name(admin, ns):
    table = f"{ns}$t"
    admin.create(table, rows([0]))
    admin.insert(table, rows([1]))
    admin.table(table, "optimize", retention="0s")
    head = max(admin.versions(table))
    admin.table(table, "tags/create", tag="kept", version=head)
    for operation, body in [
        ("restore", {"version": 1}),
        ("tags/create", {"tag": "late", "version": 1}),
        ("tags/update", {"tag": "kept", "version": 1}),
        ("branches/create", {"name": "late", "from_version": 1}),
    ]:
        with refused(codes.VERSION_NOT_FOUND):
            admin.table(table, operation, **body)
    tags = admin.table(table, "tags/list")["tags"]
    assert {name: tag["version"] for name, tag in tags.items()} == {"kept": head}
    assert not admin.table(table, "branches/list")["branches"]
    assert stored_ids(admin, table) == [0, 1]


@pytest.mark.parametrize(
    ("operation", "body", "code"),
    [("restore", {}, codes.VERSION_NOT_FOUND), ("tags/create", {"tag": "late"}, codes.CONFLICT)],
    ids=["restore", "tag"],
)
def test_a_version_that_is_pruned_during_the_request_is_refused(
    serve, storage, bucket, operation, body, code
):
    slow, pruner = serve(storage.root).admin, serve(bucket).admin
    pruner.create("t", rows([0]))
    pruner.insert("t", rows([1]), mode="overwrite")

    def is_its_write(sent):
        return sent.is_commit or (sent.command == "PUT" and "/_refs/" in sent.target)

    with held(storage, lambda: slow.table("t", operation, version=1, **body), is_its_write) as late:
        pruner.insert("t", rows([2]))
        pruner.table("t", "optimize", retention="0s")
    with refused(code):
        late.result()
    assert not pruner.table("t", "tags/list")["tags"]
    assert stored_ids(pruner, "t") == [1, 2]

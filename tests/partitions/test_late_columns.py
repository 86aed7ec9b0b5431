"""A null column is added to a large namespace in one commit, and to each partition later."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from support import clients, codes, contexts
from support.api import refused
from support.contexts import Memory
from support.data import partitioned, rows, rows_of
from support.faults import FaultyStorage
from support.holds import held, is_table_commit
from support.process import wait_until
from support.server import pennon

TENANTS = 20


@pytest.fixture
def local(serve, directory):
    """With no keys, a partition's location is its real path."""
    return serve(directory, "--no-auth", "--upkeep-interval=0s", env={}).admin


@pytest.fixture
def name(serve, directory):
    return fill(serve(directory))


def fill(server):
    """The server is stopped, or it would bring the column to what it has just written."""
    with server:
        name = partitioned(server.admin)
        server.admin.insert(name, rows_of(*((f"t{n}", "bot") for n in range(TENANTS))))
    return name


def add(admin, name, column="note", expression="CAST(NULL AS STRING)"):
    admin.table(name, "add_columns", new_columns=[{"name": column, "expression": expression}])


def stored(admin, name, tenant):
    """The partition as it lies in storage. Listing it without credentials changes nothing."""
    (found,) = admin.partitions(f"{name}$tenant={tenant}")
    return lance.dataset(found["location"])


def noted(id, tenant, note):
    return rows([id], tenant).append_column("note", pa.array([note]))


def test_no_partition_is_written_and_each_reads_as_null(serve, local, directory, name):
    before = {path for path in directory.files() if "$dataset/" in path}
    add(local, name)
    add(local, name, "score", "CAST(NULL AS DOUBLE)")
    reader = serve(directory, "--no-auth", "--read-only", env={}).admin
    for api in (local, reader):
        assert api.query(name)["note"].to_pylist() == [None] * TENANTS
        assert api.count(name, "note IS NULL AND score IS NULL") == TENANTS
        assert api.query(f"{name}$tenant=t3").to_pylist()[0]["score"] is None
        nearest = api.query(name, vector=[4, 0], k=1, columns={"column_names": ["id", "note"]})
        assert nearest.select(["id", "note"]).to_pylist() == [{"id": 4, "note": None}]
    assert local.partition(name, "repair")["repairs"] == []
    assert pennon("check", *directory.flags).returncode == 0
    assert {path for path in directory.files() if "$dataset/" in path} == before


def test_each_kind_of_write_brings_its_partition_the_column(local, name):
    add(local, name)
    local.insert(name, noted(100, "t0", "inserted"))
    local.merge(f"{name}$tenant=t1", noted(1, "t1", "merged"))
    local.table(name, "update", updates=[["note", "'updated'"]], predicate="tenant = 't2'")
    local.table(f"{name}$tenant=t3", "delete", predicate="note IS NULL")
    local.table(f"{name}$tenant=t4", "create_scalar_index", column="note", index_type="BTREE")
    local.table(f"{name}$tenant=t5", "optimize", retention="0s")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: local.insert(name, noted(n, "t6", "raced")), range(8)))
    notes = local.query(name, filter="note IS NOT NULL")["note"].to_pylist()
    assert sorted(notes) == ["inserted", "merged", *["raced"] * 8, "updated"]
    assert local.count(name) == TENANTS + 8
    assert "note" in stored(local, name, "t4").schema.names
    assert "note" not in stored(local, name, "t7").schema.names


def test_a_new_branch_has_the_column(local, name):
    add(local, name)
    table = f"{name}$tenant=t1"
    local.table(table, "branches/create", name="b")
    local.insert(table, noted(50, "t1", "on the branch"), branch="b")
    assert local.count(table, "note IS NOT NULL", branch="b") == 1


def test_a_direct_client_gets_the_column_when_it_opens_the_partition(serve, root):
    name, admin = fill(serve(root)), serve(root).admin
    add(admin, name)
    assert clients.dataset(admin, f"{name}$tenant=t1").to_table()["note"].to_pylist() == [None]
    clients.write(admin, f"{name}$tenant=t2", noted(50, "t2", "direct"), "append")
    assert admin.count(name, "note = 'direct'") == 1


def test_records_of_a_partition_that_lacks_the_column_are_read_and_replaced(
    serve, directory, local
):
    with serve(directory) as first:
        name = contexts.create(first.admin)
        records = [{"tenant": f"t{n}", "text": "old", "external_id": "e"} for n in range(TENANTS)]
        Memory(first.admin, name).add(*records)
    everyone, one = Memory(local, name), Memory(local, f"{name}$tenant=t1")
    one.records()
    add(local, name)
    assert [it["note"] for it in one.records()] == [None]
    one.upsert({"text": "new", "external_id": "e", "note": "n"})
    assert everyone.texts(filters={"note": "n"}) == ["new"]
    assert len(everyone.records()) == TENANTS


def test_a_snapshot_and_other_changes_of_schema_follow_a_late_column(local, name):
    add(local, name)
    local.insert(name, noted(100, "t0", "kept"))
    local.table(name, "tags/create", tag="s", version=1)
    add(local, name, "other")
    local.table(name, "alter_columns", alterations=[{"path": "note", "rename": "remark"}])
    assert local.count(name, "remark = 'kept' AND other IS NULL") == 1
    assert local.count(name, "note IS NULL", tag="s") == TENANTS
    assert stored(local, name, "t9").schema.names[-2:] == ["remark", "other"]


def test_a_late_column_that_is_being_dropped_is_not_added_again(serve, bucket):
    other = serve(bucket, "--upkeep-interval=0s").admin
    name = fill(serve(bucket))
    add(other, name)
    other.insert(name, noted(100, "t0", "still here"))
    with FaultyStorage(bucket) as storage:
        admin = serve(storage.root, "--upkeep-interval=0s").admin
        (last,) = other.partitions(f"{name}$tenant=t9")
        folder = last["location"].rsplit("/", 1)[1].split("_")[0]

        def reaches_the_last(sent):
            return is_table_commit(sent) and folder in sent.target

        with held(
            storage, lambda: admin.table(name, "drop_columns", columns=["note"]), reaches_the_last
        ):
            assert other.count(f"{name}$tenant=t0", "note = 'still here'") == 1
            with refused(codes.CONFLICT):
                other.insert(name, noted(101, "t0", "too late"))
    other.insert(name, rows([102], "t0"))
    assert other.count(name) == TENANTS + 2


def test_a_direct_writers_own_column_never_shows_as_the_late_one(local, name):
    stored(local, name, "t1").add_columns({"mine": "'private'"})
    dropped = stored(local, name, "t2")
    dropped.add_columns({"mine": "'private'", "more": "1"})
    dropped.drop_columns(["mine"])
    add(local, name)
    assert local.count(name, "note IS NULL") == TENANTS
    local.table(f"{name}$tenant=t1", "describe")
    (row,) = stored(local, name, "t1").to_table().to_pylist()
    assert (row["note"], row["mine"]) == (None, "private")


def test_a_partition_in_the_legacy_file_format_takes_the_column(local, name):
    location = local.table(f"{name}$tenant=old", "declare")["location"]
    lance.write_dataset(rows([50], "old"), location, data_storage_version="legacy")
    add(local, name)
    assert local.count(name) == TENANTS + 1
    local.insert(name, noted(51, "old", "new"))
    assert local.query(f"{name}$tenant=old")["note"].to_pylist() == [None, "new"]


def test_a_damaged_partition_takes_the_late_column_and_a_later_change_once_repaired(local, name):
    folder = Path(stored(local, name, "t1").uri.removeprefix("file://"))
    (folder / "_versions" / f"{2**64 - 1 - 2}.manifest").write_bytes(b"junk")
    add(local, name)
    add(local, name, "one", "1")
    (repair,) = local.partition(name, "repair")["repairs"]
    assert repair.get("error") is None
    assert local.count(name, "note IS NULL AND one = 1") == TENANTS


def test_the_walk_brings_the_column_to_partitions_that_nobody_touches(
    serve, local, directory, name
):
    add(local, name)
    serve(directory, "--no-auth", "--upkeep-interval=200ms", env={})
    wait_until(
        lambda: all("note" in stored(local, name, f"t{n}").schema.names for n in range(TENANTS)),
        "every partition has the column",
    )


@pytest.mark.parametrize(("tenants", "format"), [(3, "1"), (TENANTS, "2")])
def test_only_a_namespace_with_late_columns_is_closed_to_older_releases(
    local, directory, tenants, format
):
    name = partitioned(local)
    local.insert(name, rows_of(*((f"t{n}", "bot") for n in range(tenants))))
    add(local, name)
    (own,) = directory.path.glob(f"*_{name}/__manifest")
    assert lance.dataset(own).metadata["pennon.format_version"] == format
    assert lance.dataset(directory.path / "__manifest").metadata["pennon.format_version"] == "1"

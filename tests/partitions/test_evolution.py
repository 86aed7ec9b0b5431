"""New specs, repartitioning and changes of schema, and the appendices of the partitioning spec."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import lance
import pyarrow as pa
import pytest

from support import clients, codes
from support.api import grant, refused
from support.data import ids, partition_values, partitioned, rows, rows_of, unique


def field(name, source, transform, result):
    return {
        "field_id": name,
        "source_ids": [source],
        "transform": {"type": transform},
        "result_type": {"type": result},
    }


V1 = {"id": 1, "fields": [field("event_date", 1, "identity", "date32")]}
V2 = {
    "id": 2,
    "fields": [field("event_year", 1, "year", "int32"), field("country", 2, "identity", "utf8")],
}
COLUMNS = [("id", "int64"), ("event_date", "date32"), ("country", "utf8")]
EVENT_SCHEMA = {
    "fields": [
        {
            "name": name,
            "nullable": name != "id",
            "type": {"type": kind},
            "metadata": {"lance:field_id": str(number)},
        }
        for number, (name, kind) in enumerate(COLUMNS)
    ]
}


@pytest.fixture(scope="module")
def events(open_server):
    """The namespace of the spec's appendices, and its folder."""
    admin, name = open_server.admin, unique()
    properties = {"schema": json.dumps(EVENT_SCHEMA), "partition_spec_v1": json.dumps(V1)}
    admin.namespace(name, "create", properties=properties | {"commit_mode": "atomic"})
    days = [date(2025, 12, 10), date(2025, 12, 11)]
    admin.insert(name, pa.table({"id": [0, 1], "event_date": days, "country": ["US", "US"]}))
    assert admin.partition(name, "evolve", partition_spec=V2)["spec_id"] == 2
    admin.insert(name, pa.table({"id": [2, 3], "event_date": days, "country": ["US", "FR"]}))
    folder = admin.namespace(name, "describe")["properties"]["pennon.mount"]
    return admin, name, open_server.root.path / folder


def test_appendix_a_metadata(events):
    metadata = lance.dataset(events[2] / "__manifest").metadata
    stored = [json.loads(metadata[key]) for key in ("partition_spec_v1", "partition_spec_v2")]
    assert stored == [V1, V2]
    assert json.loads(metadata["schema"])["fields"] == EVENT_SCHEMA["fields"]


def test_appendix_b_layout(events):
    names = sorted(path.name.partition("_")[2].split("$") for path in events[2].glob("*$*"))
    shapes = [(name[0], [len(level) for level in name[1:-1]], name[-1]) for name in names]
    assert shapes == [("v1", [16], "dataset")] * 2 + [("v2", [16, 16], "dataset")] * 2


def test_appendix_c_manifest_rows(events):
    table = lance.dataset(events[2] / "__manifest").to_table()
    names = [f"partition_field_{name}" for name in ("event_date", "event_year", "country")]
    assert [table.schema.field(name).type for name in names] == [pa.date32(), pa.int32(), "string"]
    assert table.schema.field("read_version").type == pa.uint64()
    found = {
        (row["object_id"].count("$"), row["object_type"], *(row[name] for name in names))
        for row in table.to_pylist()
    }
    assert found >= {
        (0, "namespace", None, None, None),
        (1, "namespace", date(2025, 12, 10), None, None),
        (2, "table", date(2025, 12, 10), None, None),
        (1, "namespace", None, 2025, None),
        (2, "namespace", None, 2025, "US"),
        (3, "table", None, 2025, "US"),
    }


def test_appendix_d_pruning(events):
    admin, name, folder = events
    pruning = """object_type = 'table' AND (
        (object_id LIKE 'v1$%' AND partition_field_event_date = DATE '2025-12-10') OR
        (object_id LIKE 'v2$%' AND partition_field_event_year = 2025
            AND partition_field_country = 'US'))"""
    found = lance.dataset(folder / "__manifest").to_table(filter=pruning).to_pylist()
    where = "event_date = DATE '2025-12-10' AND country = 'US'"
    listed = [it["location"].rpartition("/")[2] for it in admin.partitions(name, filter=where)]
    assert sorted(listed) == sorted(row["location"] for row in found)
    pinned = [lance.dataset(folder / it["location"], it["read_version"]) for it in found]
    read = pa.concat_tables(dataset.to_table(filter=where) for dataset in pinned)
    assert ids(read) == ids(admin.query(name, filter=where)) == [0, 2]


def test_appendix_e_runtime_properties(events):
    admin, name, folder = events
    us = "object_type = 'table' AND partition_field_country = 'US'"
    (leaf,) = lance.dataset(folder / "__manifest").to_table(filter=us)["object_id"].to_pylist()
    levels = [[name, *leaf.split("$")[:depth]] for depth in (1, 2, 3)]
    spec, year, country = (admin.namespace(id, "describe")["properties"] for id in levels)
    assert json.loads(spec["partition_spec"]) == V2
    assert (year, country) == ({"partition.event_year": "2025"}, {"partition.country": "US"})


@pytest.mark.parametrize(
    ("by", "words"),
    [
        ("tenant", "already"),
        ("tenant AS other", "keep that name"),
        ("bucket(agent, 2) AS tenant", "tenant"),
        ("hour(tenant)", "does not take"),
        ("id + random() AS r", "volatile"),
        ("concat(tenant, now()) AS r", "volatile"),
        ("lower(tenant)", "AS name"),
    ],
)
def test_a_spec_that_cannot_work_is_refused(admin, by, words):
    with refused(codes.INVALID_INPUT, words):
        admin.partition(partitioned(admin), "evolve", partition_by=by)


def test_a_direct_reader_never_gets_part_of_its_rows(admin):
    name = partitioned(admin, "agent")
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    admin.partition(name, "evolve", partition_by="tenant")
    admin.insert(name, pa.concat_tables([rows([2], "a"), rows([3], "c")]))
    assert ids(clients.dataset(admin, f"{name}$tenant=c").to_table()) == [3]
    with refused(codes.INVALID_INPUT, "repartition", "v2"):
        admin.table(f"{name}$tenant=a", "describe")
    assert ids(admin.query(f"{name}$tenant=a")) == [0, 2]
    assert ids(clients.dataset(admin, f"{name}$v2$tenant=a").to_table()) == [2]
    with pytest.raises(OSError, match=r"403|Forbidden|Denied"):
        clients.write(admin, f"{name}$v1$agent=x", rows([9]), "append")
    with refused(codes.DENIED):
        admin.with_key(grant(name, "admin", tenant="a")).partition(name, "repartition")

    assert admin.partition(name, "repartition") == {"partitions_moved": 1}
    assert ids(clients.dataset(admin, f"{name}$tenant=a").to_table()) == [0, 2]


def test_repartitioning_gives_no_tenant_a_row_that_another_planted(admin):
    name = partitioned(admin)
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    clients.write(admin, f"{name}$tenant=a", rows([9], "b"), "append")
    admin.partition(name, "evolve", partition_by="agent")
    admin.partition(name, "repartition")
    assert ids(admin.query(f"{name}$tenant=b")) == [1]
    assert ids(admin.query(f"{name}$tenant=a")) == [0, 9]


@pytest.mark.parametrize("mode", ["independent", "atomic"])
def test_no_read_sees_a_row_twice_or_misses_one_during_a_repartition(admin, mode):
    name = partitioned(admin, "bucket(id, 4)", commit_mode=mode)
    admin.insert(name, pa.concat_tables(rows(range(n, 60, 3), f"t{n}") for n in range(3)))
    admin.partition(name, "evolve", partition_by="tenant")
    done = threading.Event()

    def read():
        while not done.is_set():
            assert ids(admin.query(name, columns={"column_names": ["id"]})) == list(range(60))

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            assert admin.partition(name, "repartition") == {"partitions_moved": 4}
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert partition_values(admin, name) == [("t0",), ("t1",), ("t2",)]


@pytest.mark.parametrize("mode", ["independent", "atomic"])
def test_columns_change_in_every_partition_and_in_later_ones(admin, mode):
    name = partitioned(admin, commit_mode=mode)
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    admin.table(name, "drop_columns", columns=["vector"])
    admin.insert(name, pa.table({"id": [2], "tenant": ["c"]}))
    admin.table(name, "add_columns", new_columns=[{"name": "twice", "expression": "id * 2"}])
    cast = {"path": "id", "rename": "number", "data_type": {"type": "int32"}}
    admin.table(name, "alter_columns", alterations=[cast])
    admin.insert(name, pa.table({"number": [3], "tenant": ["d"], "twice": [6]}))
    admin.insert(f"{name}$tenant=a", pa.table({"number": [0], "twice": [0]}), mode="overwrite")

    table = admin.query(name).sort_by("number").select(["number", "twice"])
    assert table.to_pydict() == {"number": [0, 1, 2, 3], "twice": [0, 2, 4, 6]}
    datasets = [clients.dataset(admin, f"{name}$tenant={tenant}") for tenant in "abcd"]
    field_ids = {tuple(it.id() for it in dataset.lance_schema.fields()) for dataset in datasets}
    assert field_ids == {(5, 1, 2, 4)}
    assert [dataset.to_table()["twice"][0].as_py() for dataset in datasets] == [0, 2, 4, 6]


@pytest.mark.parametrize("mode", ["independent", "atomic"])
def test_a_change_that_fails_in_one_partition_is_undone_in_all(admin, mode):
    name = partitioned(admin, commit_mode=mode)
    before = rows_of(("a", "1"), ("b", "one"), ("c", "2"))
    admin.insert(name, before)
    column = {"name": "n", "expression": "CAST(agent AS INT)"}
    with refused(codes.INVALID_INPUT):
        admin.table(name, "add_columns", new_columns=[column])
    assert admin.query(name).sort_by("id") == before
    assert clients.dataset(admin, f"{name}$tenant=a").schema == before.schema
    admin.insert(name, before)
    assert admin.count(name) == 6


def test_a_key_column_can_be_renamed_and_widened_but_not_dropped(admin):
    schema = pa.schema({"tenant": pa.string(), "user": pa.int32()})
    name = partitioned(admin, "tenant, bucket(user, 4)", schema)
    admin.insert(name, pa.table({"tenant": ["a", "a", "b"], "user": [1, 2, 1]}))
    key = admin.with_key(grant(name, "writer", tenant="a", user=1))
    renames = [
        {"path": "tenant", "rename": "org"},
        {"path": "user", "rename": "member", "data_type": {"type": "int64"}},
    ]
    admin.table(name, "alter_columns", alterations=renames)
    key.insert(name, pa.table({"org": ["a"]}))
    assert key.query(name).to_pylist() == [{"org": "a", "member": 1}] * 2
    assert admin.count(f"{name}$org=a") == admin.count(f"{name}$tenant=a") == 3

    with refused(codes.INVALID_INPUT, "was a key"):
        admin.table(name, "add_columns", new_columns=[{"name": "user", "expression": "1"}])
    with refused(codes.INVALID_INPUT, "cannot be dropped"):
        admin.table(name, "drop_columns", columns=["member"])
    with refused(codes.DENIED):
        admin.with_key(grant(name, "admin", tenant="a")).table(name, "drop_columns", columns=["x"])
    admin.partition(name, "evolve", partition_by="org")
    admin.table(name, "drop_columns", columns=["member"])
    admin.partition(name, "repartition")
    assert admin.count(f"{name}$tenant=a") == 3
    with refused(codes.DENIED):
        key.count(name)

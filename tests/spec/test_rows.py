"""CreateTable, InsertIntoTable and CountTableRows on plain tables."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from lance_namespace import CountTableRowsRequest, CreateTableRequest, InsertIntoTableRequest

from support import clients, codes
from support.api import arrow_stream, refused
from support.data import SCHEMA, ids, rows, unique


@pytest.fixture
def table(admin, ns):
    admin.create(f"{ns}$t", rows(range(3)))
    return f"{ns}$t"


def test_the_stock_rest_client_creates_inserts_and_counts(server):
    catalog, id = clients.rest_namespace(server.admin), [unique("t")]
    request = CreateTableRequest(id=id, properties={"owner": "ops"})
    assert catalog.create_table(request, arrow_stream(rows([1, 2]))).version == 1
    catalog.insert_into_table(InsertIntoTableRequest(id=id), arrow_stream(rows([3])))
    assert catalog.count_table_rows(CountTableRowsRequest(id=id, predicate="id > 1")).count == 2
    assert server.admin.table(id, "describe")["properties"] == {"owner": "ops"}
    assert clients.dataset(server.admin, id[0]).to_table() == rows([1, 2, 3])


def test_a_stream_without_rows_creates_an_empty_table(admin, ns):
    admin.create(f"{ns}$t", SCHEMA.empty_table())
    assert admin.count(f"{ns}$t") == 0
    assert clients.dataset(admin, f"{ns}$t").schema == SCHEMA


def test_create_modes(admin, table):
    with refused(codes.TABLE_EXISTS):
        admin.create(table, rows([9]))
    admin.create(table, rows([9]), mode="exist_ok")
    assert admin.count(table) == 3
    admin.create(table, pa.table({"other": ["x"]}), mode="Overwrite")
    assert clients.dataset(admin, table).to_table().to_pylist() == [{"other": "x"}]
    with refused(codes.INVALID_INPUT, "sideways"):
        admin.create(table, rows([9]), mode="sideways")


def test_insert_appends_or_overwrites(admin, table):
    appended = admin.insert(table, rows([3, 4]))
    assert (appended["version"], appended["num_inserted_rows"]) == (2, 2)
    assert admin.count(table) == 5
    admin.insert(table, rows([9]), mode="overwrite")
    assert ids(clients.dataset(admin, table).to_table()) == [9]
    assert [admin.count(table, version=n) for n in (1, 2, 3)] == [3, 5, 1]
    with refused(codes.VERSION_NOT_FOUND):
        admin.count(table, version=4)


def test_insert_needs_a_table(admin, ns):
    with refused(codes.TABLE_NOT_FOUND):
        admin.insert(f"{ns}$missing", rows([1]))


def test_insert_writes_the_first_version_of_a_declared_table(admin, ns):
    admin.table(f"{ns}$t", "declare")
    admin.insert(f"{ns}$t", rows([1]))
    assert admin.count(f"{ns}$t") == 1


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_a_chunked_stream_of_many_batches_is_one_version(admin, table, compression):
    batches = pa.Table.from_batches(rows(range(3, 5003)).to_batches(100))
    stream = arrow_stream(batches, compression=compression)
    chunks = (stream[at : at + 997] for at in range(0, len(stream), 997))
    assert admin.insert(table, chunks)["version"] == 2
    assert ids(clients.dataset(admin, table).to_table()) == list(range(5003))


def cut_short():
    return arrow_stream(pa.concat_tables([rows(range(100)), rows(range(100))]))[:-500]


@pytest.mark.parametrize(
    "body",
    [b"", b"not arrow at all", b"\xff" * 64, cut_short()],
    ids=["empty", "text", "bad length", "cut short"],
)
def test_a_broken_upload_changes_nothing(admin, ns, table, body):
    with refused(codes.INVALID_INPUT):
        admin.insert(table, body)
    with refused(codes.INVALID_INPUT):
        admin.create(table, body, mode="overwrite")
    with refused(codes.INVALID_INPUT):
        admin.create(f"{ns}$new", body)
    assert admin.versions(table) == [1]
    assert admin.tables(ns) == ["t"]


@pytest.mark.parametrize("columns", [{"id": [1], "stranger": [1]}, {"id": [[1, 2]]}])
def test_rows_of_another_schema_are_refused(admin, table, columns):
    with refused(codes.SCHEMA_MISMATCH, list(columns)[-1]):
        admin.insert(table, pa.table(columns))
    assert admin.count(table) == 3


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [("id > 0", 2), ("id IN (0, 7)", 1), ("tenant = 'acme' AND id != 1", 2), ("agent IS NULL", 0)],
)
def test_count_takes_a_predicate(admin, table, predicate, expected):
    assert admin.count(table, predicate) == expected


@pytest.mark.parametrize("predicate", ["id >", "id = 1; DROP TABLE t", "id = 1) OR (1 = 1", "id"])
def test_a_predicate_must_be_one_boolean_expression(admin, table, predicate):
    with refused(codes.INVALID_INPUT):
        admin.count(table, predicate)


def test_count_sees_a_direct_write_at_once(admin, table):
    assert admin.count(table) == 3
    clients.write(admin, table, rows([3]), "append")
    assert admin.count(table) == 4


def test_concurrent_inserts_all_land(admin, table):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: admin.insert(table, rows([n])), range(3, 19)))
    assert ids(clients.dataset(admin, table).to_table()) == list(range(19))

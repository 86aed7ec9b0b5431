"""Update, delete and merge-insert through the generated client, checked with pylance."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from support import codes
from support.api import arrow_stream, path_id
from support.data import partitioned, rows
from support.generated import rejected
from support.subject import KINDS, Subject

UPSERT = {"when_matched_update_all": True, "when_not_matched_insert_all": True}


@pytest.fixture(params=KINDS)
def table(admin, request):
    return Subject.create(admin, request.param, rows(range(3)))


def agents(table):
    stored = table.dataset().to_table().to_pylist()
    return {row["id"]: row["agent"] for row in stored}


def test_an_update_changes_the_matching_rows(table):
    update = {"predicate": "id > 0", "updates": [["agent", "concat(agent, '!')"]]}
    reply = table.client.update_table(table.id, update | {"properties": {"by": "test"}})
    assert (reply.updated_rows, reply.version) == (2, 2)
    assert agents(table) == {0: "bot", 1: "bot!", 2: "bot!"}
    assert table.api.table(table.id, "describe")["properties"] == {"by": "test"}


def test_a_bad_update_changes_nothing(table):
    for updates, code in [
        ([["nope", "1"]], codes.COLUMN_NOT_FOUND),
        ([["id", "1"], ["id", "2"]], codes.INVALID_INPUT),
        ([["id", "10 / (id - 2)"]], codes.INVALID_INPUT),
        ([], codes.INVALID_INPUT),
    ]:
        with rejected(code):
            table.client.update_table(table.id, {"updates": updates})
    assert table.dataset().version == 1


@pytest.mark.parametrize("column", ["tenant", "TENANT", "`tenant`"])
def test_an_update_cannot_move_a_row_to_another_partition(admin, column):
    table = Subject.create(admin, "partition", rows(range(3)))
    for value in ["'globex'", "NULL"]:
        with rejected(codes.INVALID_INPUT, "another partition"):
            table.client.update_table(table.id, {"updates": [[column, value]]})
    assert table.client.update_table(table.id, {"updates": [["tenant", "'acme'"]]}).version == 2


def test_a_delete_removes_the_matching_rows(table):
    assert table.client.delete_from_table(table.id, {"predicate": "id <> 1"}).version == 2
    assert agents(table) == {1: "bot"}
    for predicate in ["", "nope = 1", "id = 1; DROP TABLE t"]:
        with rejected(codes.INVALID_INPUT):
            table.client.delete_from_table(table.id, {"predicate": predicate})
    assert table.dataset().version == 2


def test_a_merge_updates_inserts_and_deletes(table):
    reply = table.merge(
        rows([1, 2, 3], agent="new"),
        **UPSERT,
        when_matched_update_all_filt="target.id = 2",
        when_not_matched_by_source_delete=True,
        when_not_matched_by_source_delete_filt="id = 0",
        timeout="5m",
        use_index=False,
    )
    assert (reply.num_updated_rows, reply.num_inserted_rows, reply.num_deleted_rows) == (1, 1, 1)
    assert agents(table) == {1: "bot", 2: "new", 3: "new"}


def test_a_merge_of_some_columns_keeps_the_others(table):
    table.merge(pa.table({"id": [2], "agent": ["new"]}), when_matched_update_all=True)
    assert table.dataset().to_table(filter="id = 2") == rows([2], agent="new")


def test_a_bad_merge_changes_nothing(table):
    with rejected(codes.COLUMN_NOT_FOUND, "nope"):
        table.merge(rows([1]), on="nope", **UPSERT)
    with rejected(codes.INVALID_INPUT, "when_"):
        table.merge(rows([1]))
    with rejected(codes.INVALID_INPUT):
        table.merge(rows([1, 1]), **UPSERT)
    with rejected(codes.INVALID_INPUT, "nope"):
        table.merge(rows([1]), **UPSERT, when_matched_update_all_filt="target.nope = 1")
    cut_short = arrow_stream(pa.concat_tables([rows([7]), rows([8])]))[:-40]
    with rejected(codes.INVALID_INPUT, "Arrow"):
        table.client.merge_insert_into_table(table.id, ["id"], cut_short, **UPSERT)
    assert table.dataset().version == 1


def test_a_merge_admits_only_rows_of_its_partition(admin):
    table = Subject.create(admin, "partition", rows([0]))
    with rejected(codes.INVALID_INPUT, "selector"):
        table.merge(pa.concat_tables([rows([1]), rows([2], "globex")]), **UPSERT)
    table.merge(rows([3], None), **UPSERT)
    assert table.dataset().to_table() == rows([0, 3])


def test_racing_merges_create_a_partition_and_keep_every_row(admin):
    table = Subject(f"{partitioned(admin)}$tenant=acme", admin)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: table.merge(rows([n], agent=f"a{n}"), **UPSERT), range(4)))
    assert agents(table) == {n: f"a{n}" for n in range(4)}


def test_a_refused_merge_creates_no_partition(admin):
    name = partitioned(admin)
    table = Subject(f"{name}$tenant=acme", admin)
    with rejected(codes.TABLE_NOT_FOUND):
        table.merge(rows([1]), **UPSERT, branch="nope")
    with rejected(codes.INVALID_INPUT, "nope"):
        table.merge(rows([1]), **UPSERT, when_matched_update_all_filt="target.nope = 1")
    assert admin.partitions(name) == []


def test_a_merge_writes_a_table_that_is_only_declared(admin, ns):
    table = Subject(f"{ns}$t", admin)
    admin.table(table.id, "declare")
    with rejected(codes.INVALID_STATE, "declared"):
        table.client.delete_from_table(table.id, {"predicate": "true"})
    assert table.merge(rows([1]), **UPSERT).num_inserted_rows == 1
    assert agents(table) == {1: "bot"}


@pytest.mark.parametrize("route", ["insert", "merge_insert?on=id&when_not_matched_insert_all=true"])
def test_an_upload_whose_connection_drops_commits_nothing(table, route):
    # The batches that arrive are whole, so only the connection tells that more were to come.
    whole_batches = arrow_stream(rows([7]))[:-8]
    server = urlsplit(table.api.url)
    with socket.create_connection((server.hostname, server.port)) as connection:
        head = (
            f"POST /v1/table/{path_id(table.id)}/{route} HTTP/1.1\r\nhost: {server.netloc}\r\n"
            f"x-api-key: {table.api.key}\r\ncontent-length: 999999\r\n\r\n"
        )
        connection.sendall(head.encode() + whole_batches)
        connection.shutdown(socket.SHUT_WR)
        assert b" 200 " not in connection.makefile("rb").readline()
    assert table.api.insert(table.id, rows([3]))["version"] == 2
    assert set(agents(table)) == {0, 1, 2, 3}

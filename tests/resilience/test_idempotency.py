"""Writes that are sent twice: with an Idempotency-Key, and by clients that retry on their own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from lancedb.remote.errors import HttpError

from support import clients, codes, contexts
from support.api import ARROW_STREAM, ApiError, grant, path_id, refused
from support.data import ids, partitioned, rows, rows_of, unique

UPSERT = "merge_insert?on=id&when_matched_update_all=true&when_not_matched_insert_all=true"
INCREMENT = {"updates": [["id", "id + 10"]]}
BOTH = rows_of(("acme", "bot"), ("globex", "bot"))


def send(api, id, operation, body, key="once", kind="table"):
    headers = {"Idempotency-Key": key} | (
        {} if isinstance(body, dict) else {"content-type": ARROW_STREAM}
    )
    return api.call("POST", f"/v1/{kind}/{path_id(id)}/{operation}", body, headers=headers)


@pytest.fixture(params=["plain", "partition", "virtual", "atomic"])
def table(request, admin):
    """A table of each kind that holds the row with id 0."""
    if request.param == "plain":
        name = unique()
        admin.create(name, rows([0]))
        return name
    name = partitioned(admin, commit_mode="atomic" if request.param == "atomic" else "independent")
    admin.insert(name, rows([0]))
    return f"{name}$tenant=acme" if request.param == "partition" else name


@contextmanager
def failing_commits(server, id):
    """Puts a folder where the next version of a partition belongs."""
    described = server.admin.table(id, "describe", load_detailed_metadata=True)
    folder = server.root.path / described["location"].split("/", 3)[3]
    obstacle = folder / "_versions" / f"{2**64 - 2 - described['version']}.manifest"
    obstacle.mkdir()
    yield
    obstacle.rmdir()


@pytest.mark.parametrize(
    ("operation", "body", "expected"),
    [
        ("insert", rows([1, 2]), [0, 1, 2, 5]),
        ("insert?mode=overwrite", rows([1]), [1, 5]),
        ("update", INCREMENT, [5, 10]),
        ("delete", {"predicate": "id < 9"}, [5]),
        (UPSERT, rows([0, 1]), [0, 1, 5]),
    ],
    ids=["insert", "overwrite", "update", "delete", "merge"],
)
def test_a_repeat_changes_nothing_and_gets_the_first_reply(admin, table, operation, body, expected):
    first = send(admin, table, operation, body)
    admin.insert(table, rows([5]))
    assert send(admin, table, operation, body) == first
    assert ids(admin.query(table)) == expected


def test_a_key_is_refused_for_a_different_request(admin, table):
    send(admin, table, "insert", rows([1]))
    send(admin, table, "update", INCREMENT)
    with refused(codes.INVALID_INPUT, "Idempotency-Key"):
        send(admin, table, "insert", rows([2]))
    with refused(codes.INVALID_INPUT, "Idempotency-Key"):
        send(admin, table, "update", {"updates": [["id", "id + 1"]]})
    assert ids(admin.query(table)) == [10, 11]


@pytest.mark.parametrize("key", ["", "k" * 256, "clé"])
def test_a_malformed_key_is_refused(admin, key):
    with refused(codes.INVALID_INPUT, "Idempotency-Key"):
        send(admin, unique(), "create", rows([1]), key)


@pytest.mark.parametrize("mode", ["create", "exist_ok", "overwrite"])
@pytest.mark.parametrize("commit_mode", [None, "independent", "atomic"])
def test_a_repeated_create_gets_the_first_reply(admin, mode, commit_mode):
    id = f"{partitioned(admin, commit_mode=commit_mode)}$tenant=acme" if commit_mode else unique()
    first = send(admin, id, f"create?mode={mode}", rows([1]))
    admin.insert(id, rows([2]))
    assert send(admin, id, f"create?mode={mode}", rows([1])) == first
    with refused(codes.INVALID_INPUT, "Idempotency-Key"):
        send(admin, id, f"create?mode={mode}", rows([3]))
    with refused(codes.TABLE_EXISTS):
        send(admin, id, "create", rows([1]), "another")
    assert ids(admin.query(id)) == [1, 2]


def test_a_merge_that_creates_its_partition_is_applied_once(admin):
    id = f"{partitioned(admin)}$tenant=acme"
    first = send(admin, id, UPSERT, rows([1]))
    assert first["num_inserted_rows"] == 1
    assert send(admin, id, UPSERT, rows([1])) == first


def test_a_repeat_leaves_alone_the_partitions_that_the_write_did_not_change(admin):
    name = partitioned(admin)
    admin.insert(name, BOTH)
    first = send(admin, name, "delete", {"predicate": "id = 0"})
    admin.insert(name, rows([0], "globex"))
    assert send(admin, name, "delete", {"predicate": "id = 0"}) == first
    assert ids(admin.query(name)) == [0, 1]


def test_a_reused_key_commits_to_no_partition(admin):
    name = partitioned(admin)
    send(admin, name, "insert", rows([7]))
    with refused(codes.INVALID_INPUT, "Idempotency-Key"):
        send(admin, name, "insert", BOTH)
    assert ids(admin.query(name)) == [7]


def test_callers_do_not_share_keys(admin):
    name = partitioned(admin)
    for api in [admin.with_key(grant(name, "writer")), admin.with_key(grant(name, "writer"))]:
        send(api, name, "insert", rows([1]))
        send(api, name, "insert", rows([1]))
    assert ids(admin.query(name)) == [1, 1]


def test_a_receipt_outlives_a_restore_an_overwrite_and_a_prune(admin):
    name = unique()
    admin.create(name, rows([0]))
    first = send(admin, name, "insert", rows([1]))
    admin.table(name, "restore", version=1)
    admin.insert(name, rows([2]), mode="overwrite")
    admin.table(name, "optimize", retention="0s")
    assert send(admin, name, "insert", rows([1])) == first
    assert ids(admin.query(name)) == [2]


@pytest.mark.parametrize("commit_mode", ["independent", "atomic"])
def test_concurrent_repeats_on_two_replicas_commit_once(serve, directory, commit_mode):
    replicas = [serve(directory).admin, serve(directory).admin]
    name = partitioned(replicas[0], commit_mode=commit_mode)
    replicas[0].insert(name, rows([100]))

    def insert(attempt):
        number = attempt // 6
        api = replicas[attempt % 2]
        return number, send(api, f"{name}$tenant=acme", "insert", rows([number]), f"key {number}")

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(insert, range(30)))
    assert ids(replicas[0].query(name)) == [0, 1, 2, 3, 4, 100]
    assert len({(number, reply["version"]) for number, reply in replies}) == 5
    data_files = [path for path in directory.files() if "/data/" in path]
    assert len([path for path in data_files if "__manifest" not in path]) == 6


def test_a_repeat_completes_a_partial_commit(gateway_server):
    api = gateway_server.admin
    name = partitioned(api)
    api.insert(name, rows([9], "globex"))
    with (
        failing_commits(gateway_server, f"{name}$tenant=globex"),
        refused(codes.INVALID_STATE, "again"),
    ):
        send(api, name, "insert", BOTH)
    assert send(api, name, "insert", BOTH)["num_inserted_rows"] == 2
    assert ids(api.query(name)) == [0, 1, 9]


def test_lancedb_does_not_resend_a_partial_commit(gateway_server):
    api = gateway_server.admin
    name = partitioned(api)
    api.insert(name, rows([9], "globex"))
    table = clients.remote(api).open_table(name)
    with failing_commits(gateway_server, f"{name}$tenant=globex"):
        with pytest.raises(Exception, match="were committed"):
            table.add(BOTH)
        assert ids(api.query(f"{name}$tenant=acme")) == [0]
        with pytest.raises(ApiError) as caught:
            api.insert(name, BOTH)
    assert (caught.value.code, caught.value.status) == (codes.INVALID_STATE, 424)


def test_lancedb_does_not_resend_a_write_in_doubt(gateway_server):
    api = gateway_server.admin
    name = unique()
    api.create(name, rows([0]))
    table = clients.remote(api).open_table(name)
    with failing_commits(gateway_server, name):
        for write in [
            lambda: table.add(rows([1])),
            lambda: table.update(values_sql={"id": "id + 10"}),
            lambda: table.merge_insert("id").when_not_matched_insert_all().execute(rows([1])),
        ]:
            with pytest.raises(HttpError, match="424"):
                write()


def test_lancedb_does_not_resend_a_partial_update(gateway_server):
    api = gateway_server.admin
    name = partitioned(api)
    api.insert(name, BOTH)
    table = clients.remote(api).open_table(name)
    with (
        failing_commits(gateway_server, f"{name}$tenant=globex"),
        pytest.raises(Exception, match="were committed"),
    ):
        table.update(values_sql={"id": "id + 10"})
    assert ids(api.query(name)) == [1, 10]


@pytest.mark.parametrize("by", ["tenant", "tenant, day(created_at) AS day"])
def test_repeated_records_are_stored_once_under_the_same_ids(admin, by):
    id = f"{contexts.create(admin, by)}$tenant=acme"
    body = {"records": [{"text": "one"}, {"text": "two"}]}
    first = send(admin, id, "add", body, kind="context")
    assert send(admin, id, "add", body, kind="context") == first
    assert [record["id"] for record in contexts.Memory(admin, id).records()] == first["ids"]
    with refused(codes.INVALID_INPUT, "Idempotency-Key"):
        send(admin, id, "add", {"records": [{"text": "three"}]}, kind="context")


def test_a_repeated_upsert_does_not_undo_a_later_one(admin):
    memory = contexts.Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    body = {"records": [{"external_id": "city", "text": "Oslo"}]}
    first = send(admin, memory.id, "upsert", body, kind="context")
    memory.upsert({"external_id": "city", "text": "Lima"})
    assert send(admin, memory.id, "upsert", body, kind="context") == first
    assert memory.texts() == ["Lima"]

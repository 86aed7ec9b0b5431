"""One root, shared with stock DirectoryNamespace or among replicas, or only read."""

from concurrent.futures import ThreadPoolExecutor

import lance
import lance_namespace as spec
import pytest

from support import clients, codes
from support.api import ApiError, arrow_stream, grant, refused
from support.contexts import Memory
from support.contexts import create as create_contexts
from support.data import ids, partition_values, partitioned, rows
from support.faults import FaultyStorage
from support.process import wait_until
from support.proxy import Proxy
from support.roots import Bucket


def seen_by_pennon(api, path=()):
    """The properties of each namespace and the row count of each table below `path`."""
    seen = {(*path, name): api.count([*path, name]) for name in api.tables(path)}
    for child in [(*path, name) for name in api.namespaces(path)]:
        seen[child] = api.namespace(child, "describe").get("properties") or {}
        seen |= seen_by_pennon(api, child)
    return seen


def seen_by_stock(stock, path=()):
    seen = {}
    for name in stock.list_tables(spec.ListTablesRequest(id=path)).tables:
        request = spec.CountTableRowsRequest(id=[*path, name])
        seen[(*path, name)] = stock.count_table_rows(request).count
    for name in stock.list_namespaces(spec.ListNamespacesRequest(id=path)).namespaces:
        request = spec.DescribeNamespaceRequest(id=[*path, name])
        seen[(*path, name)] = stock.describe_namespace(request).properties or {}
        seen |= seen_by_stock(stock, (*path, name))
    return seen


def write_v1_tables(root):
    for name, count in [("one", 1), ("two", 2)]:
        uri = f"{root.uri}/{name}.lance"
        lance.write_dataset(rows(range(count)), uri, storage_options=root.storage_options)


@pytest.mark.parametrize("first", ["pennon", "stock"])
def test_pennon_and_directory_namespace_take_turns_and_agree(serve, root, first):
    api, stock, expected = serve(root).admin, clients.directory_namespace(root), {}

    def turn_of_pennon(n):
        api.namespace(f"n{n}", "create", properties={"turn": str(n)})
        api.create(f"n{n}$t", rows([1]))
        api.create(f"top{n}", rows([1, 2]))
        if n:
            api.insert(f"n{n - 1}$t", rows([2, 3]))
            api.table(f"top{n - 1}", "drop")

    def turn_of_stock(n):
        properties = {"turn": str(n)}
        stock.create_namespace(spec.CreateNamespaceRequest(id=[f"n{n}"], properties=properties))
        stock.create_table(spec.CreateTableRequest(id=[f"n{n}", "t"]), arrow_stream(rows([1])))
        stock.create_table(spec.CreateTableRequest(id=[f"top{n}"]), arrow_stream(rows([1, 2])))
        if n:
            request = spec.InsertIntoTableRequest(id=[f"n{n - 1}", "t"])
            stock.insert_into_table(request, arrow_stream(rows([2, 3])))
            stock.drop_table(spec.DropTableRequest(id=[f"top{n - 1}"]))

    turns = [turn_of_pennon, turn_of_stock][:: 1 if first == "pennon" else -1]
    for n, turn in enumerate(turns * 2):
        turn(n)
        expected |= {(f"n{n}",): {"turn": str(n)}, (f"n{n}", "t"): 1, (f"top{n}",): 2}
        if n:
            expected[f"n{n - 1}", "t"] = 3
            del expected[(f"top{n - 1}",)]
        assert seen_by_pennon(api) == expected
        assert seen_by_stock(stock) == expected
    assert seen_by_stock(clients.directory_namespace(root)) == expected
    assert seen_by_pennon(serve(root).admin) == expected


def test_each_sees_the_other_s_names_as_taken(serve, directory):
    api, stock = serve(directory).admin, clients.directory_namespace(directory)
    api.table("ours", "declare")
    stock.declare_table(spec.DeclareTableRequest(id=["theirs"]))
    with refused(codes.TABLE_EXISTS):
        api.table("theirs", "declare")
    with pytest.raises(spec.TableAlreadyExistsError):
        stock.declare_table(spec.DeclareTableRequest(id=["ours"]))


def test_a_mount_survives_a_stock_writer(serve, directory):
    api = serve(directory).admin
    contexts = partitioned(api)
    api.insert(contexts, rows([1]))
    clients.directory_namespace(directory).create_namespace(spec.CreateNamespaceRequest(id=["a"]))
    assert api.namespaces() == ["a", contexts]
    assert api.count([contexts, "tenant=acme"]) == 1


def test_a_manifest_column_that_pennon_does_not_know_survives_its_writes(serve, directory):
    api = serve(directory).admin
    api.namespace("a", "create")
    lance.dataset(directory.path / "__manifest").add_columns({"note": "nullif('kept', object_id)"})
    api.namespace("b", "create")
    manifest = lance.dataset(directory.path / "__manifest").to_table(["object_id", "note"])
    assert dict(zip(*manifest.to_pydict().values(), strict=True)) == {"a": "kept", "b": None}


def test_v1_tables_are_renamed_and_dropped_beside_new_ones(serve, root):
    write_v1_tables(root)
    api = serve(root).admin
    api.create("three", rows(range(3)))
    with refused(codes.TABLE_EXISTS):
        api.create("one", rows([1]))
    api.table("one", "drop")
    api.table("two", "rename", new_table_name="second")
    expected = {("second",): 2, ("three",): 3}
    assert seen_by_pennon(api) == expected
    # By default a stock client knows a root table only by the name of its folder.
    assert seen_by_stock(clients.directory_namespace(root)) == {("three",): 3}
    stock = clients.directory_namespace(root, dir_listing_to_manifest_migration_enabled="true")
    assert seen_by_stock(stock) == expected


def read_v1_tables(api):
    assert api.tables() == api.all_tables() == ["one", "two"]
    assert api.namespaces() == []
    assert api.table("two", "describe", load_detailed_metadata=True)["version"] == 1
    assert api.count("two", "id > 0") == 1
    assert ids(clients.connect(api).open_table("two").to_arrow()) == [0, 1]


@pytest.mark.parametrize("flags", [[], ["--read-only"]], ids=["default", "read-only"])
def test_a_v1_directory_is_read_without_a_write(serve, directory, flags):
    def tree():
        paths = [directory.path, *directory.path.rglob("*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    write_v1_tables(directory)
    before = tree()
    server = serve(directory, *flags)
    read_v1_tables(server.admin)
    assert server.stop() == 0
    assert tree() == before


@pytest.mark.parametrize("flags", [[], ["--read-only"]], ids=["default", "read-only"])
def test_a_v1_bucket_that_refuses_writes_is_read_without_trying_one(serve, minio, bucket, flags):
    write_v1_tables(bucket)
    with Proxy(minio.url) as storage:
        options = minio.read_only_options() | {"aws_endpoint": storage.url}
        server = serve(Bucket(bucket.uri, options), "--vending", "gateway", *flags)
        read_v1_tables(server.admin)
        assert server.stop() == 0
        assert {method for method, _ in storage.take()} <= {"GET", "HEAD"}


def test_a_read_only_server_refuses_every_change(serve, directory):
    writable = serve(directory)
    writable.admin.create("t", rows([1]))
    writable.stop()
    before = directory.files()

    api = serve(directory, "--read-only").admin
    for change in [
        lambda: api.namespace("a", "create"),
        lambda: api.table("u", "declare"),
        lambda: api.insert("t", rows([2])),
        lambda: api.table("t", "drop"),
        lambda: api.with_key(grant("", "reader")),
    ]:
        with pytest.raises(ApiError, match="read-only"):
            change()
    with pytest.raises(Exception, match=r"403|AccessDenied"):
        clients.connect(api).open_table("t").add(rows([2]))
    assert api.count("t") == 1
    assert directory.files() == before


def test_a_replica_sees_each_commit_of_another_at_once(serve, root):
    replicas = [serve(root).admin for _ in range(2)]
    contexts = partitioned(replicas[0])
    for n in range(4):
        writer, reader = replicas[n % 2], replicas[1 - n % 2]
        writer.table(f"t{n}", "declare")
        assert reader.tables() == [f"t{earlier}" for earlier in range(n + 1)]
        writer.insert(contexts, rows([n], f"tenant{n // 2}"))
        assert reader.count(contexts) == n + 1


def test_racing_replicas_create_a_name_or_a_partition_once(serve, root):
    replicas = [serve(root).admin for _ in range(2)]
    contexts = partitioned(replicas[0])

    def race(n):
        api = replicas[n % 2]
        status = api.send("POST", f"/v1/table/t{n // 4}/declare", {}).status
        api.insert(contexts, rows([n]))
        return status

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(race, range(8))) == [200] * 2 + [409] * 6
    for api in replicas:
        assert api.tables() == ["t0", "t1"]
        assert partition_values(api, contexts) == [("acme",)]
        assert api.count(contexts) == 8


def test_max_staleness_delays_only_the_commits_of_others(serve, directory):
    stale, other = serve(directory, "--max-staleness", "1s").admin, serve(directory).admin
    stale.namespace("own", "create")
    assert stale.namespaces() == ["own"]
    other.namespace("other", "create")
    wait_until(lambda: stale.namespaces() == ["other", "own"], "the replica catches up")


def test_max_staleness_delays_only_the_records_of_others(serve, directory):
    stale, other = serve(directory, "--max-staleness", "1h").admin, serve(directory).admin
    namespace = create_contexts(stale)
    memory = Memory(stale, f"{namespace}$tenant=acme")
    memory.add({"text": "own"})
    assert memory.texts() == ["own"]
    Memory(other, memory.id).add({"text": "other"})
    assert memory.texts() == ["own"]
    assert stale.count(memory.id) == 2

    (id,) = memory.add({"text": "own again"})
    assert memory.texts() == ["own", "other", "own again"]
    memory.call("forget", ids=[id])
    assert memory.texts() == ["own", "other"]
    table = clients.connect(stale).open_table("tenant=acme", namespace_path=[namespace])
    table.delete("text_payload = 'own'")
    assert memory.texts() == ["other"]


@pytest.mark.parametrize("staleness", ["0s", "1s"])
def test_records_follow_what_another_replica_does_to_their_partition(serve, directory, staleness):
    reader, writer = serve(directory, "--max-staleness", staleness).admin, serve(directory).admin
    namespace = create_contexts(reader)
    read, written = (Memory(api, f"{namespace}$tenant=acme") for api in (reader, writer))

    def check(has_changed):
        if staleness != "0s":
            wait_until(has_changed, "the replica catches up")
        assert has_changed()

    for text in ["first", "second"]:
        written.add({"text": text})
        check(lambda it=text: it in read.texts())
    column = {"name": "score", "expression": "7"}
    writer.table(namespace, "add_columns", new_columns=[column])
    check(lambda: [record.get("score") for record in read.records()] == [7, 7])
    writer.table(written.id, "drop")
    check(lambda: read.texts() == [])
    written.add({"text": "anew", "score": 1})
    check(lambda: read.texts() == ["anew"])


def stale_and_other(serve, root):
    """One tenant's records on two replicas, of which the first has just read them."""
    other = serve(root).admin
    namespace = create_contexts(other)
    Memory(other, f"{namespace}$tenant=acme").add({"text": "old"})
    stale = serve(root, "--max-staleness", "1h").admin
    memories = [Memory(api, f"{namespace}$tenant=acme") for api in (stale, other)]
    assert memories[0].texts() == ["old"]
    return namespace, *memories


def test_max_staleness_sends_no_write_to_a_dropped_partition(serve, bucket):
    def refuse_deletes(exchange):
        is_delete = exchange.command == "DELETE" or "?delete" in exchange.target
        exchange.fail(403) if is_delete else exchange.forward()

    with FaultyStorage(bucket) as storage:
        _, stale, other = stale_and_other(serve, storage.root)
        with storage.following(refuse_deletes):
            other.api.table(other.id, "drop")
            stale.add({"text": "new"})
        assert other.texts() == ["new"]


def test_max_staleness_sends_no_write_to_a_dropped_namespace(serve, directory):
    namespace, stale, other = stale_and_other(serve, directory)
    other.api.namespace(namespace, "drop", behavior="Cascade")
    create_contexts(other.api, name=namespace)
    stale.add({"text": "new"})
    assert other.texts() == ["new"]


@pytest.mark.parametrize("write", [Memory.add, Memory.upsert])
def test_max_staleness_routes_no_write_by_an_older_spec(serve, directory, write):
    namespace, stale, other = stale_and_other(serve, directory)
    other.api.partition(namespace, "evolve", partition_by="tenant, bucket(session_id, 4)")
    for memory in (other, stale):
        write(memory, {"id": "r", "external_id": "e", "session_id": "s", "text": "once"})
    assert other.texts() == ["old", "once"]

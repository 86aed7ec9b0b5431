"""Creating, describing, listing and dropping namespaces."""

import pytest
from lance_namespace import CreateNamespaceRequest, NamespaceAlreadyExistsError

from support import clients, codes
from support.api import grant, refused
from support.data import partitioned, rows, rows_of, unique
from support.process import wait_until


def test_a_namespace_keeps_its_properties(admin, ns):
    properties = {"owner": "ops", "motto": 'say "héllo"'}
    admin.namespace(f"{ns}$a", "create", properties=properties)
    admin.namespace(f"{ns}$a", "exists")
    assert admin.namespace(f"{ns}$a", "describe")["properties"] == properties


def test_the_root_always_exists_and_cannot_be_dropped(serve, directory):
    admin = serve(directory).admin
    admin.namespace("", "exists")
    assert (admin.namespaces(), admin.tables(), admin.all_tables()) == ([], [], [])
    admin.namespace("a", "create")
    with refused(codes.INVALID_INPUT):
        admin.namespace("", "drop", behavior="Cascade")
    assert admin.namespaces() == ["a"]


@pytest.mark.parametrize("operation", ["describe", "exists", "drop"])
def test_a_missing_namespace_is_not_found(admin, ns, operation):
    with refused(codes.NAMESPACE_NOT_FOUND, "missing"):
        admin.namespace(f"{ns}$missing", operation)


def test_nothing_is_listed_or_made_in_a_missing_namespace(admin, ns):
    missing = f"{ns}$missing"
    for call in [
        lambda: admin.namespaces(missing),
        lambda: admin.tables(missing),
        lambda: admin.namespace(f"{missing}$child", "create"),
        lambda: admin.table(f"{missing}$t", "declare"),
        lambda: admin.create(f"{missing}$t", rows([1])),
    ]:
        with refused(codes.NAMESPACE_NOT_FOUND):
            call()


@pytest.mark.parametrize("mode", [None, "Create", "create"])
def test_create_refuses_a_name_in_use(admin, ns, mode):
    with refused(codes.NAMESPACE_EXISTS, ns):
        admin.namespace(ns, "create", mode=mode)


@pytest.mark.parametrize("mode", ["ExistOk", "exist_ok", "EXIST_OK"])
def test_exist_ok_keeps_what_is_there(admin, ns, mode):
    admin.namespace(f"{ns}$a", "create", mode=mode, properties={"n": "1"})
    admin.table(f"{ns}$a$t", "declare")
    admin.namespace(f"{ns}$a", "create", mode=mode, properties={"n": "2"})
    assert admin.namespace(f"{ns}$a", "describe")["properties"] == {"n": "1"}
    assert admin.tables(f"{ns}$a") == ["t"]


def test_overwrite_leaves_an_empty_namespace(admin, ns):
    admin.namespace(f"{ns}$child", "create")
    admin.create(f"{ns}$t", rows([1]))
    admin.namespace(ns, "create", mode="Overwrite", properties={"n": "2"})
    assert admin.namespace(ns, "describe")["properties"] == {"n": "2"}
    assert (admin.namespaces(ns), admin.tables(ns)) == ([], [])


@pytest.mark.parametrize(
    ("operation", "body"),
    [("create", {"mode": "Maybe"}), ("drop", {"mode": "Maybe"}), ("drop", {"behavior": "Maybe"})],
)
def test_an_unknown_mode_is_refused(admin, ns, operation, body):
    with refused(codes.INVALID_INPUT, "Maybe"):
        admin.namespace(ns, operation, **body)
    admin.namespace(ns, "exists")


def test_a_namespace_and_a_table_cannot_share_an_id(admin, ns):
    admin.table(f"{ns}$t", "declare")
    admin.namespace(f"{ns}$n", "create")
    assert admin.send("POST", f"/v1/namespace/{ns}$t/create", {}).status in (400, 409)
    assert admin.send("POST", f"/v1/table/{ns}$n/declare", {}).status in (400, 409)
    assert (admin.namespaces(ns), admin.tables(ns)) == (["n"], ["t"])


def test_no_request_sets_a_reserved_property(admin, ns):
    with refused(codes.INVALID_INPUT, "pennon."):
        admin.namespace(f"{ns}$a", "create", properties={"pennon.mount": "elsewhere"})
    with refused(codes.INVALID_INPUT, "pennon."):
        admin.table(f"{ns}$t", "declare", properties={"pennon.anything": "1"})
    assert (admin.namespaces(ns), admin.tables(ns)) == ([], [])


def test_an_empty_namespace_drops_and_skip_ignores_a_missing_one(admin, ns):
    admin.namespace(ns, "drop")
    assert ns not in admin.namespaces()
    admin.namespace(ns, "drop", mode="Skip")


@pytest.mark.parametrize("child", ["namespace", "table"])
def test_restrict_refuses_a_namespace_with_contents(admin, ns, child):
    if child == "table":
        admin.table(f"{ns}$child", "declare")
    else:
        admin.namespace(f"{ns}$child", "create")
    with refused(codes.NAMESPACE_NOT_EMPTY):
        admin.namespace(ns, "drop")
    assert admin.namespaces(ns) + admin.tables(ns) == ["child"]


def test_cascade_drops_everything_below_with_its_files_and_nothing_beside(server):
    admin, top = server.admin, unique()
    neighbour = f"{top}2"
    for namespace in [top, f"{top}$inner", neighbour]:
        admin.namespace(namespace, "create")
        admin.create(f"{namespace}$t", rows([1]))
    admin.insert(partitioned(admin, name=f"{top}$parts"), rows_of(("a", "x"), ("b", "x")))

    def files():
        return [path for path in server.root.files() if f"{top}$" in path]

    assert files()
    admin.namespace(top, "drop", behavior="Cascade")
    assert [table for table in admin.all_tables() if top in table] == [f"{neighbour}$t"]
    assert admin.count(f"{neighbour}$t") == 1
    wait_until(lambda: not files(), "the files are gone")
    admin.namespace(top, "create")
    assert (admin.namespaces(top), admin.tables(top)) == ([], [])


def test_lists_show_direct_children_in_order(admin, ns):
    for name in ["b", "a", "a$deep", "a-1", "a b"]:
        admin.namespace(f"{ns}${name}", "create")
    for name in ["z", "a$deep$t", "y"]:
        admin.table(f"{ns}${name}", "declare")
    assert admin.namespaces(ns) == ["a", "a b", "a-1", "b"]
    assert admin.tables(ns) == ["y", "z"]


@pytest.mark.parametrize("limit", [1, 2, 5, 6])
def test_pages_add_up_to_the_whole_list(admin, ns, limit):
    for n in range(5):
        admin.namespace(f"{ns}$n{n}", "create")
        admin.table(f"{ns}$t{n}", "declare")
    first = admin.call("GET", f"/v1/namespace/{ns}/list", limit=limit)
    assert len(first["namespaces"]) == min(limit, 5)
    assert bool(first.get("page_token")) == (limit < 5)
    assert admin.namespaces(ns, limit=limit) == [f"n{n}" for n in range(5)]
    assert admin.tables(ns, limit=limit) == [f"t{n}" for n in range(5)]


def test_a_page_token_survives_changes_to_the_list(admin, ns):
    for name in "bcdf":
        admin.table(f"{ns}${name}", "declare")
    first = admin.call("GET", f"/v1/namespace/{ns}/table/list", limit=2)
    assert first["tables"] == ["b", "c"]
    admin.table(f"{ns}$c", "drop")
    for name in "ae":
        admin.table(f"{ns}${name}", "declare")
    assert admin.tables(ns, limit=2, page_token=first["page_token"]) == ["d", "e", "f"]


@pytest.mark.parametrize("limit", [1, 3])
def test_all_tables_pages_through_namespaces_and_partitions(admin, ns, limit):
    admin.namespace(f"{ns}$inner", "create")
    for name in ["a", "inner$t", "z"]:
        admin.table(f"{ns}${name}", "declare")
    admin.insert(partitioned(admin, name=f"{ns}$parts"), rows_of(("x", "a"), ("y", "a")))
    expected = ["a", "inner$t", "parts$tenant.x", "parts$tenant.y", "z"]
    reader = admin.with_key(grant(ns, "reader"))
    assert reader.all_tables(limit=limit) == reader.all_tables()
    assert sorted(reader.all_tables()) == [f"{ns}${name}" for name in expected]


def test_stock_clients_manage_namespaces(admin, ns):
    db = clients.connect(admin)
    db.create_namespace([ns, "a b"], properties={"owner": "ops"})
    assert db.list_namespaces([ns]).namespaces == ["a b"]
    assert db.describe_namespace([ns, "a b"]).properties == {"owner": "ops"}
    with pytest.raises(NamespaceAlreadyExistsError):
        clients.rest_namespace(admin).create_namespace(CreateNamespaceRequest(id=[ns, "a b"]))
    db.drop_namespace([ns, "a b"])
    assert db.list_namespaces([ns]).namespaces == []

"""The life of a plain table: declare, describe, rename and drop."""

import re

import lance
import pytest

from support import clients, codes
from support.api import refused
from support.data import SCHEMA, ids, rows, unique
from support.process import wait_until
from support.roots import files_of


def test_a_declared_table_exists_before_it_has_files(admin, ns):
    declared = admin.table(f"{ns}$t", "declare", properties={"owner": "ops"})
    admin.table(f"{ns}$t", "exists")
    described = admin.table(f"{ns}$t", "describe", check_declared=True)
    assert described["location"] == declared["location"]
    assert described["properties"] == {"owner": "ops"}
    assert described["is_only_declared"] is True
    assert admin.tables(ns) == ["t"]
    assert admin.tables(ns, include_declared=False) == []
    assert f"{ns}$t" not in admin.all_tables(include_declared=False)

    lance.write_dataset(
        rows([1]), declared["location"], storage_options=declared["storage_options"]
    )
    assert admin.table(f"{ns}$t", "describe", check_declared=True)["is_only_declared"] is False
    assert admin.tables(ns, include_declared=False) == ["t"]


def test_a_declared_table_has_no_version_or_schema_so_that_a_client_may_write_it(admin, ns):
    admin.table(f"{ns}$t", "declare")
    described = admin.table(f"{ns}$t", "describe", load_detailed_metadata=True)
    assert (described.get("version"), described.get("schema")) == (None, None)
    assert described["is_only_declared"] is True


def test_a_name_is_declared_once(admin, ns):
    admin.table(f"{ns}$t", "declare")
    with refused(codes.TABLE_EXISTS):
        admin.table(f"{ns}$t", "declare")


@pytest.mark.parametrize(
    "operation", ["describe", "exists", "drop", "deregister", "count_rows", "version/list"]
)
def test_a_missing_table_is_not_found(admin, ns, operation):
    with refused(codes.TABLE_NOT_FOUND, "was not found"):
        admin.table(f"{ns}$missing", operation)


def test_a_plain_describe_gives_no_details(admin, ns):
    admin.create(f"{ns}$t", rows([1]))
    described = admin.table(f"{ns}$t", "describe")
    assert described["location"].startswith("s3://")
    for field in ["schema", "stats", "table_uri", "is_only_declared"]:
        assert described.get(field) is None


@pytest.mark.parametrize("place", ["body", "query"])
def test_describe_takes_its_flags_from_the_body_or_the_query(admin, ns, place):
    admin.create(f"{ns}$t", rows([1]))
    admin.insert(f"{ns}$t", rows([2]))
    flags = {"load_detailed_metadata": True, "with_table_uri": True, "check_declared": True}
    body, query = (flags, {}) if place == "body" else ({}, flags)
    described = admin.call("POST", f"/v1/table/{ns}$t/describe", body, **query)
    assert (described["table"], described["namespace"], described["version"]) == ("t", [ns], 2)
    assert [field["name"] for field in described["schema"]["fields"]] == SCHEMA.names
    assert described["stats"] == {"num_deleted_rows": 0, "num_fragments": 2}
    assert described["table_uri"].startswith("s3://")
    assert described["is_only_declared"] is False


def test_describe_and_exists_take_a_version(admin, ns):
    table = f"{ns}$t"
    admin.create(table, rows([1]))
    admin.insert(table, rows([2]))
    first = admin.table(table, "describe", version=1, load_detailed_metadata=True)
    assert (first["version"], first["stats"]["num_fragments"]) == (1, 1)
    admin.table(table, "exists", version=2)
    for operation in ["describe", "exists"]:
        with refused(codes.VERSION_NOT_FOUND):
            admin.table(table, operation, version=3)


def test_describe_resolves_a_tag_that_a_client_made(admin, ns):
    table = f"{ns}$t"
    admin.create(table, rows([1]))
    admin.insert(table, rows([2]))
    clients.dataset(admin, table).tags.create("first", 1)
    assert admin.table(table, "describe", load_detailed_metadata=True, tag="first")["version"] == 1
    with refused(codes.INVALID_INPUT):
        admin.table(table, "describe", tag="first", version=1)


def test_describe_resolves_a_branch_that_a_client_made(server):
    admin, table = server.admin, unique("t")
    admin.create(table, rows([1]))
    admin.insert(table, rows([2]))
    clients.dataset(admin, table).create_branch("side", 1)
    described = admin.table(table, "describe", load_detailed_metadata=True, branch="side")
    assert (described["version"], described["stats"]["num_fragments"]) == (1, 1)
    assert admin.count(table, "id > 0", branch="side") == 1


@pytest.mark.parametrize("name", ["..", "a/../b", "a*", "a b?#%", "'\"\\", "таблица", "x" * 255])
def test_no_name_reaches_a_path(server, name):
    admin, ns = server.admin, unique()
    admin.namespace(ns, "create")
    location = admin.create([ns, name], rows([1]))["location"]
    assert re.fullmatch(r"[0-9a-f]{8}_[A-Za-z0-9_.$-]{1,240}", location.rsplit("/", 1)[1])
    assert admin.tables(ns) == [name]
    assert ids(clients.dataset(admin, f"{ns}${name}").to_table()) == [1]


def test_a_root_table_gets_a_plain_folder_name_if_its_name_is_safe(open_server):
    name = unique("t")
    plain = open_server.admin.create(name, rows([1]))["location"]
    odd = open_server.admin.create(f"{name} 2", rows([1]))["location"]
    assert plain == f"file://{open_server.root.uri}/{name}.lance"
    assert re.search(rf"/[0-9a-f]{{8}}_{name}.2$", odd)


def test_rename_keeps_the_rows_and_frees_the_name(admin, ns):
    admin.create(f"{ns}$old", rows([1, 2]), properties={"owner": "ops"})
    admin.table(f"{ns}$old", "rename", new_table_name="new")
    assert admin.tables(ns) == ["new"]
    admin.create(f"{ns}$old", rows([3]))
    assert (admin.count(f"{ns}$new"), admin.count(f"{ns}$old")) == (2, 1)
    assert admin.table(f"{ns}$new", "describe")["properties"] == {"owner": "ops"}


def test_rename_moves_a_table_between_namespaces(admin, ns):
    name = unique("t")
    admin.create(name, rows([1, 2]))
    admin.table(name, "rename", new_table_name="moved", new_namespace_id=[ns])
    assert name not in admin.tables()
    admin.create(name, rows([3]))
    assert (admin.count(f"{ns}$moved"), admin.count(name)) == (2, 1)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"new_table_name": "taken"}, codes.TABLE_EXISTS),
        ({"new_table_name": "t", "new_namespace_id": ["missing"]}, codes.NAMESPACE_NOT_FOUND),
        ({"new_table_name": "a$b"}, codes.INVALID_INPUT),
        ({"new_table_name": ""}, codes.INVALID_INPUT),
        ({}, codes.INVALID_INPUT),
    ],
)
def test_a_refused_rename_changes_nothing(admin, ns, body, code):
    for name in ["t", "taken"]:
        admin.table(f"{ns}${name}", "declare")
    with refused(code):
        admin.table(f"{ns}$t", "rename", **body)
    assert admin.tables(ns) == ["t", "taken"]


def test_drop_removes_the_files_and_a_new_table_starts_empty(server):
    admin, name = server.admin, unique("t")
    location = admin.create(name, rows([1, 2]))["location"]
    admin.create(f"{name}2", rows([3]))
    assert admin.count(name) == 2
    assert files_of(server.root, location)

    assert admin.table(name, "drop")["id"] == [name]
    assert name not in admin.tables()
    wait_until(lambda: not files_of(server.root, location), "the files are gone")
    assert admin.count(f"{name}2") == 1
    assert admin.create(name, rows([4]))["version"] == 1
    assert admin.count(name) == 1
    assert ids(clients.dataset(admin, name).to_table()) == [4]


def test_lancedb_manages_tables(server):
    db, ns = clients.connect(server.admin), [unique()]
    db.create_namespace(ns)
    db.create_table("t", rows([1]), namespace_path=ns).add(rows([2]))
    with pytest.raises(Exception, match="already exists"):
        db.create_table("t", rows([3]), namespace_path=ns)
    assert db.create_table("t", rows([3]), exist_ok=True, namespace_path=ns).count_rows() == 2
    db.create_table("t", rows([4]), mode="overwrite", namespace_path=ns)

    db.rename_table("t", "u", cur_namespace_path=ns, new_namespace_path=ns)
    assert db.list_tables(ns).tables == ["u"]
    assert ids(db.open_table("u", namespace_path=ns).to_arrow()) == [4]
    db.drop_table("u", namespace_path=ns)
    with pytest.raises(Exception, match="not found"):
        db.open_table("u", namespace_path=ns)

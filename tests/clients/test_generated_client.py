"""A passing and a failing call of each catalog operation through the generated client."""

import lance_namespace_urllib3_client as spec
import pytest

from support import clients, codes, generated
from support.api import arrow_stream
from support.data import ids, rows, unique
from support.generated import rejected
from support.staging import stage_row


@pytest.fixture
def tables(admin):
    return generated.tables(admin)


def test_namespaces(admin, tables):
    namespaces, name = spec.NamespaceApi(tables.api_client), unique()
    namespaces.create_namespace(name, {"properties": {"team": "search"}})
    namespaces.create_namespace(f"{name}$inner", {})
    namespaces.namespace_exists(name, {})
    assert namespaces.describe_namespace(name, {}).properties == {"team": "search"}
    assert namespaces.list_namespaces(name).namespaces == ["inner"]
    with rejected(codes.NAMESPACE_EXISTS):
        namespaces.create_namespace(name, {})
    with rejected(codes.NAMESPACE_NOT_EMPTY):
        namespaces.drop_namespace(name, {})

    namespaces.drop_namespace(name, {"behavior": "Cascade"})
    for call in [
        lambda: namespaces.namespace_exists(name, {}),
        lambda: namespaces.describe_namespace(name, {}),
        lambda: namespaces.list_namespaces(name),
        lambda: namespaces.list_tables(name),
    ]:
        with rejected(codes.NAMESPACE_NOT_FOUND):
            call()


def test_the_life_of_a_table(admin, tables, ns):
    old, new = f"{ns}$old", f"{ns}$new"
    assert tables.create_table(old, arrow_stream(rows([1]))).version == 1
    assert tables.insert_into_table(old, arrow_stream(rows([2]))).num_inserted_rows == 1
    tables.rename_table(old, {"new_table_name": "new"})
    location = tables.deregister_table(new, {}).location
    assert tables.list_tables(ns).tables == []
    tables.register_table(new, {"location": location})
    tables.declare_table(f"{ns}$later", {})

    tables.table_exists(new, {})
    assert ids(clients.dataset(admin, new).to_table()) == [1, 2]
    assert tables.count_table_rows(new, {"predicate": "id = 2"}) == 1
    described = tables.describe_table(new, {}, load_detailed_metadata=True)
    assert (described.location, described.version) == (location, 2)
    assert tables.list_tables(ns, include_declared=False).tables == ["new"]
    assert {new, f"{ns}$later"} <= set(tables.list_all_tables().tables)
    for call in [
        lambda: tables.create_table(new, arrow_stream(rows([3]))),
        lambda: tables.declare_table(new, {}),
        lambda: tables.register_table(new, {"location": "elsewhere"}),
        lambda: tables.rename_table(new, {"new_table_name": "later"}),
    ]:
        with rejected(codes.TABLE_EXISTS):
            call()
    with rejected(codes.INVALID_INPUT, "page_token"):
        tables.list_all_tables(page_token="?")

    tables.drop_table(new)
    for call in [
        lambda: tables.table_exists(new, {}),
        lambda: tables.describe_table(new, {}),
        lambda: tables.count_table_rows(new, {}),
        lambda: tables.insert_into_table(new, arrow_stream(rows([3]))),
        lambda: tables.deregister_table(new, {}),
        lambda: tables.drop_table(new),
    ]:
        with rejected(codes.TABLE_NOT_FOUND):
            call()


def test_versions(admin, tables, ns):
    id = f"{ns}$t"
    admin.create(id, rows([1]))
    staged = stage_row(admin, id, 2)
    assert tables.create_table_version(id, staged).version.version == 2
    assert ids(clients.dataset(admin, id).to_table()) == [1, 2]
    assert tables.describe_table_version(id, {}).version.version == 2
    first = {"ranges": [{"start_version": 1, "end_version": 2}]}
    assert tables.batch_delete_table_versions(id, first).deleted_count == 1
    assert [version.version for version in tables.list_table_versions(id).versions] == [2]
    assert [version["version"] for version in clients.dataset(admin, id).versions()] == [2]

    with rejected(codes.INVALID_INPUT, "manifest_path"):
        tables.create_table_version(id, staged | {"manifest_path": "elsewhere"})
    with rejected(codes.VERSION_NOT_FOUND):
        tables.describe_table_version(id, {"version": 1})
    with rejected(codes.TABLE_NOT_FOUND):
        tables.list_table_versions(f"{ns}$missing")
    with rejected(codes.TABLE_NOT_FOUND):
        tables.batch_delete_table_versions(f"{ns}$missing", first)

"""Restoring, tags and branches, on a plain table and on a partition."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import lance
import pyarrow as pa
import pytest

from support import clients, codes, generated
from support.api import Api, ApiError, grant, refused
from support.data import ids, partitioned, rows, unique
from support.generated import rejected
from support.staging import Files, manifest_name, stage_row


@dataclass
class Table:
    """At version 2. Version 1 has the row 1, and version 2 adds the row 2."""

    id: str
    reader: Api
    writer: Api
    owner: Api

    def open(self, reference=None):
        dataset = clients.dataset(self.writer, self.id)
        return dataset.checkout_version(reference) if reference else dataset

    def ids(self, reference=None):
        return ids(self.open(reference).to_table())


def new_table(admin, kind):
    if kind == "plain":
        namespace, selector = unique(), {}
        admin.namespace(namespace, "create")
        id = f"{namespace}$t"
    else:
        namespace, selector = partitioned(admin), {"tenant": "acme"}
        id = f"{namespace}$tenant=acme"
    admin.create(id, rows([1]))
    admin.insert(id, rows([2]))
    roles = ["reader", "writer", "admin"]
    return Table(id, *(admin.with_key(grant(namespace, role, **selector)) for role in roles))


@pytest.fixture(params=["plain", "partition"])
def table(server, request):
    return new_table(server.admin, request.param)


@pytest.fixture
def plain(admin):
    return new_table(admin, "plain")


def test_restoring_adds_a_version_with_the_old_rows(table):
    owner = generated.tables(table.owner)
    reply = owner.restore_table(table.id, {"version": 1})
    assert (table.open().version, table.ids(), table.ids(2)) == (3, [1], [1, 2])
    assert reply.transaction_id == table.open().read_transaction(3).uuid
    with rejected(codes.VERSION_NOT_FOUND):
        owner.restore_table(table.id, {"version": 9})
    with rejected(codes.BRANCH_NOT_FOUND):
        owner.restore_table(table.id, {"version": 1, "branch": "absent"})


def test_a_partition_is_restored_only_to_the_schema_of_its_namespace(admin):
    table = new_table(admin, "partition")
    described = admin.table(table.id, "describe")
    location, options = described["location"], described["storage_options"]
    lance.write_dataset(pa.table({"x": [1]}), location, mode="overwrite", storage_options=options)
    with refused(codes.INVALID_STATE):
        admin.count(table.id)
    admin.table(table.id, "restore", version=2)
    with refused(codes.SCHEMA_MISMATCH):
        admin.table(table.id, "restore", version=3)
    assert admin.count(table.id) == 2


def test_a_tag_is_created_moved_and_deleted(table):
    reader, writer, owner = map(generated.tables, [table.reader, table.writer, table.owner])
    writer.create_table_tag(table.id, {"tag": "v1.0", "version": 1})
    assert table.ids("v1.0") == [1]
    with rejected(codes.TAG_EXISTS):
        writer.create_table_tag(table.id, {"tag": "v1.0", "version": 2})
    with rejected(codes.VERSION_NOT_FOUND):
        writer.update_table_tag(table.id, {"tag": "v1.0", "version": 9})
    assert reader.get_table_tag_version(table.id, {"tag": "v1.0"}).version == 1

    writer.update_table_tag(table.id, {"tag": "v1.0", "version": 2})
    assert table.ids("v1.0") == [1, 2]
    table.open().tags.create("direct", 1)
    tags = reader.list_table_tags(table.id).tags
    assert {name: tag.version for name, tag in tags.items()} == {"direct": 1, "v1.0": 2}

    owner.delete_table_tag(table.id, {"tag": "v1.0"})
    assert list(table.open().tags.list()) == ["direct"]
    for call in [reader.get_table_tag_version, writer.update_table_tag, owner.delete_table_tag]:
        with rejected(codes.TAG_NOT_FOUND):
            call(table.id, {"tag": "v1.0", "version": 1})


def test_a_branch_that_the_server_made_is_read_and_written_on_both_sides(table):
    writer = generated.tables(table.writer)
    writer.create_table_branch(table.id, {"name": "fix/a", "from_version": 1})
    with rejected(codes.BRANCH_EXISTS):
        writer.create_table_branch(table.id, {"name": "fix/a"})
    assert table.ids(("fix/a", None)) == [1]

    lance.write_dataset(rows([3]), table.open(("fix/a", None)), mode="append")
    table.writer.insert(table.id, rows([4]), branch="fix/a")
    assert table.reader.count(table.id, "id > 0", branch="fix/a") == 3
    assert (table.ids(("fix/a", None)), table.ids()) == ([1, 3, 4], [1, 2])

    writer.create_table_branch(table.id, {"name": "child", "from_branch": "fix/a"})
    assert table.ids(("child", None)) == [1, 3, 4]
    listed = generated.tables(table.reader).list_table_branches(table.id).branches
    parents = {name: (it.parent_branch, it.parent_version) for name, it in listed.items()}
    assert parents == {"fix/a": (None, 1), "child": ("fix/a", 3)}
    assert set(table.open().branches.list()) == set(parents)


def test_a_branch_that_a_client_made_is_read_and_written_on_both_sides(table):
    branch = table.open().create_branch("dev")
    lance.write_dataset(rows([3]), branch, mode="append")
    table.open(("dev", None)).delete("id = 1")
    assert table.reader.versions(table.id, branch="dev") == [2, 3, 4]
    assert table.reader.count(table.id, "id < 4", branch="dev") == 2

    table.writer.insert(table.id, rows([4]), branch="dev")
    assert (table.ids(("dev", None)), table.ids()) == ([2, 3, 4], [1, 2])
    table.owner.table(table.id, "restore", version=3, branch="dev")
    assert (table.ids(("dev", None)), table.ids()) == ([1, 2, 3], [1, 2])


def test_a_branch_is_deleted_with_its_files_once_nothing_rests_on_it(table):
    api, owner = table.owner, generated.tables(table.owner)
    for name, source in [("a", None), ("a/b", None), ("child", "a")]:
        api.table(table.id, "branches/create", name=name, from_branch=source)
    api.insert(table.id, rows([3]), branch="a")
    api.table(table.id, "tags/create", tag="kept", version=3, branch="a")
    assert api.table(table.id, "tags/version", tag="kept") == {"version": 3, "branch": "a"}
    with rejected(codes.INVALID_STATE, "child", "kept"):
        owner.delete_table_branch(table.id, {"name": "a"})

    api.table(table.id, "tags/delete", tag="kept")
    for name in ["child", "a"]:
        owner.delete_table_branch(table.id, {"name": name})
    assert list(table.open().branches.list()) == ["a/b"]
    assert all(path.startswith("tree/a/b/") for path in Files(api, table.id).paths("tree/"))
    with rejected(codes.BRANCH_NOT_FOUND):
        owner.delete_table_branch(table.id, {"name": "a"})

    api.table(table.id, "branches/create", name="a")
    api.insert(table.id, rows([5]), branch="a")
    assert (table.ids(("a", None)), table.ids(("a/b", None))) == ([1, 2, 5], [1, 2])


def test_a_branch_behind_the_gateway_uses_the_index_and_deletions_of_its_parent(plain):
    api = plain.writer
    plain.open().create_scalar_index("id", "BTREE")
    api.insert(plain.id, rows([3, 4]))
    api.table(plain.id, "delete", predicate="id = 3")
    api.table(plain.id, "branches/create", name="dev")
    assert api.count(plain.id, "id = 2", branch="dev") == 1
    api.table(plain.id, "update", predicate="id = 4", updates=[["id", "5"]], branch="dev")
    api.table(plain.id, "delete", predicate="id = 1", branch="dev")
    assert ids(plain.open(("dev", None)).to_table(filter="id < 9")) == [2, 5]
    assert plain.ids() == [1, 2, 4]


def test_a_branch_shows_nothing_of_the_server_s_directory(gateway_server, plain):
    plain.writer.table(plain.id, "branches/create", name="dev")
    plain.writer.insert(plain.id, rows([3]), branch="dev")
    files = Files(plain.reader, plain.id)
    contents = b"".join(files.read(path) for path in files.paths(""))
    assert f"s3://pennon/{files.prefix}".encode() in contents
    assert gateway_server.root.uri.encode() not in contents


def test_a_branch_works_where_clients_see_the_real_directory(open_server):
    api, name = open_server.admin, unique("t")
    api.create(name, rows([1]))
    api.table(name, "branches/create", name="served")
    clients.dataset(api, name).create_branch("direct")
    for branch in ["served", "direct"]:
        api.insert(name, rows([2]), branch=branch)
        assert api.count(name, "id > 0", branch=branch) == 2
        assert ids(clients.dataset(api, name).checkout_version((branch, None)).to_table()) == [1, 2]


def test_a_branch_that_borrows_from_another_table_is_neither_published_nor_followed(server):
    own, other = (new_table(server.admin, "partition") for _ in range(2))
    other.writer.table(other.id, "branches/create", name="dev")
    path = f"tree/dev/{manifest_name(2)}"
    manifest, files = Files(other.reader, other.id).read(path), Files(own.writer, own.id)
    staged = files.write(f"{path}-staged", manifest)
    with refused(codes.INVALID_STATE, "outside"):
        own.writer.table(own.id, "version/create", version=2, branch="dev", manifest_path=staged)
    files.write(path, manifest)
    with refused(codes.INVALID_STATE, "outside"):
        own.writer.count(own.id, "id > 0", branch="dev")


def test_a_commit_does_not_bring_back_a_deleted_branch(plain):
    api = plain.owner
    api.table(plain.id, "branches/create", name="dev")
    request, files = stage_row(api, plain.id, 3, "dev"), Files(api, plain.id)
    path = request["manifest_path"].removeprefix(f"{files.prefix}/")
    manifest = files.read(path)
    api.table(plain.id, "branches/delete", name="dev")
    files.write(path, manifest)
    with refused(codes.BRANCH_NOT_FOUND):
        api.table(plain.id, "version/create", **request)


def test_every_operation_names_a_missing_branch(plain):
    api, ranges = plain.owner, [{"start_version": 0, "end_version": 1}]
    for call in [
        lambda: api.count(plain.id, branch="absent"),
        lambda: api.count(plain.id, branch="absent", version=1),
        lambda: api.insert(plain.id, rows([3]), branch="absent"),
        lambda: api.versions(plain.id, branch="absent"),
        lambda: api.versions(plain.id, branch="absent", descending=True, limit=1),
        lambda: api.table(plain.id, "version/describe", branch="absent", version=1),
        lambda: api.table(plain.id, "version/delete", branch="absent", ranges=ranges),
        lambda: api.table(plain.id, "tags/create", tag="t", version=1, branch="absent"),
        lambda: api.table(plain.id, "branches/create", name="b", from_branch="absent"),
    ]:
        with refused(codes.BRANCH_NOT_FOUND, "absent"):
            call()


def test_bad_names_are_refused_and_leave_nothing(plain):
    api, bad = plain.owner, ["", ".", "..", "a b", "a//b", "a/./b", "../a", "x.lock", "é" * 99]
    for name in [*bad, "a/b", "naïve"]:
        with refused(codes.INVALID_INPUT):
            api.table(plain.id, "tags/create", tag=name, version=1)
    for name in [*bad, "main", "a/data", "a/_versions"]:
        with refused(codes.INVALID_INPUT):
            api.table(plain.id, "branches/create", name=name)
    for name in bad:
        for operation, field in [
            ("tags/version", "tag"),
            ("tags/delete", "tag"),
            ("describe", "tag"),
            ("branches/delete", "name"),
            ("count_rows", "branch"),
        ]:
            with refused(codes.INVALID_INPUT):
                api.table(plain.id, operation, **{field: name})
    files = Files(api, plain.id)
    assert files.paths("_refs") == files.paths("tree") == []


def test_the_longest_names_and_those_beyond_ascii_work(plain):
    plain.writer.table(plain.id, "tags/create", tag="t" * 240, version=1)
    assert plain.ids("t" * 240) == [1]
    for name in ["b" * 240, "größe/一"]:
        plain.writer.table(plain.id, "branches/create", name=name)
        plain.writer.insert(plain.id, rows([3]), branch=name)
        assert plain.ids((name, None)) == [1, 2, 3]
        assert name in plain.reader.table(plain.id, "branches/list")["branches"]


def test_tags_and_branches_are_listed_in_pages(plain):
    for name in "abc":
        plain.writer.table(plain.id, "tags/create", tag=name, version=1)
        plain.writer.table(plain.id, "branches/create", name=name)
    reader = generated.tables(plain.reader)
    for call, field in [(reader.list_table_tags, "tags"), (reader.list_table_branches, "branches")]:
        first = call(plain.id, limit=2)
        second = call(plain.id, limit=2, page_token=first.page_token)
        assert [sorted(getattr(page, field)) for page in [first, second]] == [["a", "b"], ["c"]]
        assert second.page_token is None
        with rejected(codes.TABLE_NOT_FOUND):
            call(f"{plain.id}2")


def test_the_rust_client_drives_tags_and_branches(plain):
    namespace, id = clients.rest_namespace(plain.owner), plain.id.split("$")
    spec = generated.spec
    namespace.create_table_branch(spec.CreateTableBranchRequest(id=id, name="dev"))
    namespace.create_table_tag(spec.CreateTableTagRequest(id=id, tag="t", version=2, branch="dev"))
    assert namespace.list_table_tags(spec.ListTableTagsRequest(id=id)).tags["t"].branch == "dev"
    listed = namespace.list_table_branches(spec.ListTableBranchesRequest(id=id))
    assert listed.branches["dev"].parent_version == 2


def test_one_of_many_racing_creators_makes_a_branch(plain):
    def create(_):
        try:
            plain.writer.table(plain.id, "branches/create", name="dev")
        except ApiError as error:
            return error.code
        return None

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(create, range(8)))
    assert (outcomes.count(None), outcomes.count(codes.BRANCH_EXISTS)) == (1, 7)
    assert plain.ids(("dev", None)) == [1, 2]


def test_what_a_client_left_damaged_or_half_made_can_be_deleted(plain):
    api, files = plain.owner, Files(plain.owner, plain.id)
    files.write("_refs/tags/bad.json", b"{")
    with refused(codes.INVALID_STATE, "bad"):
        api.table(plain.id, "tags/list")
    with refused(codes.INVALID_STATE, "bad"):
        api.table(plain.id, "describe", tag="bad")
    api.table(plain.id, "tags/delete", tag="bad")
    assert api.table(plain.id, "tags/list") == {"tags": {}}

    api.table(plain.id, "branches/create", name="dev")
    files.delete("_refs/branches/dev.json")
    with refused(codes.INVALID_STATE, "DeleteTableBranch"):
        api.table(plain.id, "branches/create", name="dev")
    api.table(plain.id, "branches/delete", name="dev")
    api.table(plain.id, "branches/create", name="dev")


def test_a_partition_without_rows_has_no_history(admin):
    contexts = partitioned(admin)
    id = f"{contexts}$tenant=acme"
    with refused(codes.TABLE_NOT_FOUND):
        admin.table(id, "tags/list")
    with refused(codes.INVALID_INPUT, "tenant"):
        admin.table(contexts, "branches/list")
    admin.table(id, "declare")
    assert admin.table(id, "tags/list") == {"tags": {}}
    assert admin.table(id, "branches/list") == {"branches": {}}
    with refused(codes.INVALID_STATE, "write rows"):
        admin.table(id, "branches/create", name="dev")
    with refused(codes.VERSION_NOT_FOUND):
        admin.table(id, "tags/create", tag="t", version=1)
    with refused(codes.VERSION_NOT_FOUND):
        admin.table(id, "restore", version=1)


@pytest.mark.parametrize("kind", ["plain", "partition"])
def test_writers_create_and_only_admins_delete_or_restore(admin, kind):
    table = new_table(admin, kind)
    for below, operation, body in [
        (table.reader, "tags/create", {"tag": "t", "version": 1}),
        (table.reader, "tags/update", {"tag": "t", "version": 1}),
        (table.reader, "branches/create", {"name": "b"}),
        (table.reader, "create-empty", {}),
        (table.writer, "tags/delete", {"tag": "t"}),
        (table.writer, "branches/delete", {"name": "b"}),
        (table.writer, "restore", {"version": 1}),
    ]:
        with refused(codes.DENIED):
            below.table(table.id, operation, **body)


def test_create_empty_declares(admin, ns):
    for id in [f"{ns}$t", f"{partitioned(admin)}$tenant=acme"]:
        reply = admin.table(id, "create-empty", properties={"a": "b"})
        lance.write_dataset(rows([1]), reply["location"], storage_options=reply["storage_options"])
        assert (admin.count(id), admin.table(id, "describe")["properties"]) == (1, {"a": "b"})
        with refused(codes.TABLE_EXISTS):
            admin.table(id, "create-empty")

"""Register, deregister, and the rules for a location that the caller chooses."""

import lance
import pytest

from support import clients, codes
from support.api import grant, refused
from support.data import ids, partitioned, rows, unique


@pytest.fixture
def api(open_server):
    return open_server.admin


@pytest.fixture
def folder(open_server):
    """A folder of the root, with a dataset at `data` that the server does not know."""
    path = open_server.root.path / unique("imports")
    lance.write_dataset(rows([1, 2]), path / "data")
    return path


@pytest.mark.parametrize("form", ["{name}/data", "{path}/data", "file://{path}/data/"])
def test_register_takes_a_relative_path_an_absolute_one_or_a_uri(api, folder, form):
    name, location = unique("t"), form.format(name=folder.name, path=folder)
    api.table(name, "register", location=location, properties={"owner": "ops"})
    described = api.table(name, "describe")
    assert described["location"] == f"file://{folder}/data"
    assert described["properties"] == {"owner": "ops"}
    assert api.count(name) == 2


def test_register_replaces_a_table_only_in_overwrite_mode(api, folder):
    name = unique("t")
    lance.write_dataset(rows([3]), folder / "other")
    api.table(name, "register", location=f"{folder}/data")
    with refused(codes.TABLE_EXISTS):
        api.table(name, "register", location=f"{folder}/other")
    api.table(name, "register", location=f"{folder}/other", mode="Overwrite")
    assert api.count(name) == 1
    assert lance.dataset(folder / "data").count_rows() == 2


def test_deregister_keeps_the_files_for_a_later_register(server):
    admin, old, new = server.admin, unique("t"), unique("t")
    admin.create(old, rows([1, 2]))
    location = admin.table(old, "deregister")["location"]
    assert old not in admin.tables()
    with refused(codes.TABLE_NOT_FOUND):
        admin.table(old, "describe")

    admin.table(new, "register", location=location)
    assert admin.count(new) == 2
    assert ids(clients.dataset(admin, new).to_table()) == [1, 2]


def test_a_new_table_does_not_inherit_the_files_of_a_deregistered_one(api):
    name = unique("t")
    old = api.create(name, rows([1, 2]))["location"]
    api.table(name, "deregister")
    assert api.create(name, rows([3]))["location"] != old
    assert (api.count(name), lance.dataset(old).count_rows()) == (1, 2)


def test_declare_takes_a_location(api, folder):
    name = unique("t")
    declared = api.table(name, "declare", location=f"{folder}/new")
    assert declared["location"] == f"file://{folder}/new"
    lance.write_dataset(rows([7]), declared["location"])
    assert api.count(name) == 1


@pytest.mark.parametrize("operation", ["register", "declare"])
@pytest.mark.parametrize(
    "location",
    [
        "{folder}/data",
        "{folder}/data/",
        "{folder}/data/_versions",
        "{folder}",
        "{folder}/x/../data",
        "{root}",
        "{root}/__manifest",
        "{root}/__manifest/data",
        "{root}/_pennon",
        "_pennon/keys",
        "../outside",
        "{root}-sibling/t",
    ],
)
def test_a_location_must_be_free_and_inside_the_root(open_server, api, folder, operation, location):
    api.table(unique("t"), "register", location=f"{folder}/data")
    name = unique("t")
    with refused(codes.INVALID_INPUT):
        api.table(
            name, operation, location=location.format(folder=folder, root=open_server.root.path)
        )
    assert name not in api.tables()


def test_a_name_that_merely_starts_like_another_is_no_overlap(api, folder):
    lance.write_dataset(rows([3]), folder / "data2")
    first, second = unique("t"), unique("t")
    api.table(first, "register", location=f"{folder}/data")
    api.table(second, "register", location=f"{folder}/data2")
    api.table(first, "drop")
    assert api.count(second) == 1


def test_a_partition_and_its_mount_cannot_be_registered_again(api):
    contexts = partitioned(api)
    api.insert(contexts, rows([1]))
    location = api.table(f"{contexts}$tenant=acme", "describe")["location"]
    mount = location.rsplit("/", 1)[0]
    for taken in [location, mount, f"{mount}/__manifest"]:
        with refused(codes.INVALID_INPUT):
            api.table(unique("t"), "register", location=taken)


def test_allow_location_opens_one_prefix_outside_the_root(serve, directory, tmp_path):
    for place in ["allowed", "allowed2"]:
        lance.write_dataset(rows([1, 2]), tmp_path / place / "t")
    admin = serve(directory, "--allow-location", str(tmp_path / "allowed")).admin

    admin.table("t", "register", location=f"{tmp_path}/allowed/t")
    assert admin.count("t") == 2
    assert ids(clients.dataset(admin, "t").to_table()) == [1, 2]
    for outside in ["allowed2/t", "allowed/../allowed2/t"]:
        with refused(codes.INVALID_INPUT):
            admin.table("u", "register", location=f"{tmp_path}/{outside}")
    assert admin.tables() == ["t"]


@pytest.mark.parametrize("operation", ["register", "declare"])
def test_only_an_unrestricted_admin_chooses_a_location(admin, ns, operation):
    for narrower in [grant(ns, "admin"), grant("", "writer")]:
        with refused(codes.DENIED):
            admin.with_key(narrower).table(f"{ns}$t", operation, location=unique("place"))
    assert admin.tables(ns) == []

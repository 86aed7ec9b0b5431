"""A row belongs to the partition that holds it, and a partition holds no value of another's."""

import pyarrow as pa
import pytest

from support import clients, contexts
from support.api import grant
from support.contexts import Memory
from support.data import ids, partitioned, rows
from support.roots import files_holding
from support.sabotage import folder_of

SECRET = "for-globex-alone"


def plant(admin, name, planted):
    """acme writes rows straight to its own storage."""
    acme = admin.with_key(grant(name, "writer", tenant="acme"))
    clients.connect(acme).open_table(name).add(planted)


@pytest.mark.parametrize("stored", ["globex", None])
def test_a_row_reads_as_its_partitions_whatever_key_it_was_stored_with(admin, stored):
    name = partitioned(admin)
    admin.insert(name, pa.concat_tables([rows([1]), rows([2], "globex")]))
    plant(admin, name, rows([3], stored))
    owners = {row["id"]: row["tenant"] for row in admin.query(name).to_pylist()}
    assert owners == {1: "acme", 2: "globex", 3: "acme"}
    assert ids(admin.query(name, filter="tenant = 'acme'")) == [1, 3]
    assert ids(admin.query(name, filter="tenant = 'globex' OR id = 0")) == [2]
    assert admin.count(name, "tenant IS NULL OR id = 0") == 0
    assert (
        admin.table(name, "delete", predicate="upper(tenant) = 'GLOBEX'")["num_deleted_rows"] == 1
    )


def test_a_planted_row_draws_no_neighbours_row_into_a_merge(serve, directory):
    admin = serve(directory).admin
    name = partitioned(admin)
    admin.insert(name, rows([1]))
    plant(admin, name, rows([7], "globex"))
    sent = pa.concat_tables([rows([7], "globex", SECRET), rows([8])])
    assert admin.merge(name, sent, ["id", "tenant"])["num_inserted_rows"] == 2
    (globex,) = admin.partitions(f"{name}$tenant=globex")
    holders = {path.split("/")[1] for path in files_holding(directory, SECRET)}
    assert holders == {globex["location"].rsplit("/", 1)[1]}


def test_a_planted_record_neither_hides_nor_catches_a_neighbours(admin):
    name = contexts.create(admin)
    everyone = Memory(admin, name)
    everyone.add({"tenant": "acme", "text": "a"}, {"id": "g", "tenant": "globex", "text": "g"})
    stored = admin.query(f"{name}$tenant=acme")
    forged = {"id": "p", "tenant": "globex", "supersedes_id": "g", "external_id": "e"}
    plant(admin, name, pa.Table.from_pylist([stored.to_pylist()[0] | forged], stored.schema))

    everyone.upsert(
        {"tenant": "globex", "external_id": "e", "text": SECRET},
        {"tenant": "acme", "external_id": "other", "text": "b"},
    )
    assert sorted(everyone.texts()) == sorted(["a", "a", "b", "g", SECRET])
    assert Memory(admin, f"{name}$tenant=globex").texts() == ["g", SECRET]


def test_a_purge_by_id_erases_the_history_of_its_holder_alone(serve, directory):
    admin = serve(directory).admin
    everyone = Memory(admin, contexts.create(admin))
    for n in range(3):
        own = {"id": f"a{n}", "tenant": "acme", "text": "x", "role": f"role-of-a{n}"}
        everyone.add(own, {"tenant": "globex", "text": "y"})
    history = admin.versions(f"{everyone.id}$tenant=globex")
    # An earlier version still holds a record that was forgotten without a purge.
    everyone.call("forget", ids=["a1"])
    assert everyone.call("forget", ids=["a1"], purge=True)["forgotten"] == 0
    assert files_holding(directory, "role-of-a1") == []
    assert admin.versions(f"{everyone.id}$tenant=globex") == history
    assert admin.count(f"{everyone.id}$tenant=globex", version=history[0]) == 1


def test_optimize_clears_the_dictionary_of_a_file_that_holds_foreign_values(serve, directory):
    admin = serve(directory).admin
    labels = pa.array(["own", SECRET]).dictionary_encode()
    both = pa.table({"tenant": ["acme", "globex"], "label": labels})
    name = partitioned(admin, schema=both.schema)
    acme = admin.with_key(grant(name, "writer", tenant="acme"))
    clients.connect(acme).create_table(name, both.slice(0, 1))
    assert files_holding(directory, SECRET)
    admin.table(name, "optimize", retention="0s")
    assert files_holding(directory, SECRET) == []
    assert admin.query(name).to_pylist() == [{"tenant": "acme", "label": "own"}]


def test_a_purge_by_id_deletes_a_log_that_may_hold_the_record(serve, directory):
    server = serve(directory)
    everyone = Memory(server.admin, contexts.create(server.admin))
    everyone.add({"tenant": "acme", "text": "x"}, {"tenant": "globex", "text": "y"})
    # A stand-in for a log whose rows were merged, and then deleted and pruned.
    log = folder_of(server, f"{everyone.id}$tenant=acme") / "_mem_wal"
    log.mkdir()
    (log / "entry").write_text(SECRET)
    everyone.call("forget", ids=["long-gone"], purge=True)
    assert files_holding(directory, SECRET) == []

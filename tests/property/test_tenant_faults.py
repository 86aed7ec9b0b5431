"""Whatever a direct writer does to its partition, its neighbours and the operator carry on."""

import json
import os
import random
from urllib.parse import unquote

import pyarrow as pa
import pytest

from support import codes, sabotage
from support.api import grant, path_id
from support.data import ids, partitioned, rows
from support.server import pennon

FIRST_SEED = int(os.environ.get("PENNON_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PENNON_FAULT_SEEDS", len(sabotage.ALL))))


class Neighbours:
    """A namespace in which acme does harm, and the ids that the other tenants must have."""

    def __init__(self, server, rng):
        self.admin, self.root, self.rng = server.admin, server.root, rng
        self.id = partitioned(self.admin)
        self.admin.insert(self.id, rows([0, 1]))
        self.admin.insert(self.id, pa.concat_tables([rows([2, 3]), rows([10, 11], "globex")]))
        self.globex = self.admin.with_key(grant(self.id, "writer", tenant="globex"))
        self.expected = {"globex": {10, 11}}
        self.folder = sabotage.folder_of(server, f"{self.id}$tenant=acme")

    def write_as_a_neighbour(self):
        self.globex.insert(self.id, rows([12, 13], "globex"))
        self.globex.table(self.id, "update", predicate="id = 12", updates=[["agent", "'other'"]])
        self.globex.table(self.id, "delete", predicate="id = 13")
        self.expected["globex"].add(12)

    def merge_for_a_neighbour(self):
        reply = self.admin.merge(self.id, rows([10, 100], "globex"), ["id", "tenant"])
        assert (reply["num_updated_rows"], reply["num_inserted_rows"]) == (1, 1)
        self.expected["globex"].add(100)

    def add_and_forget_tenants(self):
        self.admin.insert(self.id, pa.concat_tables([rows([20], "new"), rows([30], "gone")]))
        self.admin.table(f"{self.id}$tenant=gone", "drop")
        self.expected["new"] = {20}

    def change_the_schema(self):
        column = {"name": "score", "expression": "id * 2"}
        self.admin.table(self.id, "add_columns", new_columns=[column])
        assert self.globex.count(self.id, "score = 20") == 1

    def index(self):
        self.admin.table(self.id, "create_scalar_index", column="agent", index_type="BITMAP")

    def optimize(self):
        self.admin.table(self.id, "optimize", retention="0s")

    def list_partitions(self):
        listed = self.admin.partitions(self.id, load_detailed_metadata=True)
        counts = {it["values"]["tenant"]: it.get("num_rows") for it in listed}
        del counts["acme"]
        assert counts == {tenant: len(ids) for tenant, ids in self.expected.items()}

    def repartition(self):
        self.admin.partition(self.id, "evolve", partition_by="tenant, bucket(id, 1)")
        reply = self.admin.send("POST", f"/v1/partition/{path_id(self.id)}/repartition", {})
        # A tag keeps its own partition from being moved, and the reply says so.
        assert reply.status == 200 or "acme cannot be moved" in reply.json()["error"]
        moved = self.admin.partitions(f"{self.id}$tenant=globex")
        assert [partition["spec_id"] for partition in moved] == [2]

    def check_neighbours(self, table):
        found = {}
        for row in table.to_pylist():
            found.setdefault(row["tenant"], []).append(row["id"])
        found.pop("acme", None)
        assert {tenant: sorted(ids) for tenant, ids in found.items()} == {
            tenant: sorted(ids) for tenant, ids in self.expected.items()
        }

    def read(self):
        """Returns whether a read of the whole namespace fails on acme's partition."""
        assert ids(self.globex.query(self.id)) == sorted(self.expected["globex"])
        self.check_neighbours(self.admin.query(self.id, filter="tenant != 'acme'"))
        path = f"/v1/table/{path_id(self.id)}/query"
        whole = self.admin.send("POST", path, {"k": 0})
        lenient = self.admin.send("POST", path, {"k": 0, "skip_damaged": True})
        assert lenient.status == 200, lenient.data
        self.check_neighbours(pa.ipc.open_file(lenient.data).read_all())
        skipped = unquote(lenient.headers.get("pennon-skipped", ""))
        if whole.status == 200:
            self.check_neighbours(pa.ipc.open_file(whole.data).read_all())
            assert not skipped
            return False
        error = whole.json()
        assert (error["code"], "acme" in error["error"]) == (codes.INVALID_STATE, True), error
        assert "acme" in skipped
        assert "globex" not in skipped
        return True

    def findings(self):
        return json.loads(pennon("check", *self.root.flags, "--json").stdout)


@pytest.mark.parametrize("seed", SEEDS)
def test_damage_stays_in_its_partition_and_is_repaired(serve, directory, seed):
    rng = random.Random(seed)
    space = Neighbours(serve(directory, "--upkeep-interval=0s"), rng)
    last = sabotage.ALL[seed % len(sabotage.ALL)]
    first = [] if last in sabotage.COMMITS else sabotage.COMMITS
    for harm in [*rng.sample(first, min(len(first), rng.randrange(2))), last]:
        print(harm.__name__)
        harm(space.folder, rng)
    if rng.random() < 0.5:
        print("a replica with nothing in its caches")
        space.admin = serve(directory, "--upkeep-interval=0s").admin

    if space.read():
        assert {it["name"] for it in space.findings()} == {f"{space.id}$tenant.acme"}
    steps = [space.write_as_a_neighbour, space.merge_for_a_neighbour, space.add_and_forget_tenants]
    steps += [space.change_the_schema, space.index, space.optimize, space.list_partitions]
    for step in rng.sample(steps, len(steps)) + [space.repartition] * (rng.random() < 0.5):
        print(step.__name__)
        step()
        space.read()

    repairs = space.admin.partition(space.id, "repair")["repairs"]
    print(repairs)
    assert all("acme" in repair["partition"] and "error" not in repair for repair in repairs)
    assert space.admin.partition(space.id, "repair")["repairs"] == []
    space.admin.insert(space.id, rows([4]))
    assert space.admin.count(f"{space.id}$tenant=acme", "id = 4 AND score IS NULL") == 1
    assert not space.read()
    reply = space.admin.send("POST", f"/v1/table/{path_id(space.id)}/optimize", {"retention": "0s"})
    assert (reply.status, reply.headers.get("pennon-skipped")) == (200, None)
    assert space.findings() == []

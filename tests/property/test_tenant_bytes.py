"""Under random schemas and requests, a tenant's values stay in its own files and replies."""

import os
import random

import lance
import pyarrow as pa
import pytest

from support import arrow_types, codes
from support.api import ApiError, grant, path_id, refused
from support.arrow_types import BLOB, DICTIONARIES, LEAVES, NESTINGS, OLDER_BLOB, Kind
from support.data import partitioned
from support.roots import files_holding

FIRST_SEED = int(os.environ.get("PENNON_SEED", "0"))
# So many seeds in a row use every leaf type.
ROUND = 6
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PENNON_TENANT_SEEDS", ROUND)))
TENANTS = ["acme", "globex", "initech"]
LAYOUTS = [
    "tenant",
    "bucket(tenant, 1) AS one",
    "bucket(tenant, 2) AS two",
    "tenant, bucket(id, 2)",
]
KEYS = {"id": pa.int64(), "tenant": pa.string(), "edits": pa.int64()}


def schema_of(kinds):
    fields = [arrow_types.field_of(name, kind) for name, kind in kinds.items()]
    return pa.schema([*KEYS.items(), *fields])


def named(kinds):
    return {f"c{n}": kind for n, kind in enumerate(kinds)}


def is_accepted(admin, *kinds):
    try:
        partitioned(admin, schema=schema_of(named(kinds)))
    except ApiError as error:
        if error.code != codes.INVALID_INPUT:
            raise
        return False
    return True


def draw_kinds(admin, seed, rng):
    """This seed's share of the leaf types, a blob, and dictionaries, as they are and nested."""
    leaves = [*LEAVES[seed % ROUND :: ROUND], *rng.sample(DICTIONARIES, 2)]
    nested = [rng.choice(NESTINGS)(leaf) for leaf in leaves]
    deeper = [rng.choice(NESTINGS)(kind) for kind in nested[-3:]]
    blobs = [[BLOB], [OLDER_BLOB], []][seed % 3]
    return named(
        [*blobs, *(it for it in leaves + nested + deeper if is_accepted(admin, it, *blobs))]
    )


class Namespace:
    """A partitioned namespace, and the rows that it must have."""

    def __init__(self, server, kinds, rng, **properties):
        self.admin, self.root, self.rng, self.kinds = server.admin, server.root, rng, kinds
        self.layout = rng.choice(LAYOUTS)
        self.id = partitioned(self.admin, self.layout, schema_of(kinds), **properties)
        self.keys = {it: self.admin.with_key(grant(self.id, "writer", tenant=it)) for it in TENANTS}
        self.markers = {tenant: self.new_marker() for tenant in TENANTS}
        self.own_folders = {tenant: set() for tenant in TENANTS}
        self.rows, self.next_id, self.added = {}, 0, 0

    def new_marker(self):
        return "".join(self.rng.choices("QXZJKVW", k=8))

    def draw_row(self, tenant, id=None):
        if id is None:
            id, self.next_id = self.next_id, self.next_id + 1
        marker = self.markers[tenant]
        values = {name: kind.value(marker, self.rng) for name, kind in self.kinds.items()}
        return {"id": id, "tenant": tenant, "edits": 0} | values

    def table(self, rows):
        keys = [pa.array([row[name] for row in rows], type) for name, type in KEYS.items()]
        values = [
            arrow_types.array_of([row[name] for row in rows], kind)
            for name, kind in self.kinds.items()
        ]
        return pa.table(keys + values, schema_of(self.kinds))

    def insert(self):
        rows = [self.draw_row(tenant) for tenant in TENANTS * 3]
        self.admin.insert(self.id, self.table(rows))
        self.rows |= {row["id"]: row for row in rows}

    def insert_a_slice(self):
        """Its buffers still hold the other tenants' values when it is sent."""
        rows = [self.draw_row(tenant) for tenant in TENANTS]
        at = self.rng.randrange(len(rows))
        self.keys[rows[at]["tenant"]].insert(self.id, self.table(rows).slice(at, 1))
        self.rows[rows[at]["id"]] = rows[at]

    def update(self):
        self.admin.table(
            self.id, "update", predicate="id % 2 = 0", updates=[["edits", "edits + 1"]]
        )
        for row in self.rows.values():
            row["edits"] += row["id"] % 2 == 0

    def merge(self):
        changed = [row for row in self.rows.values() if self.rng.random() < 0.4]
        rows = [self.draw_row(row["tenant"], row["id"]) for row in changed]
        rows += [self.draw_row(tenant) for tenant in TENANTS]
        self.admin.merge(self.id, self.table(rows), self.rng.choice([["id"], ["id", "tenant"]]))
        self.rows |= {row["id"]: row for row in rows}

    def merge_one_column(self):
        for row in self.rows.values():
            row["edits"] += 10
        sent = self.table(list(self.rows.values())).select(KEYS)
        self.admin.merge(self.id, sent, when_not_matched_insert_all=False)

    def delete(self):
        self.admin.table(self.id, "delete", predicate="id % 5 = 1")
        self.rows = {id: row for id, row in self.rows.items() if id % 5 != 1}

    def compact(self):
        self.admin.table(self.id, "optimize")

    def evolve(self):
        self.layout = self.rng.choice([it for it in LAYOUTS if it != self.layout])
        self.admin.partition(self.id, "evolve", partition_by=self.layout)

    def repartition(self):
        self.evolve()
        self.admin.partition(self.id, "repartition")

    def add_and_drop_a_column(self):
        self.added += 1
        column = {"name": f"added{self.added}", "expression": "id + 1"}
        self.admin.table(self.id, "add_columns", new_columns=[column])
        self.admin.table(self.id, "drop_columns", columns=[column["name"]])

    def erase(self):
        tenant = self.rng.choice(sorted({row["tenant"] for row in self.rows.values()}))
        self.admin.table(f"{self.id}$tenant={tenant}", "drop")
        self.rows = {id: row for id, row in self.rows.items() if row["tenant"] != tenant}
        assert files_holding(self.root, self.markers[tenant]) == []
        self.markers[tenant] = self.new_marker()
        self.insert()

    def folders(self, selector=""):
        listed = self.admin.partitions(self.id + selector)
        return {partition["location"].rsplit("/", 1)[1] for partition in listed}

    def check_files(self):
        for tenant, marker in self.markers.items():
            holders = {path.split("/")[1] for path in files_holding(self.root, marker)}
            # The files of a partition that was moved stay for a while.
            self.own_folders[tenant] |= self.folders(f"$tenant={tenant}")
            assert holders <= self.own_folders[tenant], tenant

    def check_replies(self):
        plain = [name for name, kind in self.kinds.items() if kind not in (BLOB, OLDER_BLOB)]
        order = [{"column_name": "id", "ascending": True, "nulls_first": False}]
        for tenant, api in [*self.keys.items(), (None, self.admin)]:
            body = self.rng.choice([{}, {"filter": "id >= 0"}, {"order_by": order}])
            reply = api.send("POST", f"/v1/table/{path_id(self.id)}/query", {"k": 0} | body)
            assert reply.status == 200, reply.data
            shown = {it for it, marker in self.markers.items() if marker.encode() in reply.data}
            assert tenant is None or shown <= {tenant}
            rows = [row for _, row in sorted(self.rows.items()) if tenant in (None, row["tenant"])]
            found = pa.ipc.open_file(reply.data).read_all().select([*KEYS, *plain]).to_pylist()
            expected = self.table(rows).select([*KEYS, *plain]).to_pylist()
            assert sorted(found, key=lambda row: row["id"]) == expected

    def check_blobs(self):
        """A reply only describes a blob, so they are read from the partitions' folders."""
        for name in [name for name, kind in self.kinds.items() if kind in (BLOB, OLDER_BLOB)]:
            stored = {}
            for folder in self.folders():
                (path,) = self.root.path.glob(f"*/{folder}")
                rows = lance.dataset(path).to_table(["id", name], blob_handling="all_binary")
                stored |= {row["id"]: row[name] or None for row in rows.to_pylist()}
            assert stored == {id: row[name] for id, row in self.rows.items()}

    def run(self):
        steps = [self.insert, self.insert_a_slice, self.update, self.merge, self.merge_one_column]
        steps += [self.delete, self.compact, self.evolve, self.repartition, self.erase]
        steps += [self.add_and_drop_a_column]
        for step in [self.insert, *self.rng.sample(steps, len(steps))]:
            print(step.__name__, "under", self.layout)
            step()
            self.check_files()
            self.check_replies()
        self.check_blobs()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_marker_reaches_another_tenant_or_outlives_its_erasure(serve, directory, seed):
    server, rng = serve(directory, "--upkeep-interval=0s"), random.Random(seed)
    kinds = draw_kinds(server.admin, seed, rng)
    print(schema_of(kinds))
    space = Namespace(server, kinds, rng, commit_mode=["independent", "atomic"][seed // 3 % 2])
    space.run()
    # The search can find a marker, so it means something when it finds none.
    assert all(files_holding(directory, marker) for marker in space.markers.values())


def test_the_usual_types_are_accepted(admin):
    usual = [*arrow_types.PLAIN, *DICTIONARIES, BLOB]
    usual += [nest(leaf) for nest in NESTINGS[:2] for leaf in [LEAVES[0], DICTIONARIES[0]]]
    partitioned(admin, schema=schema_of(named(usual)))


@pytest.mark.parametrize(
    "type",
    [
        pa.list_view(pa.string()),
        pa.month_day_nano_interval(),
        pa.list_(pa.string(), 2),
        pa.struct({"pairs": pa.list_(pa.struct({"n": pa.int8()}), 2)}),
    ],
    ids=str,
)
def test_a_type_that_cannot_be_stored_is_refused_by_its_column(admin, type):
    with refused(codes.INVALID_INPUT, "odd_one"):
        partitioned(admin, schema=schema_of({"odd_one": Kind(type, lambda *_: None)}))

"""A replica that answers from its cache gives what one without a cache plans and reads."""

import os
import random
from datetime import datetime, timedelta

import lance
import pyarrow as pa
import pytest

from support import contexts
from support.contexts import Memory
from support.metrics import metric
from support.roots import Directory
from support.server import Server

FIRST_SEED = int(os.environ.get("PENNON_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PENNON_CACHE_SEEDS", "3")))
STEPS = 25
DIMENSIONS = 4
LAYOUTS = ["tenant", "bucket(tenant, 1) AS shard", "tenant,source"]
METRICS = ["l2", "cosine", "dot"]
TENANTS = ["acme", "globex"]
WORDS = ["refund", "Refunds", "invoice", "café", "late", "parcel", "the", "password"]
FILTERS = [
    None,
    {"role": "user"},
    {"role": {"in": ["assistant", "tool"]}, "n": {"gte": 2}},
    {"tenant": "acme"},
    {"source": {"in": []}},
    {"session_id": None},
    {"text_payload": {"contains": "refund"}},
    {"created_at": {"lt": "2026-01-01T00:00:20Z"}},
]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """Without upkeep, so that no compaction comes between the two reads of a comparison."""
    root = Directory(tmp_path_factory.mktemp("root"))

    def start(*flags):
        folder = tmp_path_factory.mktemp("server")
        return Server.on(root, folder, "--no-auth", "--upkeep-interval=0s", *flags, env={})

    with start() as cached, start("--cache-memory=0") as planned:
        yield cached.admin, planned.admin


class Run:
    def __init__(self, replicas, seed):
        self.replicas, self.rng = replicas, random.Random(seed)
        layout, distance = LAYOUTS[seed % 3], METRICS[(seed + seed // 3) % 3]
        self.name = contexts.create(replicas[0], layout, DIMENSIONS, distance_metric=distance)
        self.ids, self.own_column = [], None

    def writer(self):
        """Mostly the replica with the cache, whose writes fill it."""
        return self.replicas[self.rng.random() < 0.3]

    def memory(self):
        return Memory(self.writer(), f"{self.name}$tenant={self.rng.choice(TENANTS)}")

    def vector(self):
        return [self.rng.uniform(-1, 1) for _ in range(DIMENSIONS)]

    def text(self):
        return " ".join(self.rng.choices(WORDS, k=self.rng.randint(1, 5)))

    def new_id(self):
        """An id, and a time that no other record has."""
        self.ids.append(f"r{len(self.ids)}")
        return self.ids[-1], datetime(2026, 1, 1) + timedelta(seconds=len(self.ids))

    def record(self):
        rng = self.rng
        earlier = rng.choice(self.ids or ["none"])
        id, time = self.new_id()
        optional = {
            "embedding": (0.8, self.vector()),
            "role": (0.5, rng.choice(["assistant", "tool"])),
            "source": (0.5, "mail"),
            "session_id": (0.3, "s1"),
            "metadata": (0.6, {"n": rng.randrange(4)}),
            "state_metadata": (0.2, {"step": rng.choice([None, 3])}),
            "relationships": (0.3, [{"target_id": earlier}] * rng.randrange(3)),
            "binary_payload": (0.1, "AAH/"),
            "expires_at": (0.2, rng.choice(["2001-01-01T00:00:00Z", "2201-01-01T00:00:00Z"])),
            "lifecycle_status": (0.1, rng.choice(["retired", "contradicted"])),
            "supersedes_id": (0.1, earlier),
            self.own_column or "retired_reason": (0.3, "given"),
        }
        chosen = {name: value for name, (odds, value) in optional.items() if rng.random() < odds}
        return {"id": id, "created_at": time.isoformat(), "text": self.text()} | chosen

    def add(self):
        self.memory().add(*[self.record() for _ in range(self.rng.randint(1, 6))])

    def add_without_id(self):
        self.memory().add(self.record() | {"id": None})

    def upsert(self):
        self.memory().upsert(self.record() | {"external_id": f"e{self.rng.randrange(3)}"})

    def forget(self):
        self.memory().call("forget", ids=self.rng.sample(self.ids, 2))

    def purge(self):
        self.memory().call("forget", ids=self.rng.sample(self.ids, 2), purge=True)

    def update(self):
        change = {"predicate": "role = 'tool'", "updates": [["text_payload", f"'{self.text()}'"]]}
        self.writer().table(self.name, "update", **change)

    def compact(self):
        self.writer().table(self.name, "optimize", retention="0s")

    def drop_a_tenant(self):
        self.writer().table(f"{self.name}$tenant=globex", "drop")
        Memory(self.writer(), f"{self.name}$tenant=globex").add(self.record())

    def change_a_column(self):
        """The files stay as they are, and are read under another schema."""
        name = f"c{len(self.ids)}{self.rng.randrange(10**6)}"
        if self.own_column:
            renamed = [{"path": self.own_column, "rename": name}]
            self.writer().table(self.name, "alter_columns", alterations=renamed)
        else:
            added = [{"name": name, "expression": "CAST(NULL AS string)"}]
            self.writer().table(self.name, "add_columns", new_columns=added)
        self.own_column = name

    def partition(self):
        return lance.dataset(self.rng.choice(self.writer().partitions(self.name))["location"])

    def write_directly(self):
        """With any tenant's key, or none."""
        dataset = self.partition()
        id, time = self.new_id()
        row = {
            "id": id,
            "created_at": time,
            "tenant": self.rng.choice([*TENANTS, None]),
            "run_id": "direct",
            "role": "user",
            "lifecycle_status": "active",
            "content_type": "text/plain",
            "text_payload": self.text(),
            "embedding": self.vector(),
            "supersedes_id": self.rng.choice([None, self.rng.choice(self.ids)]),
        }
        dataset.insert(pa.Table.from_pylist([row], dataset.schema))

    def delete_directly(self):
        self.partition().delete(f"id = '{self.rng.choice(self.ids)}'")

    def read(self):
        rng = self.rng
        operation, body = rng.choice(
            [
                ("get", {"id": rng.choice(self.ids)}),
                ("get", {"external_id": f"e{rng.randrange(3)}"}),
                ("list", {"limit": rng.choice([4, 100])}),
                ("search", {"query": self.vector(), "limit": rng.choice([3, 100])}),
                ("retrieve", {"text": self.text(), "limit": rng.choice([3, 100])}),
                ("retrieve", {"text": self.text(), "vector": self.vector()}),
            ]
        )
        body["filters"] = rng.choice(FILTERS) if rng.random() < 0.5 else None
        for flag in ["include_expired", "include_retired", "include_embedding"]:
            body[flag] = rng.random() < 0.4
        id = self.name + rng.choice(["", "$tenant=acme", "$tenant=acme", "$tenant=globex"])
        cached, planned = self.compare(id, operation, body)
        if cached.get("page_token"):
            self.compare(id, operation, body | {"page_token": planned["page_token"]})
        return any(cached.values())

    def compare(self, id, operation, body):
        cached, planned = [Memory(api, id).call(operation, **body) for api in self.replicas]
        for hit in planned.get("results", []) if operation == "search" else []:
            hit["distance"] = pytest.approx(hit["distance"], abs=1e-5)
        assert cached == planned, (id, operation, body)
        return cached, planned


CHANGES = [
    *[Run.add, Run.add_without_id, Run.upsert, Run.write_directly] * 2,
    Run.forget,
    Run.purge,
    Run.update,
    Run.compact,
    Run.drop_a_tenant,
    Run.change_a_column,
    Run.delete_directly,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_cache_changes_no_reply(replicas, seed):
    cached, planned = replicas
    hits_before = metric(cached, "cache_lookups_total", cache="rows", outcome="hit")
    run = Run(replicas, seed)
    for tenant in TENANTS:
        Memory(cached, f"{run.name}$tenant={tenant}").add(*[run.record() for _ in range(8)])
    found = 0
    for change in run.rng.sample(CHANGES * 2, STEPS):
        found += sum(run.read() for _ in range(4))
        change(run)
    assert found > STEPS
    assert metric(cached, "cache_lookups_total", cache="rows", outcome="hit") > hits_before + STEPS
    assert metric(planned, "cache_lookups_total", cache="rows") == 0

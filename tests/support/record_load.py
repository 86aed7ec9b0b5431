"""Writes and jobs on one context namespace, and the account of the records that it must hold."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa

from support import clients, contexts
from support.api import Api
from support.contexts import Memory
from support.load import Ledger

Step = Callable[[Api], None]

# Tenants share partitions under both, so that an erasure has to rewrite what others write to.
LAYOUTS = ["bucket(tenant, 1) AS one", "bucket(tenant, 2) AS two"]


class DirectWriteError(Exception):
    """LanceDB did not acknowledge a write. It has no types or codes that tell why."""


class RecordLoad:
    """Each of `writes` and `jobs` is one kind of work. It is safe to run them from many threads."""

    def __init__(self, api: Api) -> None:
        self.name = contexts.create(api, LAYOUTS[0])
        self.records = Ledger()
        self.acknowledged: Counter[str] = Counter()
        self.writes: list[Step] = [self.add, self.upsert, self.delete]
        self.jobs: list[Step] = [self.purge, self.optimize, self.repartition, self.drop, self.alter]
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._add(api, "direct")
        # LanceDB takes its endpoint from the server alone, and without one it would turn to AWS.
        described = api.table([self.name, "one=0"], "describe")
        if described["location"].startswith("s3://"):
            assert described["storage_options"]["aws_endpoint"].startswith("http://127.0.0.1:")

    def run(self, step: Step, api: Api) -> None:
        step(api)
        with self._lock:
            self.acknowledged[step.__name__] += 1

    def add(self, api: Api) -> None:
        self._add(api, "kept")

    def upsert(self, api: Api) -> None:
        """Replaces a record, which is there twice if a rewrite brings the old one back."""
        id = self._add(api, "kept")[0]
        self._memory(api, "kept").upsert({"id": id, "external_id": id, "text": "replaced"})

    def delete(self, api: Api) -> None:
        self._forget(api, purge=False)

    def purge(self, api: Api) -> None:
        self._forget(api, purge=True)

    def drop(self, api: Api) -> None:
        tenant = f"dropped{next(self._numbers)}"
        with self._removing(self._add(api, tenant)):
            api.table([self.name, f"tenant={tenant}"], "drop")

    def optimize(self, api: Api) -> None:
        api.table(self.name, "optimize", retention="0s")

    def repartition(self, api: Api) -> None:
        specs = {found["spec_id"] for found in api.partitions(self.name)}
        properties = api.namespace(self.name, "describe")["properties"]
        newest = sum(key.startswith("partition_spec_v") for key in properties)
        if specs == {newest}:
            api.partition(self.name, "evolve", partition_by=LAYOUTS[newest % 2])
        api.partition(self.name, "repartition")

    def alter(self, api: Api) -> None:
        column = {"name": f"extra{next(self._numbers)}", "expression": "upper(id)"}
        api.table(self.name, "add_columns", new_columns=[column])
        api.table(self.name, "drop_columns", columns=[column["name"]])

    def write_directly(self, api: Api) -> None:
        """LanceDB adds two records to storage itself, and deletes one of them."""
        found = max(api.partitions([self.name, "tenant=direct"]), key=lambda it: it["spec_id"])
        *namespace, name = found["table_id"]
        with self._as_lancedb():
            table = clients.connect(api).open_table(name, namespace_path=namespace)
            like = table.search().limit(1).to_arrow().to_pylist()
        if not like:
            raise DirectWriteError("the partition has no record to copy")
        ids = self._ids()
        owner = {"tenant": "direct", "external_id": None}
        records = pa.Table.from_pylist([like[0] | owner | {"id": id} for id in ids], table.schema)
        with self.records.adding(*ids), self._as_lancedb():
            table.add(records)
        with self._removing(ids[:1]), self._as_lancedb():
            table.delete(f"id = '{ids[0]}'")

    def check(self, api: Api) -> None:
        self.records.check(api.query(self.name)["id"].to_pylist())

    @contextmanager
    def _as_lancedb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise DirectWriteError(str(error)) from error

    @contextmanager
    def _removing(self, ids: list[str]) -> Iterator[None]:
        with ExitStack() as removals:
            for id in ids:
                removals.enter_context(self.records.removing(id))
            yield

    def _memory(self, api: Api, tenant: str) -> Memory:
        return Memory(api, [self.name, f"tenant={tenant}"])

    def _ids(self) -> list[str]:
        return [f"r{next(self._numbers)}" for _ in range(2)]

    def _add(self, api: Api, tenant: str) -> list[str]:
        ids = self._ids()
        records = [{"id": id, "external_id": id, "text": id} for id in ids]
        with self.records.adding(*ids):
            self._memory(api, tenant).add(*records)
        return ids

    def _forget(self, api: Api, *, purge: bool) -> None:
        ids = self._add(api, "kept")[:1]
        with self._removing(ids):
            self._memory(api, "kept").call("forget", ids=ids, purge=purge)

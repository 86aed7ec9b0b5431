"""A mixed load on replicas that may be killed, and the account of what they acknowledged."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from support.api import Api, grant
from support.data import partitioned, rows
from support.outcomes import stored_ids

Item = str | int


@dataclass
class Ledger:
    """What a set must hold. A change that got no answer may have gone either way."""

    present: set[Item] = field(default_factory=set)
    doubtful: set[Item] = field(default_factory=set)

    @contextmanager
    def adding(self, *items: Item) -> Iterator[None]:
        self.doubtful.update(items)
        yield
        self.present.update(items)
        self.doubtful.difference_update(items)

    @contextmanager
    def removing(self, item: Item) -> Iterator[None]:
        self.doubtful.add(item)
        self.present.remove(item)
        yield
        self.doubtful.remove(item)

    def check(self, found: Iterable[Item]) -> None:
        counts = Counter(found)
        assert not self.present - set(counts), "acknowledged and lost"
        assert not set(counts) - self.present - self.doubtful, "never added, or removed and back"
        assert not [item for item, count in counts.items() if count > 1], "there twice"


class Load:
    """Each of `steps` is one kind of work. It is safe to run them from many threads."""

    def __init__(self, api: Api) -> None:
        api.namespace("a", "create")
        partitioned(api, name="contexts")
        self.tables, self.keys = Ledger(), Ledger()
        self.rows: dict[str, Ledger] = {}
        # When the drop of each table was sent, on the monotonic clock.
        self.drops: dict[str, float] = {}
        self.acknowledged: Counter[str] = Counter()
        self.steps: list[Callable[[Api], None]] = [
            self.declare,
            self.create_and_drop,
            self.insert,
            self.insert_routed,
            self.make_key,
        ]
        self._numbers = itertools.count()
        self._secrets: dict[str, str] = {}
        self._touched: set[str] = set()
        self._lock = threading.Lock()
        self._table = ""

    def begin_round(self, api: Api) -> None:
        self._touched.clear()
        self._secrets.clear()
        self._table = self._name("rows")
        self._create(api, self._table)

    def run(self, step: Callable[[Api], None], api: Api) -> None:
        step(api)
        with self._lock:
            self.acknowledged[step.__name__] += 1

    def declare(self, api: Api) -> None:
        name = self._name("declared")
        with self.tables.adding(name):
            api.table(name, "declare")

    def create_and_drop(self, api: Api) -> None:
        name = self._name("dropped")
        self._create(api, name)
        self.drops[name] = time.monotonic()
        with self.tables.removing(name):
            api.table(name, "drop")

    def insert(self, api: Api) -> None:
        ids = self._ids()
        with self._rows_of(self._table).adding(*ids):
            api.insert(self._table, rows(ids))

    def insert_routed(self, api: Api) -> None:
        """Into two partitions, which are often new and often wanted by another request too."""
        first, second = self._ids(), self._ids()
        # The number of acknowledged inserts is a clock that racing requests agree on.
        now = self.acknowledged["insert_routed"] // 4
        one, other = f"t{now}", f"t{now + 1}"
        with (
            self._rows_of(f"contexts$tenant.{one}").adding(*first),
            self._rows_of(f"contexts$tenant.{other}").adding(*second),
        ):
            api.insert("contexts", pa.concat_tables([rows(first, one), rows(second, other)]))

    def make_key(self, api: Api) -> None:
        name = f"key{next(self._numbers)}"
        with self.keys.adding(name):
            self._secrets[name] = api.with_key(grant("a", "reader"), name=name).key or ""

    def check(self, api: Api, *, every_row: bool = False) -> None:
        """Holds a replica against the account. Rows are read where this round wrote some."""
        listed = api.all_tables()
        self.tables.check(name for name in listed if not name.startswith("contexts$"))
        self.keys.check(key["name"] for key in api.call("GET", "/v1/auth/keys")["keys"])
        for name, secret in self._secrets.items():
            assert Api(api.url, secret).call("GET", "/v1/auth/whoami")["name"] == name
        assert len(set(listed)) == len(listed), "a partition was made twice"
        for name in self.rows if every_row else self._touched:
            # A drop that did not take effect must leave the table whole.
            if name in listed or name not in self.drops:
                self.rows[name].check(stored_ids(api, name) if name in listed else [])

    def _name(self, stem: str) -> str:
        """A new name that no other starts with, in the root or in a namespace."""
        number = next(self._numbers)
        return f"{'a$' if number % 2 else ''}{stem}{number:07}"

    def _ids(self) -> list[int]:
        return [next(self._numbers) for _ in range(3)]

    def _rows_of(self, table: str) -> Ledger:
        self._touched.add(table)
        return self.rows.setdefault(table, Ledger())

    def _create(self, api: Api, name: str) -> None:
        ids = self._ids()
        with self.tables.adding(name), self._rows_of(name).adding(*ids):
            api.create(name, rows(ids))

"""What the comparison needs of a store."""

from dataclasses import dataclass
from typing import Protocol

from benches import embeddings
from benches.load import Load

TENANTS, TOP = 32, 10
Vector = list[float]


@dataclass(frozen=True)
class Corpus:
    """A record's id is its position. No query is among the records, and each tenant has one."""

    texts: list[str]
    vectors: list[Vector]
    query_texts: list[str]
    queries: list[Vector]

    @classmethod
    def of(cls, records: int) -> "Corpus":
        texts, exact = embeddings.load(TENANTS + records)
        vectors = exact.astype(float).round(6).tolist()
        return cls(texts[TENANTS:], vectors[TENANTS:], texts[:TENANTS], vectors[:TENANTS])

    def batches(self) -> list[slice]:
        return [slice(start, start + 1000) for start in range(0, len(self.texts), 1000)]

    @property
    def ids(self) -> list[str]:
        return [str(position) for position in range(len(self.texts))]


class Store(Protocol):
    """A search returns the id, the text and the distance of each hit, and no vector."""

    name: str

    def nearest(self, tenant: int) -> list[str]:
        """The ids of the hits for the tenant's query."""

    def search(self, connections: int, seconds: int) -> Load: ...

    def add(self, connections: int, seconds: int) -> Load:
        """Each request adds one new record to a random tenant. Call it once, and last."""

    def count(self) -> int:
        """The records of all tenants."""

"""What a read of records asks of a bucket, counted by a proxy in front of MinIO."""

import random

import pytest

from support import contexts
from support.contexts import Memory
from support.faults import FaultyStorage

DIMENSIONS = 8
QUERY = [0.5] * DIMENSIONS
READS = [
    ("get", {"external_id": "e7"}),
    ("list", {"limit": 5}),
    ("search", {"query": QUERY}),
    ("search", {"query": QUERY, "filters": {"role": "user", "n": {"gte": 3}}}),
    ("retrieve", {"text": "note", "vector": QUERY}),
]
# For a newer version of the root's manifest, of the namespace's, and of the partition.
PROBES = 3


@pytest.fixture
def storage(bucket):
    with FaultyStorage(bucket) as running:
        yield running


def fill(admin, count):
    memory = Memory(admin, f"{contexts.create(admin, dimensions=DIMENSIONS)}$tenant=acme")
    rng = random.Random(0)
    vectors = [[rng.random() for _ in range(DIMENSIONS)] for _ in range(count)]
    memory.add(
        *[
            {"text": f"note {n}", "external_id": f"e{n}", "metadata": {"n": n}, "embedding": vector}
            for n, vector in enumerate(vectors)
        ]
    )
    return memory


def requests_of(storage, memory, operation, body):
    """Those for Pennon's own state are left out: the job runner makes them at any time."""
    storage.take()
    assert any(memory.call(operation, **body).values())
    return [(method, path) for method, path in storage.take() if "/_pennon/" not in path]


def test_a_repeated_read_only_probes(serve, storage):
    memory = fill(serve(storage.root, "--upkeep-interval=0s").admin, 50)
    for operation, body in READS:
        memory.call(operation, **body)
    for operation, body in READS:
        # Maintenance looks at a partition once after a write, and may be doing so now.
        fewest = min(len(requests_of(storage, memory, operation, body)) for _ in range(5))
        assert fewest <= PROBES, (operation, requests_of(storage, memory, operation, body))


def test_a_replica_does_not_read_back_what_it_has_added(serve, storage):
    memory = fill(serve(storage.root, "--upkeep-interval=0s").admin, 50)
    memory.call("list")
    for operation, body in READS:
        (id,) = memory.add({"text": "note of today", "embedding": QUERY})
        requests = requests_of(storage, memory, operation, body)
        assert [path for _, path in requests if "/data/" in path] == []
        assert memory.call("get", id=id)["record"]["text_payload"] == "note of today"


def test_a_first_search_fetches_each_data_file_in_one_request(serve, storage):
    written = fill(serve(storage.root, "--upkeep-interval=0s").admin, 10_000)
    reader = serve(storage.root, "--read-only").admin
    reader.namespace(written.id.partition("$")[0], "describe")
    requests = requests_of(storage, Memory(reader, written.id), "search", {"query": QUERY})
    assert len([path for _, path in requests if "/data/" in path]) == 1
    assert len(requests) <= 13, requests

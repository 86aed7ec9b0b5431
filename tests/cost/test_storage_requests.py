"""What a read or a small write asks of a bucket, counted by a proxy in front of MinIO."""

import itertools
import random
import threading
import time
from functools import partial
from urllib.parse import unquote

import pytest

from support import contexts
from support.api import path_id
from support.contexts import Memory
from support.data import partitioned, rows, unique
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
PROBES = ["GET", "GET", "LIST"]
# Then the data file, and the manifest.
SMALL_WRITE = [PROBES, ["PUT"], ["PUT"]]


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


def is_state(path):
    """The job runner asks for Pennon's own state at any time."""
    return "/_pennon/" in path


def requests_of(storage, memory, operation, body):
    storage.take()
    assert any(memory.call(operation, **body).values())
    return [(method, path) for method, path in storage.take() if not is_state(path)]


def round_trips(storage, call, sizes):
    """The methods of `call`'s requests, in trips of these sizes and then the rest. Storage answers
    none of a trip's requests until all have come, so each trip's were sent together."""
    barriers = [threading.Barrier(size, timeout=3) for size in sizes]
    places = iter([trip for trip, size in enumerate(sizes) for _ in range(size)])
    trips, rest = [[] for _ in sizes], []

    def rule(exchange):
        method = "LIST" if "list-type" in exchange.target else exchange.command
        # Once a second, a probe of a catalog also checks that its last version is still there.
        is_check = method == "HEAD" and "/__manifest/" in exchange.target
        if not is_state(exchange.target) and not is_check:
            try:
                trip = next(places)
                barriers[trip].wait()
                trips[trip].append(method)
            except (StopIteration, threading.BrokenBarrierError):
                rest.append(method)
        exchange.forward()

    with storage.following(rule):
        call()
    return [sorted(trip) for trip in trips], rest


def check_round_trips(storage, call, expected):
    """Maintenance looks at a partition within a second of a write, which spoils a count."""
    for _ in range(5):
        counted = round_trips(storage, call, [len(trip) for trip in expected])
        if counted == (expected, []):
            break
        time.sleep(1.5)
    assert counted == (expected, [])


def test_a_repeated_read_takes_one_round_trip(serve, storage):
    memory = fill(serve(storage.root, "--upkeep-interval=0s").admin, 50)
    for operation, body in READS:
        memory.call(operation, **body)
        check_round_trips(storage, partial(memory.call, operation, **body), [PROBES])


def test_with_max_staleness_a_repeated_read_asks_storage_nothing(serve, storage):
    memory = fill(serve(storage.root, "--upkeep-interval=0s", "--max-staleness=1h").admin, 50)
    for operation, body in READS:
        memory.call(operation, **body)
        check_round_trips(storage, partial(memory.call, operation, **body), [])


@pytest.mark.parametrize("has_key", [False, True])
def test_an_add_and_a_small_insert_take_five_requests(serve, storage, has_key):
    admin = serve(storage.root, "--upkeep-interval=0s").admin
    memory, table = fill(admin, 50), f"{partitioned(admin)}$tenant=acme"
    admin.insert(table, rows([1]))

    def write(path, body):
        headers = {"idempotency-key": unique()} if has_key else {}
        assert admin.send("POST", path, body, headers).status == 200

    add = partial(write, f"/v1/context/{path_id(memory.id)}/add", {"records": [{"text": "new"}]})
    insert = partial(write, f"/v1/table/{path_id(table)}/insert", rows([2]))
    for call in (add, insert):
        check_round_trips(storage, call, SMALL_WRITE)


def test_an_upsert_takes_six_requests(serve, storage):
    memory = fill(serve(storage.root, "--upkeep-interval=0s").admin, 50)
    numbers = itertools.count()

    def upsert():
        external_id = f"e{next(numbers)}"
        (id,) = memory.call("upsert", records=[{"text": "new", "external_id": external_id}])["ids"]
        replaced.append((external_id, id))

    before = {it["external_id"]: it["id"] for it in memory.call("list")["records"]}
    replaced = []
    # The second finds the deletion file that the first has written.
    upsert()
    check_round_trips(storage, upsert, [*SMALL_WRITE, ["PUT"]])
    assert set(replaced) <= set(before.items())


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


def test_with_a_cache_dir_a_restart_fetches_no_data_file_again(serve, storage, tmp_path):
    flags = ["--upkeep-interval=0s", "--cache-dir", str(tmp_path)]
    first = serve(storage.root, *flags)
    memory = fill(first.admin, 50)
    memory.call("list")
    memory.add({"text": "note of today", "embedding": QUERY})
    replies = [memory.call(operation, **body) for operation, body in READS]
    first.stop()

    storage.take()
    memory = Memory(serve(storage.root, *flags).admin, memory.id)
    assert [memory.call(operation, **body) for operation, body in READS] == replies
    paths = [path for _, path in storage.take() if "$dataset" in unquote(path)]
    assert paths
    assert [path for path in paths if "/data/" in path] == []

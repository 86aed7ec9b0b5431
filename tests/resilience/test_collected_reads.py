"""Reads whose version is purged or pruned while they run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import codes, contexts
from support.api import refused
from support.data import ids, partitioned, rows
from support.faults import FaultyStorage

KEPT = "text_payload LIKE 'kept%'"


def texts(table):
    return sorted(text for text in table["text_payload"].to_pylist() if text.startswith("kept"))


# Each tells whether it saw the one record that is never deleted.
ROW_READS = {
    "query": lambda it: texts(it.api.query(it.id)) == ["kept"],
    "count": lambda it: it.api.count(it.id, KEPT) == 1,
    "analyze": lambda it: "rows" in it.api.table(it.id, "analyze_plan", k=0, filter=KEPT),
    "get": lambda it: it.call("get", id="kept")["record"]["text_payload"] == "kept",
    "list": lambda it: "kept" in it.texts(),
    "search": lambda it: "kept" in it.found("search", query=[1, 0]),
    "retrieve": lambda it: "kept" in it.found("retrieve", text="kept"),
}
METADATA_READS = {
    "stats": lambda it: it.api.table(it.id, "stats")["num_rows"] > 0,
    "explain": lambda it: it.api.table(it.id, "explain_plan", query={"k": 0, "filter": KEPT}),
    "describe": lambda it: it.api.table(it.id, "describe", load_detailed_metadata=True)["version"],
    "partitions": lambda it: it.api.partitions(it.id, load_detailed_metadata=True)[0]["num_rows"],
}


def record(name):
    return {"id": name, "text": name, "embedding": [1, 0]}


def once_before(is_due, action):
    """A rule that holds up the first request that `is_due` until `action` has run."""
    lock, has_run = threading.Lock(), threading.Event()

    def rule(sent):
        if sent.command in ("GET", "HEAD") and "__manifest" not in sent.target and is_due(sent):
            with lock:
                if not has_run.is_set():
                    action()
                    has_run.set()
        sent.forward()

    return rule, has_run


@pytest.fixture
def replicas(serve, bucket):
    """Storage that can be held up, a replica that reads through it, and one that does not."""
    with FaultyStorage(bucket) as storage:
        yield storage, serve(storage.root).admin, serve(bucket).admin


@pytest.mark.parametrize("commit_mode", ["independent", "atomic"])
def test_a_read_starts_again_after_a_purge(replicas, commit_mode):
    storage, reader, writer = replicas
    id = f"{contexts.create(writer, commit_mode=commit_mode)}$tenant=acme"
    memory = contexts.Memory(writer, id)
    for name, read in ROW_READS.items():
        # In one new file, which the purge rewrites and the reader has not cached.
        memory.call("forget", ids=["kept"])
        memory.add(record("kept"), record("secret"))
        rule, has_run = once_before(
            lambda sent: "/data/" in sent.target,
            lambda: memory.call("forget", ids=["secret"], purge=True),
        )
        with storage.following(rule):
            assert read(contexts.Memory(reader, id)), name
        assert has_run.is_set(), name


def test_a_query_starts_again_after_a_prune(replicas):
    storage, reader, writer = replicas
    writer.create("plain", rows([0]))
    writer.insert("plain", rows([1]))
    rule, has_run = once_before(
        lambda sent: "/data/" in sent.target,
        lambda: writer.table("plain", "optimize", retention="0s"),
    )
    with storage.following(rule):
        assert ids(reader.query("plain")) == [0, 1]
    assert has_run.is_set()


@pytest.mark.parametrize("commit_mode", ["independent", "atomic"])
def test_no_read_fails_beside_a_stream_of_purges(serve, directory, commit_mode):
    reader, writer = serve(directory).admin, serve(directory).admin
    id = f"{contexts.create(writer, commit_mode=commit_mode)}$tenant=acme"
    memory = contexts.Memory(writer, id)
    memory.add(record("kept"))
    done = threading.Event()

    def keep_reading(name, read):
        while not done.is_set():
            assert read(contexts.Memory(reader, id)), name

    reads = ROW_READS | METADATA_READS
    with ThreadPoolExecutor(len(reads)) as pool:
        running = [pool.submit(keep_reading, *read) for read in reads.items()]
        try:
            for _ in range(8):
                memory.add(record("secret"))
                memory.call("forget", ids=["secret"], purge=True)
        finally:
            done.set()
    for reading in running:
        reading.result()


def test_a_damaged_table_fails_after_two_restarts(serve, directory):
    server = serve(directory)
    name = partitioned(server.admin, name="damaged")
    server.admin.insert(name, rows([0]))
    for path in directory.files():
        if "/data/" in path and "__manifest" not in path:
            (directory.path / path).unlink()
    with refused(codes.INVALID_STATE, "missing or damaged"):
        server.admin.query(name)
    assert server.log.count("a file of a dataset is missing") == 3

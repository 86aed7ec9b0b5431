"""Erasures and repartitions that outlive their request, their server, or a rival writer."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime

import pytest
import urllib3

from support import contexts, s3
from support.contexts import Memory
from support.data import ids, partitioned, rows, rows_of
from support.faults import FaultyStorage
from support.outcomes import OK, outcome
from support.process import wait_until
from support.roots import files_holding

MARKER = "zq8marker4xv"
# System jobs run even where the other kinds of background work are off.
IDLE = ("--max-running-jobs=0", "--upkeep-interval=0s")
GRACE_SECONDS = 1
SHORT_GRACE = (*IDLE, f"--orphan-grace={GRACE_SECONDS}s")


def objects_holding(bucket, text):
    client = s3.client(bucket.storage_options)
    name, prefix = s3.split(bucket.uri)
    found = []
    for path in bucket.files():
        with suppress(client.exceptions.NoSuchKey):
            stored = client.get_object(Bucket=name, Key=f"{prefix}/{path}")
            if text.encode() in stored["Body"].read():
                found.append(path)
    return found


def test_another_replica_finishes_a_purge_that_was_killed_after_its_delete(serve, bucket):
    survivor = serve(bucket, *IDLE).admin
    tenant = contexts.create(survivor) + "$tenant=acme"
    Memory(survivor, tenant).add({"text": MARKER, "id": MARKER}, {"text": "kept"})
    with FaultyStorage(bucket) as storage:
        victim = serve(storage.root, *IDLE)

        def kill_after_the_delete(exchange):
            if not (exchange.is_commit and "$dataset/" in exchange.target):
                return exchange.forward()
            exchange.apply_silently()
            victim.process.kill()
            victim.process.wait()
            exchange.close_connection = True
            return None

        with storage.following(kill_after_the_delete), pytest.raises(urllib3.exceptions.HTTPError):
            Memory(victim.admin, tenant).call("forget", ids=[MARKER], purge=True)

    assert Memory(survivor, tenant).texts() == ["kept"]
    left = objects_holding(bucket, MARKER)
    assert left
    assert not [path for path in left if path.startswith("_pennon/")]
    wait_until(lambda: not objects_holding(bucket, MARKER), "the purge is finished")
    assert Memory(survivor, tenant).texts() == ["kept"]


@contextmanager
def being_written(file):
    """Keeps a file young, as a write that is under way does, however slow the machine is."""
    done = threading.Event()

    def touch():
        while not done.wait(0.02):
            with suppress(FileNotFoundError), file.open("r+") as opened:
                opened.write(MARKER)

    file.write_text(MARKER)
    with ThreadPoolExecutor() as pool:
        pool.submit(touch)
        try:
            yield
        finally:
            done.set()


def prepare_purge(admin):
    memory = Memory(admin, contexts.create(admin) + "$tenant=acme")
    secret, _ = memory.add({"text": MARKER}, {"text": "kept"})
    return memory.id, lambda: memory.call("forget", ids=[secret], purge=True)


def prepare_drop(admin):
    name = partitioned(admin, "bucket(id, 1)")
    admin.insert(name, rows_of(("a", MARKER), ("b", "x")))
    admin.partition(name, "evolve", partition_by="tenant")
    return name, lambda: admin.table(f"{name}$tenant=a", "drop")


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize("prepare", [prepare_purge, prepare_drop], ids=["purge", "drop"])
def test_the_second_sweep_deletes_an_uncommitted_file_after_the_grace(
    serve, directory, prepare, restarts
):
    server = serve(directory, *SHORT_GRACE)
    table, erase = prepare(server.admin)
    (data,) = directory.path.glob("*/*$dataset/data")
    uncommitted = data / "uncommitted.lance"
    began = time.time()
    with being_written(uncommitted):
        due = datetime.fromisoformat(erase()["sweep_due_at"]).timestamp()
        if restarts:
            server.process.kill()
            server.process.wait()
    written = uncommitted.stat().st_mtime
    assert began + 2 * GRACE_SECONDS <= due <= time.time() + 3 * GRACE_SECONDS

    if restarts:
        server = serve(directory, *SHORT_GRACE)
    wait_until(lambda: not uncommitted.exists(), "the sweep has run")
    assert time.time() >= written + GRACE_SECONDS
    assert files_holding(directory, MARKER) == []
    assert server.admin.count(table) == 1


def test_no_sweep_is_announced_where_no_partition_is_rewritten(admin):
    tenant = contexts.create(admin) + "$tenant=acme"
    first, _ = Memory(admin, tenant).add({"text": "one"}, {"text": "two"})
    assert Memory(admin, tenant).call("forget", ids=[first]) == {"forgotten": 1}
    assert "sweep_due_at" not in admin.table(tenant, "drop")


def test_a_repartition_succeeds_while_another_replica_writes(serve, directory):
    mover, writer = (serve(directory).admin for _ in range(2))
    name = partitioned(mover, "agent")
    mover.insert(name, rows_of(*((f"t{n % 3}", f"agent{n}") for n in range(8))))
    mover.partition(name, "evolve", partition_by="tenant")
    done = threading.Event()
    acknowledged = []

    def write():
        for n in itertools.takewhile(lambda _: not done.is_set(), itertools.count(100)):
            if outcome(lambda n=n: writer.insert(name, rows([n], f"t{n % 3}"))) == OK:
                acknowledged.append(n)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            wait_until(lambda: acknowledged, "the other replica writes")
            assert mover.partition(name, "repartition") == {"partitions_moved": 8}
        finally:
            done.set()
        writing.result()
    assert ids(mover.query(name)) == [*range(8), *acknowledged]

"""Replicas that are killed with SIGKILL.

PENNON_CRASH_ROUNDS sets the number of rounds. A kill leaves the page cache alone, so these tests
show that writes are ordered and acknowledged correctly, and not that they were synced.
"""

import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import lance_namespace as spec
import pytest
from urllib3.exceptions import HTTPError

from support import clients, codes
from support.api import ApiError, refused
from support.data import partitioned, rows
from support.faults import FaultyStorage
from support.load import Load
from support.outcomes import OK, outcome, stored_ids
from support.process import wait_until
from support.roots import files_of

ROUNDS = int(os.environ.get("PENNON_CRASH_ROUNDS", "3"))
# The server leaves an interrupted drop alone for 20 s, and looks for such drops every 10 s.
SWEEP_SECONDS = 30


def kill(server):
    server.process.kill()
    server.process.wait()


def kill_under_load(load, replicas, victims, delay):
    """Kills `delay` seconds after each kind of work has succeeded on each replica."""
    killing, stop, under_way = threading.Event(), threading.Event(), set()

    def work(step, server):
        try:
            while not stop.is_set():
                try:
                    load.run(step, server.admin)
                    under_way.add((step, server))
                except ApiError as error:
                    # On an overloaded machine a commit of the catalog can run out of time.
                    if error.code != codes.THROTTLED:
                        raise
                    print(f"refused: {error}")
        except HTTPError:
            if not (killing.is_set() and server in victims):
                raise

    jobs = [(step, server) for step in load.steps for server in replicas]
    with ThreadPoolExecutor(len(jobs)) as pool:
        workers = [pool.submit(work, *job) for job in jobs]
        try:
            wait_until(
                lambda: len(under_way) == len(jobs) or any(worker.done() for worker in workers),
                "each kind of work has succeeded",
            )
            time.sleep(delay)
            killing.set()
            for server in victims:
                kill(server)
        finally:
            stop.set()
    for worker in workers:
        worker.result()


@pytest.mark.timeout(300 + 30 * ROUNDS)
def test_kills_under_load_lose_nothing_that_was_acknowledged(serve, root):
    replicas = [serve(root), serve(root)]
    load, chance = Load(replicas[0].admin), random.Random(0)
    for n in range(ROUNDS):
        load.begin_round(replicas[0].admin)
        victims = [replicas[:1], replicas[1:], replicas][n % 3]
        kill_under_load(load, replicas, victims, chance.uniform(0, 0.3))
        replicas = [serve(root) if server in victims else server for server in replicas]
        load.check(replicas[n % 2].admin)

    api = serve(root).admin
    load.check(api, every_row=True)
    stock = clients.directory_namespace(root)
    assert sorted(stock.list_tables(spec.ListTablesRequest(id=["a"])).tables) == api.tables("a")

    # Only a long run has drops that were cut off long enough ago to be finished by now.
    cutoff, listed = time.monotonic() - SWEEP_SECONDS, set(api.all_tables())
    gone = {
        name
        for name, sent in load.drops.items()
        if name not in listed and (sent < cutoff or name not in load.tables.doubtful)
    }

    def tables_with_files():
        folders = {path.split("/")[0] for path in root.files()}
        return {folder.removesuffix(".lance").split("_")[-1] for folder in folders}

    wait_until(lambda: not gone & tables_with_files(), "the files of dropped tables are gone")
    print(f"{ROUNDS} rounds, acknowledged: {dict(load.acknowledged)}")


DROPS = {
    "t": lambda api: api.table("t", "drop"),
    "a$t": lambda api: api.namespace("a", "drop", behavior="Cascade"),
    "contexts$tenant=acme": lambda api: api.table("contexts$tenant=acme", "drop"),
}


def furnish(api):
    """Makes what DROPS drops, and gives the location of each."""
    api.namespace("a", "create")
    partitioned(api, name="contexts")
    api.insert("contexts", rows([2], "globex"))
    for name in DROPS:
        api.create(name, rows([1]))
    return [api.table(name, "describe")["location"] for name in DROPS]


def kill_while_dropping(server, is_time):
    def drop(call):
        with suppress(HTTPError):
            call(server.admin)

    with ThreadPoolExecutor(len(DROPS)) as pool:
        drops = pool.map(drop, DROPS.values())
        wait_until(is_time, "the drops are deleting files")
        kill(server)
    list(drops)


def assert_drops_are_finished(api, root, locations):
    assert api.all_tables() == ["contexts$tenant.globex"]
    with refused(codes.TABLE_NOT_FOUND):
        api.table("t", "describe")
    api.create("t", rows([3]))
    wait_until(
        lambda: not any(files_of(root, location) for location in locations),
        "the files of the dropped tables are gone",
        SWEEP_SECONDS * 3,
    )
    assert stored_ids(api, "t") == [3]
    assert stored_ids(api, "contexts$tenant=globex") == [2]


def fail_to_drop_and_deregister(api, storage):
    """Gives the location of a table whose drop was recorded and never committed."""
    api.create("spared", rows([1]))
    location = api.table("spared", "describe")["location"]
    with storage.following(
        lambda sent: (
            sent.fail() if sent.is_commit and "/_pennon/" not in sent.target else sent.forward()
        )
    ):
        assert outcome(lambda: api.table("spared", "drop")) == codes.UNAVAILABLE
    wait_until(
        lambda: outcome(lambda: api.table("spared", "deregister")) == OK, "it is deregistered"
    )
    return location


def test_a_restart_in_a_bucket_finishes_interrupted_drops_and_no_failed_one(serve, bucket):
    with FaultyStorage(bucket) as storage:
        server, held = serve(storage.root), set()
        spared = fail_to_drop_and_deregister(server.admin, storage)
        locations = furnish(server.admin)

        def hold_back_listings_of_dropped_folders(sent):
            # Deleting a folder starts with a listing of all of it.
            for folder in [location.rsplit("/", 1)[1] for location in locations]:
                if sent.target.endswith(f"/{folder}/"):
                    held.add(folder)
                    return sent.hang()
            return sent.forward()

        with storage.following(hold_back_listings_of_dropped_folders):
            kill_while_dropping(server, lambda: len(held) == len(DROPS))
    assert all(files_of(bucket, location) for location in locations)
    assert_drops_are_finished(serve(bucket).admin, bucket, locations)
    assert any(name.startswith("data/") for name in files_of(bucket, spared))


def test_a_restart_on_disk_finishes_interrupted_drops(serve, directory, tmp_path):
    server = serve(directory)
    locations = furnish(server.admin)
    folders = [next(directory.path.rglob(location.rsplit("/", 1)[1])) for location in locations]
    partitioned(server.admin, name="halved")
    server.admin.insert("halved", rows([1]))
    halved = next(directory.path.glob("*_halved"))
    folders.append(halved)
    # No kill can be aimed between a commit and a local delete. So each folder is swapped for a
    # file, which the delete fails on, and is back as it was when the next process starts.
    for folder in folders:
        folder.rename(tmp_path / folder.name)
        folder.touch()
    for drop in DROPS.values():
        drop(server.admin)
    server.admin.namespace("halved", "drop", behavior="Cascade")
    kill(server)
    for folder in folders:
        folder.unlink()
        (tmp_path / folder.name).rename(folder)
    # This delete got as far as the middle of the namespace's own manifest.
    shutil.rmtree(halved / "__manifest" / "data")
    assert_drops_are_finished(serve(directory).admin, directory, [*locations, str(halved)])

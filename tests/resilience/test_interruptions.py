"""Changes of many steps, with the server killed after each step in turn."""

import itertools
import threading
from contextlib import suppress

import pytest
import urllib3

from support import s3
from support.data import ids, partitioned, rows, rows_of
from support.faults import FaultyStorage
from support.process import wait_until
from support.settled import assert_no_findings

MARKER = "zq8marker4xv"


class AtomicWrite:
    def prepare(self, admin):
        self.id = partitioned(admin, commit_mode="atomic")
        admin.insert(self.id, rows([9], "a"))

    def run(self, admin):
        admin.insert(self.id, rows_of(("a", "x"), ("b", "x")))

    def check(self, admin, _):
        seen = ids(admin.query(self.id))
        assert seen in ([9], [0, 1, 9])
        admin.insert(self.id, rows([10], "a"))
        assert ids(admin.query(self.id)) == [*seen, 10]


class SchemaChange:
    def prepare(self, admin):
        self.id = partitioned(admin)
        admin.insert(self.id, rows_of(("a", "x"), ("b", "x")))

    def run(self, admin):
        admin.table(self.id, "add_columns", new_columns=[{"name": "n", "expression": "id + 1"}])

    def check(self, admin, _):
        def is_done():
            table = admin.query(self.id).sort_by("id")
            assert ids(table) == [0, 1]
            return "n" in table.column_names and table["n"].to_pylist() == [1, 2]

        wait_until(is_done, "the change is finished")


class Repartition:
    def prepare(self, admin):
        self.id = partitioned(admin, "agent")
        admin.insert(self.id, rows_of(("a", "x"), ("b", "x")))
        admin.partition(self.id, "evolve", partition_by="tenant")

    def run(self, admin):
        admin.partition(self.id, "repartition")

    def check(self, admin, _):
        def is_done():
            assert ids(admin.query(self.id)) == [0, 1]
            return {found["spec_id"] for found in admin.partitions(self.id)} == {2}

        wait_until(is_done, "the repartition is finished")
        assert ids(admin.query(self.id)) == [0, 1]


class Forget:
    def prepare(self, admin):
        self.id = partitioned(admin, "bucket(id, 1)")
        admin.insert(self.id, rows_of(("a", MARKER), ("b", "x")))
        admin.partition(self.id, "evolve", partition_by="tenant")
        admin.insert(self.id, rows([2], "a", MARKER))

    def run(self, admin):
        admin.table(f"{self.id}$tenant=a", "drop")

    def check(self, admin, bucket):
        client, (name, prefix) = s3.client(bucket.storage_options), s3.split(bucket.uri)

        def holds_marker(path):
            with suppress(client.exceptions.NoSuchKey):
                file = client.get_object(Bucket=name, Key=f"{prefix}/{path}")
                return MARKER.encode() in file["Body"].read()

        def is_done():
            return not any(holds_marker(path) for path in bucket.files() if "$dataset/" in path)

        wait_until(is_done, "the forget is finished")
        assert ids(admin.query(self.id)) == [1]


@pytest.mark.parametrize(
    "change",
    [AtomicWrite(), SchemaChange(), Repartition(), Forget()],
    ids=lambda it: type(it).__name__,
)
def test_a_restart_shows_all_or_nothing_or_finishes_the_job(serve, bucket, change):
    with FaultyStorage(bucket) as storage:
        server = serve(storage.root)
        for last in itertools.count(1):
            change.prepare(server.admin)
            steps, lock = itertools.count(1), threading.Lock()

            def kill_after_last(exchange, server=server, last=last, steps=steps, lock=lock):
                if not exchange.is_commit:
                    return exchange.forward()
                with lock:
                    step = next(steps)
                    if step < last:
                        return exchange.forward()
                    if step == last:
                        exchange.apply_silently()
                        server.process.kill()
                    exchange.close_connection = True
                    return None

            with storage.following(kill_after_last), suppress(urllib3.exceptions.HTTPError):
                change.run(server.admin)
                break
            server.process.wait()
            server = serve(storage.root)
            change.check(server.admin, bucket)
        assert last > 4
        change.check(server.admin, bucket)


def test_a_killed_repartition_leaves_no_copy_outside_the_partitions(serve, bucket):
    with FaultyStorage(bucket) as storage:
        server, change = serve(storage.root), Repartition()
        change.prepare(server.admin)

        def kill_after_a_copy(exchange):
            if exchange.command != "PUT" or "$dataset/data/" not in exchange.target:
                return exchange.forward()
            exchange.apply_silently()
            server.process.kill()
            exchange.close_connection = True
            return None

        with storage.following(kill_after_a_copy), pytest.raises(urllib3.exceptions.HTTPError):
            change.run(server.admin)
    change.check(serve(bucket, "--upkeep-interval=1s").admin, bucket)
    assert_no_findings(bucket)

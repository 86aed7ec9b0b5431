"""Merges and upserts beside other writers, a purge, and their own timeout."""

import threading
import time
from collections import Counter
from functools import partial

import pyarrow as pa
import pytest

from support import codes, contexts
from support.api import refused
from support.contexts import Memory
from support.data import ids, partitioned, rows
from support.faults import FaultyStorage
from support.outcomes import OK, at_once

RACERS = 8
TIMEOUT_SECONDS = 2


@pytest.fixture
def replicas(serve, directory):
    return [serve(directory).admin for _ in range(2)]


@pytest.fixture
def storage(bucket):
    with FaultyStorage(bucket) as running:
        yield running


def table_with_one_row(api, kind):
    """Returns the id that merges go to: a plain table, a partition, or a whole namespace."""
    if kind == "table":
        api.create("plain", rows([0]))
        return "plain"
    name = partitioned(api, **({"commit_mode": "atomic"} if kind == "atomic" else {}))
    api.insert(name, rows([0]))
    return f"{name}$tenant=acme" if kind == "partition" else name


KINDS = ["table", "partition", "namespace", "atomic"]


@pytest.mark.parametrize("kind", KINDS)
def test_racing_merges_of_one_key_insert_it_once(replicas, kind):
    table = table_with_one_row(replicas[0], kind)
    for key in range(1, 4):
        merges = [partial(replicas[n % 2].merge, table, rows([key])) for n in range(RACERS)]
        assert at_once(merges) == [OK] * RACERS
    assert ids(replicas[1].query(table)) == [0, 1, 2, 3]


@pytest.mark.parametrize("by", ["tenant", "tenant,bucket(external_id,4)"])
def test_an_upsert_does_not_double_an_id(admin, by):
    memory = Memory(admin, f"{contexts.create(admin, by)}$tenant=acme")
    memory.upsert({"id": "a", "external_id": "first", "text": "one"})
    for other in "wxyz":
        with refused(codes.INVALID_INPUT, 'id "a" belongs to another record'):
            memory.upsert({"id": "a", "external_id": other, "text": "two"})
    with refused(codes.INVALID_INPUT, 'id "b"'):
        memory.upsert(*({"id": "b", "external_id": other, "text": "two"} for other in "xy"))
    assert memory.upsert({"id": "a", "external_id": "first", "text": "three"}) == ["a"]
    assert memory.texts() == ["three"]


def test_one_of_many_upserts_of_an_id_wins(replicas):
    name = f"{contexts.create(replicas[0])}$tenant=acme"
    memories = [Memory(api, name) for api in replicas]
    for id in "abc":
        records = [{"id": id, "external_id": f"{id}{n}", "text": "x"} for n in range(RACERS)]
        upserts = [partial(memories[n % 2].upsert, record) for n, record in enumerate(records)]
        assert Counter(at_once(upserts)) == {OK: 1, codes.INVALID_INPUT: RACERS - 1}
    assert sorted(record["id"] for record in memories[0].records()) == ["a", "b", "c"]


def delaying(is_slow):
    """A rule that holds some requests until the merge's timeout has passed."""

    def rule(exchange):
        if is_slow(exchange):
            time.sleep(TIMEOUT_SECONDS + 0.5)
        exchange.forward()

    return rule


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_whose_commit_outlasts_its_timeout_succeeds(serve, storage, kind):
    api = serve(storage.root).admin
    table = table_with_one_row(api, kind)
    with storage.following(delaying(lambda exchange: exchange.is_commit)):
        reply = api.merge(table, rows([1]), timeout=f"{TIMEOUT_SECONDS}s")
    assert reply["num_inserted_rows"] == 1
    assert ids(api.query(table)) == [0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_that_times_out_behind_another_leaves_nothing(serve, storage, bucket, kind):
    api = serve(storage.root).admin
    table = table_with_one_row(api, kind)
    is_committing, may_commit = threading.Event(), threading.Event()

    def hold_commits(exchange):
        if exchange.is_commit:
            is_committing.set()
            may_commit.wait()
        exchange.forward()

    def data_files():
        return {path for path in bucket.files() if "/data/" in path}

    with storage.following(hold_commits):
        ahead = threading.Thread(target=api.merge, args=(table, rows([1])))
        ahead.start()
        try:
            assert is_committing.wait(30)
            before = data_files()
            with refused(codes.CONFLICT, "cancelled"):
                api.merge(table, rows([2]), timeout=f"{TIMEOUT_SECONDS}s")
            assert data_files() == before
        finally:
            may_commit.set()
            ahead.join()
    api.merge(table, rows([3]))
    assert ids(api.query(table)) == [0, 1, 3]


def test_a_merge_across_partitions_outlives_a_purge_of_what_it_reads(serve, storage, bucket):
    merging, purging = serve(storage.root).admin, serve(bucket).admin
    name = contexts.create(purging)
    memory = Memory(purging, f"{name}$tenant=acme")
    memory.add({"id": "kept", "text": "old"}, {"id": "erased", "text": "secret"})
    first_read = threading.Lock()

    def purge_first(exchange):
        is_rows = "/data/" in exchange.target and "__manifest" not in exchange.target
        if is_rows and first_read.acquire(blocking=False):
            memory.call("forget", ids=["erased"], purge=True)
        exchange.forward()

    stored = purging.query(name, filter="id = 'kept'")
    position = stored.schema.get_field_index("text_payload")
    field = stored.field(position)
    changed = stored.set_column(position, field, pa.array(["new"], field.type))
    with storage.following(purge_first):
        assert merging.merge(name, changed)["num_updated_rows"] == 1
    assert first_read.locked()
    assert memory.texts() == ["new"]

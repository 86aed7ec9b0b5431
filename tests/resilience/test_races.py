"""Two replicas, and a stock writer, changing one root at the same moment."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import lance_namespace as spec
import pytest

from support import clients, codes
from support.api import arrow_stream
from support.data import partition_values, partitioned, rows, rows_of
from support.outcomes import OK, at_once, outcome, stored_ids
from support.process import wait_until

RACERS = 8
HEATS = 3


@pytest.fixture
def replicas(serve, root):
    pair = [serve(root).admin for _ in range(2)]
    pair[0].namespace("a", "create")
    return pair


def race(replicas, call):
    """The outcomes of `call(api, racer)`, with half of the racers on each replica."""
    return at_once([partial(call, replicas[racer % 2], racer) for racer in range(RACERS)])


def only_winner(results, losers_code):
    assert Counter(results) == {OK: 1, losers_code: RACERS - 1}
    return results.index(OK)


def table_names():
    """A table of the root has a folder that is named after it, and other tables do not."""
    return [f"{parent}t{heat}" for heat in range(HEATS) for parent in ["", "a$"]]


def test_one_of_many_declares_of_a_name_wins(replicas):
    def declare(name, api, racer):
        api.table(name, "declare", properties={"racer": str(racer)})

    for name in table_names():
        winner = only_winner(race(replicas, partial(declare, name)), codes.TABLE_EXISTS)
        for api in replicas:
            assert api.table(name, "describe")["properties"] == {"racer": str(winner)}
    assert sorted(replicas[1].all_tables()) == sorted(table_names())


def test_one_of_many_creates_of_a_table_wins_and_keeps_its_rows(replicas):
    def create(name, api, racer):
        api.create(name, rows([racer]))

    contexts = partitioned(replicas[0])
    for name in [*table_names(), f"{contexts}$tenant=acme"]:
        winner = only_winner(race(replicas, partial(create, name)), codes.TABLE_EXISTS)
        assert stored_ids(replicas[1], name) == [winner]
        assert replicas[0].versions(name) == [1]


def test_one_of_many_creates_of_a_namespace_wins(replicas):
    def create(name, api, racer):
        api.namespace(name, "create", properties={"racer": str(racer)})

    for name in [f"n{heat}" for heat in range(HEATS)]:
        winner = only_winner(race(replicas, partial(create, name)), codes.NAMESPACE_EXISTS)
        for api in replicas:
            assert api.namespace(name, "describe")["properties"] == {"racer": str(winner)}


def test_the_losers_of_a_partitioned_namespace_leave_no_manifest(replicas, root):
    results = race(replicas, lambda api, _: partitioned(api, name="contexts"))
    only_winner(results, codes.NAMESPACE_EXISTS)
    assert len({name.split("/")[0] for name in root.files() if "_contexts/" in name}) == 1


def test_inserts_for_a_new_tenant_make_one_partition_with_every_row(replicas, root):
    def insert(tenant, api, racer):
        api.insert(contexts, rows([racer], tenant))

    contexts = partitioned(replicas[0])
    tenants = [f"t{heat}" for heat in range(HEATS)]
    for tenant in tenants:
        assert race(replicas, partial(insert, tenant)) == [OK] * RACERS
        assert stored_ids(replicas[1], f"{contexts}$tenant={tenant}") == list(range(RACERS))
    for api in replicas:
        assert partition_values(api, contexts) == [(tenant,) for tenant in tenants]
    folders = {name.split("/")[1] for name in root.files() if f"_{contexts}/" in name}
    assert len(folders - {"__manifest"}) == len(tenants)


def test_inserts_that_span_new_tenants_in_any_order_lose_no_row(replicas):
    contexts = partitioned(replicas[0], "tenant, agent")
    owners = list(itertools.product(["acme", "globex"], ["a", "b"]))

    def insert(api, racer):
        api.insert(contexts, rows_of(*owners[racer % 4 :], *owners[: racer % 4]))

    assert race(replicas, insert) == [OK] * RACERS
    assert replicas[0].namespaces(contexts) == ["tenant.acme", "tenant.globex"]
    assert len(replicas[1].partitions(contexts)) == len(owners)
    for tenant, agent in owners:
        assert replicas[1].count([contexts, f"tenant={tenant}", f"agent={agent}"]) == RACERS


def test_a_namespace_is_dropped_as_empty_or_gets_its_table_and_never_both(replicas):
    one, other = replicas
    for heat in range(HEATS):
        plain, contexts = f"n{heat}", partitioned(one)
        one.namespace(plain, "create")
        for name, child in [(plain, "t"), (contexts, "tenant.acme")]:
            drop = partial(one.namespace, name, "drop")
            dropped, declared = at_once([drop, partial(other.table, [name, child], "declare")])
            if declared == OK:
                assert dropped == codes.NAMESPACE_NOT_EMPTY
                assert one.tables(name) == [child]
            else:
                assert dropped == OK
                assert declared in {codes.NAMESPACE_NOT_FOUND, codes.CONFLICT}
                assert name not in other.namespaces()


def test_one_of_many_drops_of_a_table_wins_and_no_file_stays(replicas, root):
    def drop(name, api, _):
        api.table(name, "drop")

    for name in table_names():
        replicas[0].create(name, rows([1]))
        only_winner(race(replicas, partial(drop, name)), codes.TABLE_NOT_FOUND)
    assert replicas[1].all_tables() == []
    assert {name.split("/")[0] for name in root.files()} == {"__manifest", "_pennon"}


@pytest.mark.parametrize("recreated", [False, True], ids=["dropped", "recreated"])
def test_an_upload_that_outlasts_a_drop_leaves_no_trace(serve, root, recreated):
    # With no credentials to outlive the drop, a new table gets the folder of the old one.
    api = serve(root, "--vending", "none").admin
    api.create("t", rows([1]))
    stream = arrow_stream(rows([2, 3]))

    def upload():
        yield stream[:-8]
        api.count("t")
        api.table("t", "drop")
        if recreated:
            # The new table gets further than the old one did.
            api.create("t", rows([4]))
            api.insert("t", rows([5]))
        yield stream[-8:]

    result = outcome(lambda: api.insert("t", upload()))
    assert api.tables() == (["t"] if recreated else [])
    if recreated:
        # An insert that succeeds may have come before the drop, or after the create.
        assert api.count("t", "id > 0") in ({2, 4} if result == OK else {2})


def test_a_stock_writer_among_replicas_loses_nothing(replicas, root):
    stock, stock_is_done = clients.directory_namespace(root), threading.Event()
    declared, dropped = [], []

    def write_through(api, writer):
        for n in itertools.count():
            name = f"p{writer}_{n}"
            api.table(["a", name], "declare")
            if n % 3:
                declared.append(name)
            else:
                api.table(["a", name], "drop")
                dropped.append(name)
            # A stock writer rewrites the whole manifest, and needs a gap in which to do it.
            if stock_is_done.wait(0.1):
                return

    def write_past():
        try:
            for name in [f"s{n}" for n in range(12)]:
                request = spec.DeclareTableRequest(id=["a", name])
                wait_until(partial(stock_declares, request), "the stock writer gets a commit in")
                declared.append(name)
                assert name in replicas[0].tables("a")
        finally:
            stock_is_done.set()

    def stock_declares(request):
        try:
            return stock.declare_table(request)
        except spec.ConcurrentModificationError:
            return None

    writers = [partial(write_through, api, n) for n, api in enumerate(replicas)]
    assert at_once([*writers, write_past]) == [OK] * 3
    assert dropped
    for api in replicas:
        assert api.tables("a") == sorted(declared)
    listed = clients.directory_namespace(root).list_tables(spec.ListTablesRequest(id=["a"]))
    assert sorted(listed.tables) == sorted(declared)


def test_a_stock_writer_and_the_replicas_never_both_get_a_name(replicas, root):
    stock = clients.directory_namespace(root)
    for name in [f"t{heat}" for heat in range(HEATS * 2)]:
        winners = []

        def declare_past(name=name, winners=winners):
            with suppress(spec.TableAlreadyExistsError, spec.ConcurrentModificationError):
                winners.append(stock.declare_table(spec.DeclareTableRequest(id=["a", name])))

        declares = [partial(api.table, ["a", name], "declare") for api in replicas]
        results = at_once([*declares, declare_past])[:2]
        assert set(results) <= {OK, codes.TABLE_EXISTS}
        assert results.count(OK) + len(winners) == 1


def test_a_busy_replica_does_not_starve_a_quiet_one(replicas):
    busy, quiet = replicas
    stop, flooded = threading.Event(), []

    def flood(writer):
        for name in (f"b{writer}_{n}" for n in range(20_000)):
            if stop.is_set():
                return
            busy.table(["a", name], "declare")
            flooded.append(name)

    with ThreadPoolExecutor(16) as pool:
        floods = [pool.submit(flood, writer) for writer in range(16)]
        try:
            wait_until(lambda: len(flooded) > 32, "the flood is under way")
            before = len(flooded)
            # A starved commit would end in code 21.
            for n in range(20):
                quiet.table(["a", f"q{n}"], "declare")
            assert not any(running.done() for running in floods)
            assert len(flooded) > before
        finally:
            stop.set()
    for running in floods:
        running.result()
    assert quiet.tables("a") == sorted([*flooded, *(f"q{n}" for n in range(20))])

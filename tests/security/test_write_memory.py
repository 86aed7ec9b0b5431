"""The memory budget of writes."""

import pyarrow as pa

from support import codes, contexts, process
from support.api import refused
from support.contexts import Memory
from support.data import partitioned
from support.large_writes import HUNG_UP, MEMORY_CAP_MIB, SCHEMA, WRITES, Crowd

SMALL_BUDGET = f"--max-write-memory={16 << 20}"


def test_a_tenant_is_served_while_others_send_the_largest_bodies_under_a_cap(serve, directory):
    server = serve(directory)
    outcome = Crowd(server.admin).send(list(WRITES))
    assert process.memory_mib(server.process.pid) < MEMORY_CAP_MIB
    assert outcome.served
    assert outcome.statuses[200]
    assert set(outcome.statuses) <= {200, 400, 429, 503, HUNG_UP}


def test_a_write_that_can_never_fit_is_refused_and_changes_nothing(serve, directory):
    admin = serve(directory, SMALL_BUDGET).admin
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    with refused(codes.INVALID_INPUT, "--max-write-memory", "smaller"):
        memory.add(*[{"text": "a"}] * 20_000)
    memory.add({"text": "fits"})
    assert memory.texts() == ["fits"]

    # It is the filled-in key that makes these rows large.
    name = partitioned(admin, schema=SCHEMA)
    with refused(codes.INVALID_INPUT, "--max-write-memory"):
        admin.insert(f"{name}$tenant={'a' * 1000}", pa.table({"id": range(10_000)}))
    assert admin.partitions(name) == []


def test_memory_comes_back_after_refusals_and_successes(serve, directory):
    admin = serve(directory, SMALL_BUDGET).admin
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    for _ in range(8):
        with refused(codes.INVALID_INPUT, "unknown"):
            memory.add({"text": "a" * (1 << 20), "unknown": 1})
        memory.add({"text": "a" * (1 << 20)})
    assert admin.count(memory.id) == 8


def test_a_list_of_columns_that_would_take_much_memory_is_refused(admin):
    name = partitioned(admin, schema=SCHEMA)
    aliases = {f"a{n}": "id" for n in range(40_000)}
    with refused(codes.INVALID_INPUT, "columns", "--max-filter-bytes"):
        admin.query(name, columns={"column_aliases": aliases})
    with refused(codes.INVALID_INPUT, "updates", "--max-filter-bytes"):
        admin.table(name, "update", updates=list(aliases.items()))

"""Upkeep that nobody asks for: the jobs that writes call for, and the walk."""

from pathlib import Path

import lance
import pytest

from support import codes
from support.api import grant, refused
from support.data import partitioned, rows, unique
from support.jobs import jobs
from support.metrics import metric
from support.process import wait_until

# More than upkeep leaves alone.
WRITES = 9


def fragments(admin, id):
    return admin.table(id, "describe", load_detailed_metadata=True)["stats"]["num_fragments"]


def write(admin, id, tenant="acme"):
    for n in range(WRITES):
        admin.insert(id, rows([n], tenant))


@pytest.mark.parametrize(
    ("flags", "property", "is_maintained"),
    [
        ([], None, False),
        ([], " True", True),
        (["--maintain-tables"], None, True),
        (["--maintain-tables"], "false", False),
    ],
)
def test_a_plain_table_is_maintained_only_on_request(
    serve, directory, flags, property, is_maintained
):
    admin = serve(directory, "--upkeep-interval=200ms", "--version-retention=0s", *flags).admin
    name = unique("t")
    admin.create(name, rows([0]), properties={"pennon_maintain": property} if property else None)
    write(admin, name)
    if is_maintained:
        wait_until(lambda: fragments(admin, name) < 8, "the table is compacted")
        wait_until(lambda: len(admin.versions(name)) <= 2, "its history is pruned")
    else:
        laps = metric(admin, "system_jobs_total", operation="Walk")
        wait_until(
            lambda: metric(admin, "system_jobs_total", operation="Walk") > laps + 4, "laps pass"
        )
        assert admin.versions(name) == list(range(1, WRITES + 2))
    assert admin.count(name) == WRITES + 1


def test_an_existing_table_can_ask_for_upkeep(admin):
    name = unique("t")
    admin.create(name, rows([0]))
    admin.table(name, "update", updates=[], properties={"pennon_maintain": "true"})
    assert admin.versions(name) == [1]
    write(admin, name)
    wait_until(lambda: fragments(admin, name) < 8, "the table is compacted")


def test_a_misspelt_switch_is_refused(admin):
    with refused(codes.INVALID_INPUT, "pennon_maintain", "true or false"):
        admin.create(unique("t"), rows([0]), properties={"pennon_maintain": "yes please"})


def test_each_partition_is_compacted_once_by_one_of_two_replicas(serve, directory):
    unmaintained = serve(directory, "--upkeep-interval=0s").admin
    name, tenants = partitioned(unmaintained), [f"t{n}" for n in range(6)]
    for tenant in tenants:
        write(unmaintained, name, tenant)
    replicas = [serve(directory).admin for _ in range(2)]
    for tenant in tenants:
        for replica in replicas:
            replica.insert(name, rows([50], tenant))

    wait_until(
        lambda: all(fragments(unmaintained, f"{name}$tenant={it}") < 8 for it in tenants),
        "all are compacted",
    )
    wait_until(lambda: not jobs(unmaintained), "the queue is empty")
    for tenant in tenants:
        # A compaction reserves its fragment, and then commits it.
        assert len(unmaintained.versions(f"{name}$tenant={tenant}")) == WRITES + 2 + 2


def test_the_walk_compacts_what_was_written_behind_the_servers_back(serve, directory):
    admin = serve(directory, "--no-auth", "--upkeep-interval=200ms", env={}).admin
    table = f"{partitioned(admin)}$tenant=acme"
    location = admin.table(table, "declare")["location"]
    for n in range(WRITES):
        lance.write_dataset(rows([n]), location, mode="append" if n else "create")
    wait_until(lambda: fragments(admin, table) < 8, "the partition is compacted")
    assert admin.count(table) == WRITES


def test_a_partition_that_keeps_failing_backs_off_alone_and_shows_why(serve, directory):
    unmaintained = serve(directory, "--upkeep-interval=0s").admin
    name = partitioned(unmaintained)
    write(unmaintained, name, "broken")
    for file in directory.path.glob(f"*_{name}/*dataset/data/*"):
        Path(file).unlink()
    admin = serve(directory).admin
    admin.insert(name, rows([50], "broken"))
    wait_until(lambda: any(it["error"] for it in jobs(admin)), "the job has failed")
    write(admin, name, "sound")
    wait_until(lambda: fragments(admin, f"{name}$tenant=sound") < 8, "the other is compacted")

    (failing,) = [it for it in jobs(admin) if it["error"]]
    assert (failing["operation"], failing["table"]) == ("Upkeep", f"{name}$tenant.broken")
    assert jobs(admin.with_key(grant(name, "admin", tenant="broken"))) == []


def test_a_lap_goes_on_where_a_killed_replica_left_it(serve, directory):
    setup = serve(directory, "--upkeep-interval=0s").admin
    name = partitioned(setup)
    for n in range(330):
        setup.table(f"{name}$tenant=t{n}", "declare")

    def walk():
        return next((it for it in jobs(setup) if it["operation"] == "Walk"), {"progress": {}})

    # At this rate it may look at 300 partitions at once, and then at one a second.
    flags = ["--upkeep-interval=1s", "--upkeep-rate=1"]
    victim = serve(directory, *flags)
    wait_until(lambda: walk()["progress"].get("partitions_done"), "the position is saved")
    victim.process.kill()
    assert 300 <= walk()["progress"]["partitions_done"] < 330

    heir = serve(directory, *flags).admin
    wait_until(lambda: metric(heir, "system_jobs_total", operation="Walk"), "the lap ends")
    assert metric(heir, "storage_requests_total", method="list") < 330

"""Whether cost grows with the catalog."""

from benches import workloads
from benches.bench import COLUMNS, Bench, Result, print_row
from benches.servers import pennon

SMALL, LARGE = 10_000, 1_000_000


def run(bench: Bench) -> None:
    """Pennon at 10,000 and at 1,000,000 tables on a local directory"""
    print_row(COLUMNS)
    (_, small), (startup, large) = _measure(bench, SMALL), _measure(bench, LARGE)
    bench.at_most("start-up at 1M tables, seconds", startup, 5)
    bench.at_most("peak memory at 1M tables, MiB", large[-1].peak_mib, 1024)
    for before, after in zip(small, large, strict=True):
        what = f"{after.operation} on {after.connections} at 1M tables, times its cost at 10k"
        bench.at_most(what, before.rate / after.rate, 2)


def _measure(bench: Bench, size: int) -> tuple[float, list[Result]]:
    with bench.directory(size) as root, pennon(root) as server:
        return server.startup_seconds, [
            bench.measure(server, workloads.describe(size), size),
            bench.measure(server, workloads.list_tables(server.api, size), size),
            # On one connection, each request is a commit of its own.
            bench.measure(server, workloads.declare(2 * LARGE), size, connections=1),
            bench.measure(server, workloads.declare(3 * LARGE), size),
        ]

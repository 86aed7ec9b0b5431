"""Pennon beside the reference server on a local directory."""

from benches import plot, workloads
from benches.bench import COLUMNS, Bench, Result, print_row
from benches.servers import Start, pennon, reference

# By the size of the catalog: how many times the reference's throughput Pennon must reach.
TARGETS = {
    10_000: {"DescribeTable": 30, "ListTables": 50, "DeclareTable": 100},
    100_000: {"DescribeTable": 60, "ListTables": 400, "DeclareTable": 500},
}


def run(bench: Bench) -> None:
    """both servers on a local directory"""
    print_row(COLUMNS)
    with bench.directory(0) as root, pennon(root) as server:
        ceiling = bench.measure(server, workloads.empty_route(), 0)
    pairs: list[tuple[Result, Result]] = []
    for size, targets in TARGETS.items():
        both = _measure(bench, size, pennon), _measure(bench, size, reference)
        for ours, theirs in zip(*both, strict=True):
            target = targets[ours.operation.removesuffix(", root")]
            what = f"{ours.operation} at {size:,} tables, times the reference"
            bench.at_least(what, ours.rate / theirs.rate, target)
            pairs.append((ours, theirs))
    (bench.output / "benchmarks.svg").write_text(plot.throughput(pairs, ceiling))


def _measure(bench: Bench, size: int, start: Start) -> list[Result]:
    results = []
    with bench.directory(size) as root, start(root) as server:
        for reads in workloads.describe(size), workloads.list_tables(server.api, size):
            results.append(bench.measure(server, reads, size))
    for writes in workloads.declare(size), workloads.declare_in_root():
        with bench.directory(size) as root, start(root) as server:
            results.append(bench.measure(server, writes, size))
    return results

"""What naming a table by selector adds to DescribeTable."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benches import workloads
from benches.bench import COLUMNS, Bench, print_row
from benches.servers import pennon
from benches.workloads import MARK, Workload, on_table
from support import data

PARTITIONS = 10_000
ROUNDS = 3


def run(bench: Bench) -> None:
    """DescribeTable by selector and by name, in turn on one server"""
    print_row(COLUMNS)
    with bench.directory(PARTITIONS) as root, pennon(root, role="admin") as server:
        selector = data.partitioned(server.api, name="contexts"), f"tenant=t{MARK}"
        declare = on_table("declare", *selector)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda number: declare.send(server.api, number), range(PARTITIONS)))
        describe = [on_table("describe", *selector)]
        by_selector = Workload("DescribeTable, selector", describe, count=PARTITIONS)
        costs = [
            bench.measure(server, workloads.describe(PARTITIONS), PARTITIONS).rate
            / bench.measure(server, by_selector, PARTITIONS).rate
            for _ in range(ROUNDS)
        ]
    bench.at_most("DescribeTable by selector, times the cost of a plain one", median(costs), 1.2)

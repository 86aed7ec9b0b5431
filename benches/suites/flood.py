"""What one tenant's scans do to another's latency."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

from benches import load
from benches.bench import COLUMNS, Bench, figure, print_row
from benches.servers import pennon
from benches.workloads import Request, Workload, on_table
from support import data
from support.api import grant

ROWS, CONNECTIONS, ROUNDS = 200_000, 8, 3


def run(bench: Bench) -> None:
    """one tenant's DescribeTable, alone and while another sends scans on 64 connections"""
    print_row(COLUMNS)
    with bench.directory(0) as root, pennon(root, role="admin") as server:
        name = data.partitioned(server.api, name="contexts")
        server.api.insert(name, data.rows(range(ROWS), "loud"))
        server.api.insert(name, data.rows([1], "calm"))
        loud, calm = (
            server.api.with_key(grant(name, "reader", tenant=it)) for it in ("loud", "calm")
        )
        victim, describe = replace(server, api=calm), [on_table("describe", name)]
        body = '{"k": 0, "filter": "CAST(id AS STRING) LIKE \'%77%\'"}'
        scans = Workload("scans", [Request("POST", f"/v1/table/{name}/query", body)])
        ratios = []
        for _ in range(ROUNDS):
            quiet = bench.measure(victim, Workload("DescribeTable", describe), 2, CONNECTIONS)
            with ThreadPoolExecutor(1) as pool:
                flood = pool.submit(load.apply, loud, scans, 64, bench.seconds + 2)
                flooded = bench.measure(victim, Workload("under scans", describe), 2, CONNECTIONS)
            done = flood.result()
            print_row(("", "the scans", "", "64", figure(done.requests / done.seconds)))
            ratios.append(flooded.p99_ms / quiet.p99_ms)
    bench.at_most(
        "DescribeTable's p99 under a flood of scans, times its quiet one", median(ratios), 5
    )

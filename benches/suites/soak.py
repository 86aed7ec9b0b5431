"""Whether speed holds, and disk and memory level off, under declares and drops at full rate."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mean

from benches import load, workloads
from benches.bench import CONNECTIONS, Bench, figure
from benches.servers import pennon

SIZE = 100_000
PERIODS = 20
# Old versions are kept for a while, so disk use starts to level off only after the first periods.
EARLY, LATE = slice(5, 10), slice(15, 20)
TOLERANCE = 0.1


def run(bench: Bench) -> None:
    """declares and drops in turn at 100,000 tables on a local directory"""
    period = max(bench.soak_seconds // PERIODS, 1)
    memory, disk = [], []
    with (
        bench.directory(SIZE) as root,
        pennon(root, role="admin") as server,
        ThreadPoolExecutor() as pool,
    ):
        began, seconds = time.monotonic(), period * PERIODS + 1
        running = pool.submit(load.apply, server.api, workloads.churn(SIZE), CONNECTIONS, seconds)
        for number in range(1, PERIODS + 1):
            time.sleep(max(began + number * period - time.monotonic(), 0))
            memory.append(server.memory_mib("VmRSS"))
            disk.append(_disk_mib(root.path))
        done = running.result()

    step = (len(done.progress) - 1) // PERIODS
    sent = done.progress[::step]
    rates = [(sent[number + 1] - sent[number]) / step for number in range(PERIODS)]
    print(*(f"{name:>12}" for name in ("second", "req/s", "memory MiB", "disk MiB")))
    for number, row in enumerate(zip(rates, memory, disk, strict=True), 1):
        print(*(f"{figure(cell):>12}" for cell in (number * period, *row)))
    print(f"{done.requests:,} requests, p50 {figure(done.p50_ms)} ms, p99 {figure(done.p99_ms)} ms")

    change = "in the soak's last quarter, times that in its second"
    bench.at_least(f"throughput {change}", mean(rates[LATE]) / mean(rates[EARLY]), 1 - TOLERANCE)
    bench.at_most(f"memory {change}", mean(memory[LATE]) / mean(memory[EARLY]), 1 + TOLERANCE)
    bench.at_most(f"disk {change}", mean(disk[LATE]) / mean(disk[EARLY]), 1 + TOLERANCE)


def _disk_mib(root: Path) -> float:
    blocks = 0
    for path in root.rglob("*"):
        with suppress(FileNotFoundError):
            blocks += path.stat().st_blocks
    return blocks * 512 / 2**20

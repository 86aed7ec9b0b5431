"""What a suite works with: scratch roots, one way to measure, and the report."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benches import load, seed
from benches.servers import REFERENCE, Running
from benches.slow_proxy import SlowProxy
from benches.workloads import Workload
from support.roots import Directory

CONNECTIONS = 64
# Its replies take seconds, and those still under way at the end of a run do not count.
REFERENCE_RUNS_LONGER = 4
COLUMNS = "server", "operation", "tables", "conn", "req/s", "p50 ms", "p99 ms", "CPU µs", "MiB"
COLUMNS_BY_PROXY = "storage/op", "STS/op"


@dataclass(frozen=True)
class Result:
    """One workload on one server. CPU time and requests to storage are per operation."""

    server: str
    operation: str
    tables: int
    connections: int
    rate: float
    p50_ms: float
    p99_ms: float
    cpu_micros: float
    peak_mib: float
    storage_requests: float | None
    sts_requests: float | None

    def cells(self) -> list[str]:
        figures = [self.rate, self.p50_ms, self.p99_ms, self.cpu_micros, self.peak_mib]
        figures += [n for n in (self.storage_requests, self.sts_requests) if n is not None]
        labels = [self.server, self.operation, f"{self.tables:,}", str(self.connections)]
        return labels + [figure(number) for number in figures]


def figure(number: float) -> str:
    """A number to three significant digits."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def print_row(cells: Sequence[str]) -> None:
    names, figures = cells[:2], cells[2:]
    print(*(f"{name:<26}" for name in names), *(f"{cell:>10}" for cell in figures), flush=True)


class Bench:
    def __init__(self, output: Path, seconds: int, soak_seconds: int) -> None:
        self.output, self.seconds, self.soak_seconds = output, seconds, soak_seconds
        self.verdicts: list[str] = []

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        # Not in the system's temporary folder, which may be in memory and make fsync free.
        with tempfile.TemporaryDirectory(dir=self.output) as folder:
            yield Path(folder)

    @contextmanager
    def directory(self, tables: int) -> Iterator[Directory]:
        with self.scratch() as folder:
            root = Directory(folder)
            seed.write_catalog(root, tables)
            yield root

    def measure(
        self,
        server: Running,
        workload: Workload,
        tables: int,
        connections: int = CONNECTIONS,
        proxy: SlowProxy | None = None,
    ) -> Result:
        # What an earlier run left unwritten would slow this one's first fsync.
        os.sync()
        if proxy:
            proxy.wait_until_quiet()
        counts = proxy.counts if proxy else Counter()
        cpu, before = server.cpu_seconds(), counts.copy()
        seconds = self.seconds * (REFERENCE_RUNS_LONGER if server.name == REFERENCE else 1)
        done = load.apply(server.api, workload, connections, seconds)
        cpu, sent = server.cpu_seconds() - cpu, counts - before
        result = Result(
            server=server.name,
            operation=workload.name,
            tables=tables,
            connections=connections,
            rate=done.requests / done.seconds,
            p50_ms=done.p50_ms,
            p99_ms=done.p99_ms,
            cpu_micros=cpu * 1e6 / done.requests,
            peak_mib=server.memory_mib(),
            storage_requests=sent["storage"] / done.requests if proxy else None,
            sts_requests=sent["sts"] / done.requests if proxy else None,
        )
        print_row(result.cells())
        return result

    def at_least(self, what: str, measured: float, target: float) -> None:
        self._judge(measured >= target, f"{what}: {figure(measured)}, at least {target:g}")

    def at_most(self, what: str, measured: float, target: float) -> None:
        self._judge(measured <= target, f"{what}: {figure(measured)}, at most {target:g}")

    def _judge(self, is_met: bool, text: str) -> None:
        self.verdicts.append(f"{'met   ' if is_met else 'MISSED'}  {text}")

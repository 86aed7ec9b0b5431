"""Runs wrk. A run in which any request fails has no result."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benches.workloads import MARK, Workload
from support.api import Api

SCRIPT = Path(__file__).with_name("load.lua")


@dataclass(frozen=True)
class Load:
    requests: int
    seconds: float
    p50_ms: float
    p99_ms: float
    # For `churn`, how many requests had been sent at the start of each second.
    progress: list[int]


def apply(api: Api, workload: Workload, connections: int, seconds: int) -> Load:
    with tempfile.NamedTemporaryFile() as requests:
        requests.write("\0".join(request.text(api) for request in workload.requests).encode())
        requests.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
        command += ["-s", str(SCRIPT), api.url, "--", requests.name, workload.order]
        command += [str(workload.first), str(workload.count), MARK]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = [line.split("\t") for line in output.splitlines()]
    answered, failed, micros, p50, p99 = map(int, next(x for x in lines if x[0] == "done")[1:])
    if failed or not answered:
        raise RuntimeError(f"{workload.name}: {failed} of {answered} requests failed\n{output}")
    progress = [int(line[1]) for line in lines if line[0] == "sent"]
    return Load(answered, micros / 1e6, p50 / 1e3, p99 / 1e3, progress)

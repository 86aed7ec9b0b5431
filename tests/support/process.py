"""Starting, awaiting and stopping child processes."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's environment without the settings that could steer a child elsewhere."""
    foreign = ("AWS_", "AZURE_", "GOOGLE_", "MINIO_", "PENNON_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"} | dict(extra or {})


def memory_mib(pid: int, field: str = "VmHWM") -> float:
    """The peak of a process's resident memory, or with `VmRSS` its present size."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s until {what}")
        time.sleep(0.02)


def stop(process: subprocess.Popen[Any]) -> int:
    """Ends a child with SIGTERM, or SIGKILL if that is not enough, and gives its exit status."""
    process.terminate()
    try:
        return process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


@contextmanager
def serving(command: Sequence[str], port: int, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program from when it listens on a loopback port until the block ends."""
    child = subprocess.Popen(command, **options)

    def listens() -> bool:
        if child.poll() is not None:
            raise RuntimeError(f"{command[0]} did not start")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, f"{command[0]} listens")
        yield child
    finally:
        stop(child)

"""The two servers that are compared, and what Linux says of their processes."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import process
from support.api import Api, grant
from support.roots import Bucket, Root
from support.server import Server

PENNON, REFERENCE = "Pennon", "reference"


@dataclass(frozen=True)
class Running:
    name: str
    api: Api
    pid: int
    startup_seconds: float

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory_mib(self, field: str = "VmHWM") -> float:
        return process.memory_mib(self.pid, field)


Start = Callable[[Root], AbstractContextManager[Running]]


@contextmanager
def pennon(root: Root, *flags: str, role: str = "writer") -> Iterator[Running]:
    """Pennon with its defaults, and STS on a bucket. It is called with a key that it stores."""
    vending = root.sts_flags if isinstance(root, Bucket) else []
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with Server.on(root, Path(folder), *vending, *flags) as server:
            startup = time.monotonic() - began
            api = server.admin.with_key(grant("", role))
            try:
                yield Running(" ".join([PENNON, *flags]), api, server.process.pid, startup)
            finally:
                lines = server.log.splitlines()
                complaints = [it for it in lines if " INFO " not in it and not it.startswith("{")]
                sys.stderr.writelines(f"{line}\n" for line in complaints[:10])


@contextmanager
def reference(root: Root) -> Iterator[Running]:
    port = process.free_port()
    options = {f"storage.{key}": value for key, value in root.storage_options.items()}
    command = [sys.executable, "-m", "benches.reference", str(port)]
    command.append(json.dumps({"root": root.uri} | options))
    began = time.monotonic()
    with process.serving(command, port, env=process.environment(), cwd=process.REPOSITORY) as child:
        yield Running(
            REFERENCE, Api(f"http://127.0.0.1:{port}"), child.pid, time.monotonic() - began
        )

"""Node.js, with LanceDB's client for it."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support import process

CLIENT = process.REPOSITORY / ".tools/node-client"


def find_node() -> str | None:
    """Node.js, if the client is installed too."""
    node = shutil.which(process.REPOSITORY / ".tools/node/bin/node") or shutil.which("node")
    return node if (CLIENT / "installed").exists() else None


def run_script(node: str, name: str, argument: Any) -> Any:
    """Runs a script of tests/node, which takes one JSON value and prints another."""
    done = subprocess.run(
        [node, process.REPOSITORY / "tests/node" / name, json.dumps(argument)],
        env=process.environment({"NODE_PATH": str(CLIENT / "node_modules")}),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def started(node: str, port: int, *arguments: object, cwd: Path | None = None) -> Iterator[None]:
    """Runs a script that serves on a port."""
    env = process.environment({"NODE_PATH": str(CLIENT / "node_modules")})
    with process.serving([node, *map(str, arguments)], port, env=env, cwd=cwd):
        yield

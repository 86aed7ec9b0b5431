"""The built `pennon` binary, as a command and as a running server."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from support import process
from support.api import Api
from support.roots import Directory, Root

ADMIN_KEY = "the-administrator-key-of-the-tests"


def binary() -> Path:
    target = process.REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
    path = Path(os.environ.get("PENNON_BIN") or target / "debug" / "pennon").resolve()
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; run `make build`, or set PENNON_BIN")
    return path


def pennon(
    *arguments: str, env: Mapping[str, str] | None = None, cwd: Path | None = None, input: str = ""
) -> subprocess.CompletedProcess[str]:
    """Runs a command that is expected to end by itself."""
    return subprocess.run(
        [binary(), *arguments],
        env=process.environment(env),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=60,
    )


class Server:
    """`pennon serve` with exactly these arguments, running in `folder`, which takes its output."""

    def __init__(
        self,
        folder: Path,
        arguments: Sequence[str],
        env: Mapping[str, str],
        root: Root | None = None,
    ) -> None:
        self.root = root or Directory(folder / "pennon-data")
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [binary(), "serve", *arguments],
                env=process.environment(env),
                cwd=folder,
                stdout=stdout,
                stderr=stderr,
            )
        try:
            process.wait_until(self._announced_url, "pennon listens")
        except BaseException:
            self.stop()
            raise
        self.url = self._announced_url()
        self.admin = Api(self.url, env.get("PENNON_ADMIN_KEY"))

    @classmethod
    def on(
        cls,
        root: Root,
        folder: Path,
        *flags: str,
        env: Mapping[str, str] | None = None,
    ) -> "Server":
        """A server on a free port, with ADMIN_KEY unless `env` replaces the environment."""
        listen = [] if "--listen" in flags else ["--listen", "127.0.0.1:0"]
        arguments = [*listen, *root.flags, *flags]
        return cls(folder, arguments, {"PENNON_ADMIN_KEY": ADMIN_KEY} if env is None else env, root)

    def _announced_url(self) -> str:
        found = re.search(r"^listening on (\S+)\n", self.output, re.MULTILINE)
        if not found and self.process.poll() is not None:
            raise RuntimeError(f"pennon did not start:\n{self.log}")
        return found[1] if found else ""

    @property
    def output(self) -> str:
        return self._stdout.read_text()

    @property
    def log(self) -> str:
        return self._stderr.read_text()

    def stop(self) -> int:
        return process.stop(self.process)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

"""Installs a program from conda-forge into a folder, unless it is there or on PATH already.

Usage: fetch_program.py minio|node|postgres PREFIX. The program ends up in PREFIX/bin.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHANNEL = "conda-forge"


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    # Of the linux-64 build. Other platforms' builds are checked against the channel's index alone.
    sha256: str
    # A Node.js on PATH may be older than LanceDB allows, and a PostgreSQL may lack pgvector.
    any_on_path_serves: bool
    # Packages that it needs and does not depend on.
    beside: tuple[str, ...] = ()

    @property
    def spec(self) -> str:
        return f"{self.name}=={self.version}"


PACKAGES = {
    "minio": Package(
        "minio-server",
        "2025.01.20.14.49.07",
        "64ec235861580506d91aea596e7459afe2587322567246a35b247318606db43b",
        any_on_path_serves=True,
    ),
    "node": Package(
        "nodejs",
        "24.16.0",
        "a29ceb68173908a975fe5661b187b916be549bf89aa1b503d833333201a73b7e",
        any_on_path_serves=False,
    ),
    "postgres": Package(
        "pgvector",
        "0.8.1",
        "011a4ef749559751530bf40fde42d6d1f23a0ac8f32a524c535032ad3f162dd2",
        any_on_path_serves=False,
        beside=("postgresql",),
    ),
}


def install_with_conda(conda: str, specs: list[str], prefix: Path) -> None:
    """Preferred where one exists, because it knows the user's mirrors and proxies."""
    options = ["--yes", "--quiet", "--override-channels", "--channel", CHANNEL]
    subprocess.run([conda, "create", *options, "--prefix", str(prefix), *specs], check=True)


async def install_with_rattler(specs: list[str], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        [CHANNEL], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def verify(package: Package, prefix: Path) -> None:
    (path,) = (prefix / "conda-meta").glob(f"{package.name}-{package.version}-*.json")
    record = json.loads(path.read_text())
    if record["subdir"] == "linux-64" and record["sha256"] != package.sha256:
        raise ValueError(f"{record['fn']} has SHA-256 {record['sha256']}, not {package.sha256}")


def fetch(program: str, prefix: Path) -> int:
    package = PACKAGES[program]
    if (prefix / "bin" / program).exists():
        return 0
    if package.any_on_path_serves and shutil.which(program):
        return 0
    if prefix.exists():
        print(f"{prefix} exists but holds no {program}; remove it and try again", file=sys.stderr)
        return 1
    print(f"Fetching {package.spec} from {CHANNEL}")
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    specs = [package.spec, *package.beside]
    try:
        if conda:
            install_with_conda(conda, specs, prefix)
        else:
            asyncio.run(install_with_rattler(specs, prefix))
        verify(package, prefix)
    except Exception as error:
        shutil.rmtree(prefix, ignore_errors=True)
        print(f"Could not fetch {package.spec}: {error}", file=sys.stderr)
        if package.any_on_path_serves:
            print(f"Put a `{program}` on PATH instead.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PACKAGES:
        sys.exit(__doc__)
    status = fetch(sys.argv[1], Path(sys.argv[2]).resolve())
    # Rattler's worker threads can crash the interpreter while it shuts down, so skip that step.
    sys.stdout.flush()
    os._exit(status)

"""Installs conda-forge's MinIO server into a folder, unless it is there or on PATH already.

Usage: fetch_minio.py PREFIX. The program ends up as PREFIX/bin/minio.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHANNEL = "conda-forge"
SPEC = "minio-server==2025.01.20.14.49.07"
# Packages for other platforms are checked against the channel's index alone.
SHA256 = {"linux-64": "64ec235861580506d91aea596e7459afe2587322567246a35b247318606db43b"}


def install_with_conda(program: str, prefix: Path) -> None:
    """Preferred where one exists, because it knows the user's mirrors and proxies."""
    options = ["--yes", "--quiet", "--override-channels", "--channel", CHANNEL]
    subprocess.run([program, "create", *options, "--prefix", str(prefix), SPEC], check=True)


async def install_with_rattler(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        [CHANNEL], [SPEC], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def verify(prefix: Path) -> None:
    (path,) = (prefix / "conda-meta").glob("minio-server-*.json")
    record = json.loads(path.read_text())
    expected = SHA256.get(record["subdir"], record["sha256"])
    if record["sha256"] != expected:
        raise ValueError(f"{record['fn']} has SHA-256 {record['sha256']}, not {expected}")


def fetch(prefix: Path) -> int:
    if (prefix / "bin" / "minio").exists() or shutil.which("minio"):
        return 0
    if prefix.exists():
        print(f"{prefix} exists but holds no MinIO; remove it and try again", file=sys.stderr)
        return 1
    print(f"Fetching {SPEC} from {CHANNEL}")
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    try:
        if conda:
            install_with_conda(conda, prefix)
        else:
            asyncio.run(install_with_rattler(prefix))
        verify(prefix)
    except Exception as error:
        shutil.rmtree(prefix, ignore_errors=True)
        print(f"Could not fetch MinIO: {error}\nPut a `minio` on PATH instead.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    status = fetch(Path(sys.argv[1]).resolve())
    # Rattler's worker threads can crash the interpreter while it shuts down, so skip that step.
    sys.stdout.flush()
    os._exit(status)

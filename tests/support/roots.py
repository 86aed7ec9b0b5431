"""The two kinds of root that a server is tested on, seen past the server."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from support import s3


@dataclass(frozen=True)
class Directory:
    path: Path
    storage_options: dict[str, str] = field(default_factory=dict)

    @property
    def uri(self) -> str:
        return str(self.path)

    @property
    def flags(self) -> list[str]:
        return ["--root", self.uri]

    def files(self) -> dict[str, str]:
        """Each file's path in the root, with a stamp that changes whenever the file is written."""
        found = {}
        # The server may be deleting meanwhile, and this walk passes over a folder that has gone.
        for folder, _, names in os.walk(self.path):
            for path in [Path(folder, name) for name in names]:
                with suppress(FileNotFoundError):
                    found[str(path.relative_to(self.path))] = str(path.stat().st_mtime_ns)
        return found


@dataclass(frozen=True)
class Bucket:
    uri: str
    storage_options: dict[str, str]

    @property
    def flags(self) -> list[str]:
        options = [f"--storage-option={key}={value}" for key, value in self.storage_options.items()]
        return ["--root", self.uri, *options]

    @property
    def sts_flags(self) -> list[str]:
        # MinIO wants a well-formed role, and ignores which one.
        role = "arn:aws:iam::000000000000:role/pennon"
        endpoint = self.storage_options["aws_endpoint"]
        return ["--vending", "sts", "--sts-endpoint", endpoint, "--sts-role-arn", role]

    def files(self) -> dict[str, str]:
        bucket, prefix = s3.split(self.uri)
        pages = s3.client(self.storage_options).get_paginator("list_objects_v2")
        return {
            entry["Key"].removeprefix(f"{prefix}/"): f"{entry['ETag']} {entry['LastModified']}"
            for page in pages.paginate(Bucket=bucket, Prefix=f"{prefix}/")
            for entry in page.get("Contents", [])
        }


Root = Directory | Bucket


def files_of(root: Root, location: str) -> list[str]:
    """The files in the folder that a table's location ends with, relative to that folder."""
    folder = f"/{location.rstrip('/').rsplit('/', 1)[1]}/"
    return sorted(f"/{path}".split(folder, 1)[1] for path in root.files() if folder in f"/{path}")


def files_holding(root: Directory, text: str) -> list[str]:
    """The files anywhere under a root that hold this text."""
    found = []
    for path in root.files():
        with suppress(FileNotFoundError):
            if text.encode() in (root.path / path).read_bytes():
                found.append(path)
    return found

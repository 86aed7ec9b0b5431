"""What a direct writer can do in the folder of its own partition."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

import lance
import pyarrow as pa

from support.data import rows
from support.server import Server

Sabotage = Callable[[Path, random.Random], object]


def folder_of(server: Server, id: str) -> Path:
    """The folder of the one partition that an id selects, on a server whose root is a directory."""
    (partition,) = server.admin.partitions(id)
    (folder,) = Path(server.root.uri).glob(f"*/{partition['location'].rsplit('/', 1)[1]}")
    return folder


def _slot(folder: Path, version: int) -> Path:
    return folder / "_versions" / f"{2**64 - 1 - version:020}.manifest"


def _manifests(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(folder.glob("_versions/*.manifest"))


def _next_slot(folder: Path) -> Path:
    return _slot(folder, 2**64 - int(_manifests(folder)[0].stem))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _scramble(path: Path, rng: random.Random) -> None:
    path.write_bytes(rng.randbytes(path.stat().st_size))


def _data_file(folder: Path, rng: random.Random) -> Path:
    fragment = rng.choice(lance.dataset(folder).get_fragments())
    return folder / "data" / str(fragment.data_files()[0].path)


def planted_key(folder: Path, _: random.Random) -> None:
    lance.write_dataset(rows([100, 101], "globex"), folder, mode="append")


def null_key(folder: Path, _: random.Random) -> None:
    lance.write_dataset(rows([102], None), folder, mode="append")


def extra_column(folder: Path, _: random.Random) -> None:
    lance.dataset(folder).add_columns({"mine": "1"})


def column_of_a_later_name(folder: Path, _: random.Random) -> None:
    lance.dataset(folder).add_columns({"score": "'text'"})


def dropped_column(folder: Path, _: random.Random) -> None:
    lance.dataset(folder).drop_columns(["agent"])


def another_schema(folder: Path, _: random.Random) -> None:
    lance.write_dataset(pa.table({"id": ["text"], "tenant": [7]}), folder, mode="overwrite")


def empty_manifest(folder: Path, _: random.Random) -> None:
    _write(_next_slot(folder), b"")


def junk_manifest(folder: Path, rng: random.Random) -> None:
    _write(_next_slot(folder), rng.randbytes(300))


def distant_manifest(folder: Path, rng: random.Random) -> None:
    _write(_slot(folder, rng.choice([1000, 2**64 - 1])), _manifests(folder)[0].read_bytes())


def manifest_of_older_naming(folder: Path, rng: random.Random) -> None:
    _write(folder / "_versions" / "77.manifest", rng.randbytes(300))


def scrambled_manifest(folder: Path, rng: random.Random) -> None:
    _scramble(rng.choice(_manifests(folder)[:2]), rng)


def no_manifests(folder: Path, _: random.Random) -> None:
    shutil.rmtree(folder / "_versions")


def no_folder(folder: Path, _: random.Random) -> None:
    shutil.rmtree(folder)


def missing_data(folder: Path, rng: random.Random) -> None:
    _data_file(folder, rng).unlink()


def scrambled_data(folder: Path, rng: random.Random) -> None:
    _scramble(_data_file(folder, rng), rng)


def short_data(folder: Path, rng: random.Random) -> None:
    path = _data_file(folder, rng)
    path.write_bytes(path.read_bytes()[:50])


def scrambled_deletions(folder: Path, rng: random.Random) -> None:
    lance.dataset(folder).delete("id = 0")
    for path in folder.glob("_deletions/*"):
        _scramble(path, rng)


def scrambled_index(folder: Path, rng: random.Random) -> None:
    lance.dataset(folder).create_scalar_index("id", "BTREE", name="own")
    for path in folder.glob("_indices/*/*"):
        _scramble(path, rng)


def junk_references(folder: Path, rng: random.Random) -> None:
    for name in ["_refs/tags/junk.json", "_refs/branches/junk.json"]:
        _write(folder / name, rng.randbytes(40))


def junk_elsewhere(folder: Path, rng: random.Random) -> None:
    names = ["data/junk.lance", "_versions/junk", "_versions/latest_version_hint.json", "a/b/c"]
    for name in [*names, "_mem_wal/junk/wal/1.arrow", "_transactions/junk.txn"]:
        _write(folder / name, rng.randbytes(40))


# These leave a dataset that Lance can open and change, so another can follow them.
COMMITS: list[Sabotage] = [planted_key, null_key, extra_column]
ALL: list[Sabotage] = [
    *COMMITS,
    column_of_a_later_name,
    dropped_column,
    another_schema,
    empty_manifest,
    junk_manifest,
    distant_manifest,
    manifest_of_older_naming,
    scrambled_manifest,
    no_manifests,
    no_folder,
    missing_data,
    scrambled_data,
    short_data,
    scrambled_deletions,
    scrambled_index,
    junk_references,
    junk_elsewhere,
]

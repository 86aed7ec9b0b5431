"""`--cache-dir`: its bound, its expiry, and what becomes of files that it cannot trust."""

import os
import random
import shutil
import time

import pytest

from support import contexts
from support.contexts import Memory
from support.metrics import metric
from support.process import wait_until
from support.server import pennon

MIB = 1 << 20


@pytest.fixture
def start(serve, directory, tmp_path):
    return lambda *flags: serve(directory, "--cache-dir", str(tmp_path), *flags)


def cached_files(folder):
    return sorted((folder / "pennon-rows").iterdir())


def cached_bytes(folder):
    return b"".join(file.read_bytes() for file in cached_files(folder))


def incompressible(length):
    """Rows that grow much as they are decoded are not cached."""
    return random.Random(0).randbytes(length // 2).hex()


def add_and_read(admin, namespace, tenant, text):
    memory = Memory(admin, f"{namespace}$tenant={tenant}")
    memory.add({"text": text})
    assert memory.texts() == [text]
    return memory


@pytest.mark.parametrize("harm", ["cut", "changed", "emptied", "deleted with its folder"])
def test_a_harmed_file_is_replaced_from_storage(start, tmp_path, harm):
    first = start()
    id = add_and_read(first.admin, contexts.create(first.admin), "acme", "likes tea").id
    first.stop()
    second = start()
    (file,) = cached_files(tmp_path)
    whole = file.read_bytes()
    harmed = {"cut": whole[:-100], "changed": whole.replace(b"likes tea", b"likes rum")}
    file.write_bytes(harmed.get(harm, b""))
    assert file.read_bytes() != whole
    if harm == "deleted with its folder":
        shutil.rmtree(file.parent)

    assert Memory(second.admin, id).texts() == ["likes tea"]
    assert b"likes tea" in file.read_bytes()
    assert metric(second.admin, "cache_lookups_total", cache="disk", outcome="hit") == 0


def test_the_files_stay_within_cache_disk(start, tmp_path):
    limit = 2 * MIB
    server = start(f"--cache-disk={limit}")
    namespace = contexts.create(server.admin)
    for n in range(8):
        add_and_read(server.admin, namespace, f"t{n}", f"marker{n} {incompressible(400_000)}")
        assert 0 < len(cached_bytes(tmp_path)) <= limit
    add_and_read(server.admin, namespace, "large", f"too large {incompressible(limit)}")
    kept = cached_bytes(tmp_path)
    assert [word in kept for word in (b"marker0", b"marker7", b"too large")] == [False, True, False]
    assert len(kept) <= metric(server.admin, "disk_cache_bytes") <= limit

    server.stop()
    start(f"--cache-disk={MIB}")
    kept = cached_bytes(tmp_path)
    assert len(kept) <= MIB
    assert b"marker7" in kept


def test_erased_rows_are_not_served_and_leave_an_hour_after_their_last_use(start, tmp_path):
    first = start()
    namespace = contexts.create(first.admin)
    memory = add_and_read(first.admin, namespace, "acme", "a secret")
    memory.call("forget", ids=[memory.records()[0]["id"]], purge=True)
    first.stop()
    (erased,) = cached_files(tmp_path)
    # The 55 minutes end a few seconds into the next replica's life.
    last_use = time.time() - 55 * 60 + 5
    os.utime(erased, (last_use, last_use))

    second = start()
    assert Memory(second.admin, memory.id).texts() == []
    add_and_read(second.admin, namespace, "globex", "stays")
    wait_until(lambda: not erased.exists(), "the file is deleted", 60)
    assert [b"stays" in file.read_bytes() for file in cached_files(tmp_path)] == [True]


def test_the_files_are_private_and_others_in_the_directory_stay(start, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "pennon-rows").mkdir(0o755)
    admin = start().admin
    add_and_read(admin, contexts.create(admin), "acme", "private")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert [file.stat().st_mode & 0o777 for file in cached_files(tmp_path)] == [0o600]


def test_a_directory_that_cannot_serve_stops_the_start(start, directory, tmp_path):
    start()
    (tmp_path / "file").touch()
    refusals = {
        "another replica uses it": ["--cache-dir", str(tmp_path)],
        "cannot use --cache-dir": ["--cache-dir", str(tmp_path / "file")],
        "it is a URI": ["--cache-dir", "s3://bucket/cache"],
        "--cache-memory above 0": ["--cache-dir", str(tmp_path / "new"), "--cache-memory=0"],
    }
    for words, flags in refusals.items():
        flags += ["--no-auth", "--listen=127.0.0.1:0", *directory.flags]
        ended = pennon("serve", *flags, cwd=tmp_path)
        assert ended.returncode != 0
        assert words in ended.stderr

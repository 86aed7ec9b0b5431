"""Makes an archive of roots whose server was killed in the middle of a job.

    PENNON_BIN=RELEASED PYTHONPATH=tests .tools/venv/bin/python \
        migrations/formats/make_interrupted.py migrations/formats/1-interrupted.tar.gz

Each job runs on MinIO behind a proxy, which kills the server after the job's first step, then on a
new root after its second, and so on until the job gets to its end. The archive has each root as
`JOB/STEP/root`, and for a queued job its id as `JOB/STEP/job`.
"""

import io
import itertools
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from urllib3.exceptions import HTTPError

from support import s3
from support.api import Api
from support.data import partitioned, rows, rows_of
from support.faults import Exchange, FaultyStorage
from support.minio import Minio, find_minio
from support.process import wait_until
from support.roots import Bucket
from support.server import Server
from support.staging import stage_row

# Starts a job, and gives its id if it goes on after the reply.
Start = Callable[[], str | None]


def request(api: Api, path: str, **body: object) -> Start:
    return lambda: (api.call("POST", f"/v1/{path}", body) or {}).get("job_id")


def drop(api: Api) -> Start:
    api.create("t", rows([1]))
    api.create("kept", rows([2]))
    return request(api, "table/t/drop")


def erase(api: Api) -> Start:
    """The tenant has a partition of its own, and an indexed one that it shares."""
    partitioned(api, "bucket(id, 1)", name="t")
    api.insert("t", rows_of(("a", "erased-agent"), ("b", "x")))
    api.table("t", "create_index", column="agent", index_type="BTREE")
    api.partition("t", "evolve", partition_by="tenant")
    api.insert("t", rows([2], "a", "erased-agent"))
    return request(api, "table/t$tenant=a/drop")


def repartition(api: Api) -> Start:
    """One destination is new, and the other has a row already."""
    partitioned(api, "agent", name="t")
    api.insert("t", rows_of(("a", "x"), ("b", "x")))
    api.partition("t", "evolve", partition_by="tenant")
    api.insert("t", rows([2], "a"))
    return request(api, "partition/t/repartition")


def schema_change(api: Api) -> Start:
    partitioned(api, name="t")
    api.insert("t", rows_of(("a", "x"), ("b", "x")))
    return request(api, "table/t/add_columns", new_columns=[{"name": "n", "expression": "id + 1"}])


def backfill(api: Api) -> Start:
    api.create("t", rows([1]))
    api.insert("t", rows([2]))
    api.table("t", "add_columns", new_columns=[{"name": "twice", "computed": "id * 2"}])
    return request(api, "table/t/backfill_column", column="twice", commit_granularity=1)


def view_refresh(api: Api) -> Start:
    api.create("source", rows([1, 2]))
    view = {"kind": "query", "source_query": "SELECT id FROM source", "output_schema": ""}
    api.call("POST", "/v1/materialized_view/t/create", view)
    return request(api, "materialized_view/t/refresh")


def batch(api: Api) -> Start:
    operations: list[object] = [{"declare_table": {"id": ["new"]}}]
    for name in "ab":
        api.create(name, rows([1]))
        operations.append({"create_table_version": stage_row(api, name, 2)})
    first = [{"start_version": 1, "end_version": 2}]
    operations.append({"delete_table_versions": {"id": ["a"], "ranges": first}})
    return request(api, "table/batch-commit", operations=operations)


def atomic_write(api: Api) -> Start:
    partitioned(api, name="t", commit_mode="atomic")
    api.insert("t", rows([9], "a"))
    written = pa.concat_tables([rows([0], "a"), rows([1], "b")])
    return lambda: api.insert("t", written).get("job_id")


JOBS = [drop, erase, repartition, schema_change, backfill, view_refresh, batch, atomic_write]


def is_step(job: Callable[[Api], Start], sent: Exchange) -> bool:
    """A commit or a delete. A view's refresh has one commit, so its data file counts too."""
    if "/_pennon/jobs/" in sent.target:
        return False
    if job is view_refresh:
        return sent.command == "PUT" and "/_transactions/" not in sent.target
    return sent.is_commit or sent.command == "DELETE" or sent.target.endswith("?delete")


def interrupt(job: Callable[[Api], Start], last: int, bucket: Bucket) -> dict[str, bytes] | None:
    """The files that a kill after step `last` leaves, or None if the job has fewer steps."""
    with (
        tempfile.TemporaryDirectory() as folder,
        FaultyStorage(bucket) as storage,
        Server.on(storage.root, Path(folder)) as server,
    ):
        start, steps, lock = job(server.admin), itertools.count(1), threading.Lock()
        files = {}

        def kill_after_last(sent: Exchange) -> None:
            if not is_step(job, sent):
                return sent.forward()
            with lock:
                step = next(steps)
                if step < last:
                    return sent.forward()
                if step == last:
                    sent.apply_silently()
                    server.process.kill()
                sent.close_connection = True
                return None

        def has_succeeded(id: str) -> bool:
            found = server.admin.call("POST", f"/v1/transaction/{id}/describe", {})
            return bool(found["status"] == "Succeeded")

        with storage.following(kill_after_last), suppress(HTTPError):
            if id := start():
                files["job"] = id.encode()
                wait_until(lambda: has_succeeded(id), "the job succeeds")
            return None
    client, (name, prefix) = s3.client(bucket.storage_options), s3.split(bucket.uri)
    for path in bucket.files():
        stored = client.get_object(Bucket=name, Key=f"{prefix}/{path}")
        files[f"root/{path}"] = stored["Body"].read()
    return files


def write_archive(minio: Minio, archive: tarfile.TarFile) -> None:
    for job in JOBS:
        # Later steps only delete one file after another.
        for step in itertools.chain(range(1, 11), itertools.count(12, 4)):
            files = interrupt(job, step, minio.new_root())
            if files is None:
                break
            for path, content in files.items():
                entry = tarfile.TarInfo(f"{job.__name__}/{step}/{path}")
                entry.size, entry.mtime = len(content), int(time.time())
                archive.addfile(entry, io.BytesIO(content))


def main(output: str) -> None:
    program = find_minio() or sys.exit("MinIO is missing; run `make tools`")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(output, "w:gz") as archive:
        minio = Minio(program, Path(folder))
        try:
            write_archive(minio, archive)
        finally:
            minio.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])

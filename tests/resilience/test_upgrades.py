"""Roots that the first release left when it was killed in the middle of a job.

`migrations/formats/make_interrupted.py` has what each root held and what its job was. A step is a
commit or a delete, and the server was killed right after it.
"""

import tarfile

import lance
import pytest

from support import s3
from support.data import ids, rows
from support.outcomes import stored_ids
from support.process import REPOSITORY, wait_until
from support.roots import Directory, files_holding
from support.settled import assert_no_findings, has_task

ARCHIVE = REPOSITORY / "migrations" / "formats" / "1-interrupted.tar.gz"


def extract(job, folder):
    """The folder of each kill in a job, which is named after the step."""
    with tarfile.open(ARCHIVE) as archive:
        members = [it for it in archive if it.name.startswith(f"{job}/")]
        archive.extractall(folder, members, filter="data")
    return sorted((folder / job).iterdir(), key=lambda kill: int(kill.name))


def upload(directory, bucket):
    client, (name, prefix) = s3.client(bucket.storage_options), s3.split(bucket.uri)
    for path in directory.files():
        content = (directory.path / path).read_bytes()
        client.put_object(Bucket=name, Key=f"{prefix}/{path}", Body=content)
    return bucket


def wait_for_task(api, root):
    wait_until(lambda: not has_task(api, root, "t"), "the namespace's task is finished")


def wait_for_job(api, kill):
    path = f"/v1/transaction/{(kill / 'job').read_text()}/describe"
    wait_until(
        lambda: api.call("POST", path, {})["status"] not in {"Queued", "Running"}, "the job ends"
    )
    found = api.call("POST", path, {})
    assert (found["status"], found["properties"]["attempts"]) == ("Succeeded", "2"), found


def check_drop(api, root, kill):
    # The first step only records that the folder is to be deleted.
    if kill.name == "1":
        assert stored_ids(api, "t") == [1]
        api.table("t", "drop")
    assert api.tables() == ["kept"]
    wait_until(lambda: not any("t.lance" in it.split("/") for it in root.files()), "its files go")
    api.create("t", rows([3]))
    assert (stored_ids(api, "t"), stored_ids(api, "kept")) == ([3], [2])


def check_erase(api, root, kill):
    wait_for_task(api, root)
    assert ids(api.query("t")) == ids(api.query("t", filter="agent = 'x'")) == [1]
    wait_until(lambda: not files_holding(root, "erased-agent"), "no file holds the rows")


def check_repartition(api, root, kill):
    assert ids(api.query("t")) == [0, 1, 2]
    wait_for_task(api, root)
    assert {found["spec_id"] for found in api.partitions("t")} == {2}
    assert [stored_ids(api, f"t$tenant={tenant}") for tenant in "ab"] == [[0, 2], [1]]


def check_schema_change(api, root, kill):
    wait_for_task(api, root)
    api.insert("t", rows([2], "a").append_column("n", [[7]]))
    assert api.query("t").sort_by("id")["n"].to_pylist() == [1, 2, 7]


def check_backfill(api, root, kill):
    wait_for_job(api, kill)
    assert api.query("t").sort_by("id")["twice"].to_pylist() == [2, 4]


def check_view_refresh(api, root, kill):
    wait_for_job(api, kill)
    assert stored_ids(api, "t") == [1, 2]


def check_atomic_write(api, root, kill):
    # The last step publishes the write.
    expected = [0, 1, 9] if kill.name == "6" else [9]
    assert ids(api.query("t")) == expected
    api.insert("t", rows([10], "a"))
    api.insert("t", rows([11], "b"))
    assert ids(api.query("t")) == [*expected, 10, 11]


def check_batch(api, root, kill):
    def has_record():
        manifest = lance.dataset(f"{root.uri}/__manifest", storage_options=root.storage_options)
        return manifest.metadata["pennon.batches"] != "{}"

    # The fourth step decides the batch.
    is_committed = int(kill.name) >= 4
    wait_until(lambda: not has_record(), "the batch is settled")
    assert api.tables() == (["a", "b", "new"] if is_committed else ["a", "b"])
    assert (1 not in api.versions("a")) == is_committed
    if is_committed:
        api.insert("new", rows([1]))
    for name in "ab":
        table = f"{root.uri}/{name}.lance"
        lance.write_dataset(rows([9]), table, mode="append", storage_options=root.storage_options)
        assert stored_ids(api, name) == ([1, 2, 9] if is_committed else [1, 9])


CHECKS = {
    "drop": check_drop,
    "erase": check_erase,
    "repartition": check_repartition,
    "schema_change": check_schema_change,
    "backfill": check_backfill,
    "view_refresh": check_view_refresh,
    "atomic_write": check_atomic_write,
    "batch": check_batch,
}
# A queued job knows its table by the path in the bucket, and a batch its versions by their ETags.
NEEDS_BUCKET = {"backfill", "view_refresh", "batch"}


@pytest.mark.parametrize("job", CHECKS)
def test_an_interrupted_job_of_the_first_release_is_finished(serve, tmp_path, request, job):
    for kill in extract(job, tmp_path):
        print(f"killed after step {kill.name}")
        root = Directory(kill / "root")
        if job in NEEDS_BUCKET:
            root = upload(root, request.getfixturevalue("minio").new_root())
        with serve(root) as server:
            CHECKS[job](server.admin, root, kill)
        assert_no_findings(root)

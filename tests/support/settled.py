"""Whether a root has come to rest, with no work left open and no damage."""

import lance

from support.api import Api
from support.roots import Root
from support.server import pennon


def has_task(api: Api, root: Root, namespace: str) -> bool:
    """Whether a partitioned namespace has an unfinished erasure, repartition or schema change."""
    folder = api.namespace(namespace, "describe")["properties"]["pennon.mount"]
    uri = f"{root.uri}/{folder}/__manifest"
    return "pennon.task" in lance.dataset(uri, storage_options=root.storage_options).metadata


def has_system_job(root: Root) -> bool:
    """Whether a request has left work to the runners. Sweeps and the walk wait for their time, and
    stay."""
    uri = f"{root.uri}/_pennon/jobs/__manifest"
    records = lance.dataset(uri, storage_options=root.storage_options).to_table(["object_id"])
    ids = records["object_id"].to_pylist()
    return any(
        id.startswith("system$") and not id.startswith(("system$sweep-", "system$walk"))
        for id in ids
    )


def assert_no_findings(root: Root, but: str | None = None) -> None:
    """`but` is a kind of problem that may be found."""
    done = pennon("check", *root.flags)
    findings = done.stdout.splitlines()[1:]
    if but and findings and all(line.startswith(but) for line in findings):
        return
    assert done.returncode == 0, done.stdout + done.stderr

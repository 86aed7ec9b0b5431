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


def assert_no_findings(root: Root) -> None:
    done = pennon("check", *root.flags)
    assert done.returncode == 0, done.stdout + done.stderr

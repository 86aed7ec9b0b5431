"""The files of a table, and manifests staged among them as a client would stage them."""

import uuid

from support import s3
from support.api import Api, Id, Json
from support.data import rows


def manifest_name(version: int) -> str:
    return f"_versions/{2**64 - 1 - version:020}.manifest"


class Files:
    """The files of a table, through the credentials that `api` gets for it."""

    def __init__(self, api: Api, id: Id) -> None:
        described = api.table(id, "describe")
        self.client = s3.client(described["storage_options"])
        self.bucket, self.prefix = s3.split(described["location"])

    def paths(self, folder: str) -> list[str]:
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{self.prefix}/{folder}")
        return [it["Key"].removeprefix(f"{self.prefix}/") for it in listed.get("Contents", [])]

    def read(self, path: str) -> bytes:
        found = self.client.get_object(Bucket=self.bucket, Key=f"{self.prefix}/{path}")
        return bytes(found["Body"].read())

    def write(self, path: str, content: bytes) -> str:
        self.client.put_object(Bucket=self.bucket, Key=f"{self.prefix}/{path}", Body=content)
        return f"{self.prefix}/{path}"

    def delete(self, path: str) -> None:
        self.client.delete_object(Bucket=self.bucket, Key=f"{self.prefix}/{path}")

    def stage(self, version: int, content: bytes) -> str:
        return self.write(f"{manifest_name(version)}-{uuid.uuid4()}", content)


def stage_row(api: Api, id: str, row: int, branch: str | None = None) -> Json:
    """Gives the request that publishes the next version, which has one more row."""
    version = api.insert(id, rows([row]), branch=branch)["version"]
    files, name = Files(api, id), (f"tree/{branch}/" if branch else "") + manifest_name(version)
    path = files.write(f"{name}-{uuid.uuid4()}", files.read(name))
    ranges = [{"start_version": version, "end_version": -1}]
    api.table(id, "version/delete", ranges=ranges, branch=branch)
    return {"id": id.split("$"), "version": version, "manifest_path": path, "branch": branch}

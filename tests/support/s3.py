"""boto3 on the storage options that Lance takes and Pennon vends."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from types_boto3_s3 import S3Client


def client(options: Mapping[str, str]) -> S3Client:
    made = boto3.client(
        "s3",
        endpoint_url=options["aws_endpoint"],
        region_name=options["aws_region"],
        aws_access_key_id=options["aws_access_key_id"],
        aws_secret_access_key=options["aws_secret_access_key"],
        aws_session_token=options.get("aws_session_token"),
        config=Config(s3={"addressing_style": "path"}, retries={"total_max_attempts": 1}),
    )
    # MinIO may close a connection on which it has refused a request, and nothing is tried twice.
    made.meta.events.register(
        "after-call", lambda parsed, **_: made.close() if "Error" in parsed else None
    )
    return made


def split(uri: str) -> tuple[str, str]:
    """The bucket and the key of an s3:// URI."""
    assert uri.startswith("s3://"), uri
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key.rstrip("/")


def keys(s3: S3Client, location: str) -> list[str]:
    bucket, prefix = split(location)
    listed = s3.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")
    return [entry["Key"] for entry in listed.get("Contents", [])]


@contextmanager
def forbidden() -> Iterator[None]:
    """Expects storage to answer the block's request with 403."""
    with pytest.raises(ClientError) as caught:
        yield
    assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] == 403, caught.value

"""Two tenants share one namespace, and each one's credentials reach only its own partition.

Run it with `make demo`. It uses the pennon binary named by PENNON_BIN, and a temporary directory.
"""

import base64
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import boto3
import lance_namespace
import lancedb
import pyarrow as pa
from botocore.config import Config
from botocore.exceptions import ClientError
from lance_namespace import DescribeTableRequest, PermissionDeniedError

PENNON = os.environ.get("PENNON_BIN", "pennon")

# A vector says how much a note is about billing, shipping and logins.
SCHEMA = pa.schema(
    [("tenant", pa.string()), ("text", pa.string()), ("vector", pa.list_(pa.float32(), 3))]
)
NOTES = [
    ("acme", "Invoices go out on the first of the month", [0.9, 0.1, 0.0]),
    ("acme", "Anvils ship by freight", [0.1, 0.9, 0.0]),
    ("acme", "Passwords expire after a year", [0.0, 0.0, 1.0]),
    ("globex", "The secret discount is 40%", [1.0, 0.0, 0.0]),
    ("globex", "The warehouse closes at six", [0.0, 1.0, 0.0]),
]
NEW_NOTE = ("acme", "Refunds take five days", [0.8, 0.2, 0.0])
BILLING = [1.0, 0.0, 0.0]


def step(title: str) -> None:
    print(f"\n{title}")


def as_table(notes: list[tuple[str, str, list[float]]]) -> pa.Table:
    return pa.table(list(zip(*notes, strict=True)), schema=SCHEMA)


def properties(url: str, key: str) -> dict[str, str]:
    return {"uri": url, "headers.x-api-key": key}


@contextmanager
def serve(root: str, admin_key: str) -> Iterator[str]:
    """Runs a server on a free port, and gives its URL."""
    command = [PENNON, "serve", "--root", root, "--listen", "127.0.0.1:0"]
    command += ["--log", "error", "--audit-log", "off"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PENNON_")}
    env["PENNON_ADMIN_KEY"] = admin_key
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            announcement = next(iter(server.stdout or []), "")
            if not announcement.startswith("listening on "):
                sys.exit("The server did not start.")
            yield announcement.split()[-1]
        finally:
            server.terminate()


def load(url: str, admin_key: str) -> None:
    admin = lance_namespace.connect("rest", properties(url, admin_key))
    layout = {
        "arrow_schema": base64.b64encode(SCHEMA.serialize()).decode(),
        "partition_by": "tenant",
    }
    admin.create_namespace(
        lance_namespace.CreateNamespaceRequest(id=["contexts"], properties=layout)
    )
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, SCHEMA) as writer:
        writer.write_table(as_table(NOTES))
    request = lance_namespace.InsertIntoTableRequest(id=["contexts"])
    admin.insert_into_table(request, stream.getvalue().to_pybytes())

    for name in admin.list_tables(lance_namespace.ListTablesRequest(id=["contexts"])).tables:
        counted = admin.count_table_rows(
            lance_namespace.CountTableRowsRequest(id=["contexts", name])
        )
        print(f"   {name:<14} {counted.count} rows")


def make_key(url: str, admin_key: str, tenant: str) -> str:
    arguments = ["keys", "create", tenant, "--namespace", "contexts"]
    arguments += ["--selector", f"tenant={tenant}", "--role", "writer"]
    print("   $ pennon", *arguments)
    env = os.environ | {"PENNON_URL": url, "PENNON_API_KEY": admin_key}
    return subprocess.check_output([PENNON, *arguments], env=env, text=True).strip()


def search(url: str, key: str) -> None:
    db = lancedb.connect_namespace("rest", properties(url, key))
    table = db.open_table("contexts")  # The key says which partition that is.
    table.add(as_table([NEW_NOTE]))
    for hit in table.search(BILLING).limit(3).to_list():
        print(f"   {hit['_distance']:.2f}  {hit['tenant']}  {hit['text']}")


def describe(url: str, key: str, tenant: str) -> Any:
    catalog = lance_namespace.connect("rest", properties(url, key))
    return catalog.describe_table(DescribeTableRequest(id=["contexts", f"tenant={tenant}"]))


def storage(described: Any) -> tuple[Any, str, str]:
    """An S3 client with the vended credentials, and the bucket and prefix they were vended for."""
    options = described.storage_options
    client = boto3.client(
        "s3",
        endpoint_url=options["aws_endpoint"],
        region_name=options["aws_region"],
        aws_access_key_id=options["aws_access_key_id"],
        aws_secret_access_key=options["aws_secret_access_key"],
        aws_session_token=options["aws_session_token"],
        config=Config(s3={"addressing_style": "path"}),
    )
    bucket, prefix = described.location.removeprefix("s3://").split("/", 1)
    return client, bucket, f"{prefix}/"


def attempt(what: str, action: Callable[[], object], expected: str) -> None:
    try:
        action()
        outcome, reason = "allowed", ""
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 403:
            raise
        outcome, reason = "refused", f" (403 {error.response['Error']['Code']})"
    except PermissionDeniedError:
        outcome, reason = "refused", " (403 PermissionDenied)"
    print(f"   {what:<38} {outcome}{reason}")
    if outcome != expected:
        sys.exit(f"That should have been {expected}.")


def show_isolation(url: str, acme_key: str, admin_key: str) -> None:
    acme, bucket, own = storage(describe(url, acme_key, "acme"))
    own_file = acme.list_objects_v2(Bucket=bucket, Prefix=f"{own}data/")["Contents"][0]["Key"]
    # The administrator looks up a real file of globex, so that acme need not guess its name.
    globex, _, other = storage(describe(url, admin_key, "globex"))
    file = globex.list_objects_v2(Bucket=bucket, Prefix=f"{other}data/")["Contents"][0]["Key"]

    attempt("read its own file", lambda: acme.get_object(Bucket=bucket, Key=own_file), "allowed")
    forbidden: dict[str, Callable[[], object]] = {
        "read a file of globex": lambda: acme.get_object(Bucket=bucket, Key=file),
        "list the files of globex": lambda: acme.list_objects_v2(Bucket=bucket, Prefix=other),
        "overwrite a file of globex": lambda: acme.put_object(Bucket=bucket, Key=file, Body=b""),
        "ask Pennon for globex's credentials": lambda: describe(url, acme_key, "globex"),
    }
    for what, action in forbidden.items():
        attempt(what, action, "refused")


def main() -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    admin_key = secrets.token_urlsafe(24)
    with tempfile.TemporaryDirectory(prefix="pennon-") as root, serve(root, admin_key) as url:
        print(f"Pennon serves {root} at {url}")

        step('1. One insert into "contexts", partitioned by tenant, makes a dataset for each:')
        load(url, admin_key)

        step("2. The administrator makes a key for acme:")
        acme_key = make_key(url, admin_key, "acme")

        step("3. With that key, stock LanceDB adds a note and searches for notes on billing:")
        search(url, acme_key)

        step("4. LanceDB went straight to storage. With the same credentials, acme tries to:")
        show_isolation(url, acme_key, admin_key)

    print("\nThe server is stopped and its directory removed. The code is in examples/demo.py.")


if __name__ == "__main__":
    main()

"""The gateway's S3 protocol, over a directory and over a MinIO bucket."""

import base64
import hashlib
import json
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import quote, urlsplit

import lance
import pyarrow as pa
import pytest
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from support import clients, process, s3
from support.data import ids, rows, unique
from support.roots import Bucket, Directory, files_of
from support.server import Server

MIB = 1 << 20


class Signer(S3SigV4Auth):
    """Signs the path exactly as it is written, and whatever payload hash it is given."""

    def payload(self, request):
        return request.context["hash"]


class Table:
    """A declared table, and boto3 with its credentials. Names are relative to its location."""

    def __init__(self, api, name=None):
        self.name = name or unique("t")
        reply = api.table(self.name, "describe" if name else "declare")
        self.location, self.options = reply["location"], reply["storage_options"]
        self.bucket, self.prefix = s3.split(self.location)
        self.s3 = s3.client(self.options)

    def at(self, name):
        return {"Bucket": self.bucket, "Key": f"{self.prefix}/{name}"}

    def put(self, name, body=b"", **more):
        return self.s3.put_object(**self.at(name), Body=body, **more)

    def get(self, name, **more):
        return self.s3.get_object(**self.at(name), **more)["Body"].read()

    def listed(self, prefix, **more):
        pages = self.s3.get_paginator("list_objects_v2")
        names = []
        for page in pages.paginate(Bucket=self.bucket, Prefix=f"{self.prefix}/{prefix}", **more):
            files = [entry["Key"] for entry in page.get("Contents", [])]
            assert files == sorted(files)
            names += sorted(files + [entry["Prefix"] for entry in page.get("CommonPrefixes", [])])
        return [name.removeprefix(f"{self.prefix}/") for name in names]

    def start(self, name):
        upload = self.s3.create_multipart_upload(**self.at(name))
        return self.at(name) | {"UploadId": upload["UploadId"]}

    def part(self, upload, number, body):
        etag = self.s3.upload_part(**upload, PartNumber=number, Body=body)["ETag"]
        return {"PartNumber": number, "ETag": etag}

    def finish(self, upload, *parts):
        return self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

    def send(self, method, tail, body=b"", headers=None, hash="UNSIGNED-PAYLOAD", secret=None):
        """A signed request for `tail`, which follows the table's prefix with no normalizing."""
        path = f"/{self.bucket}/{quote(self.prefix)}{tail}"
        request = AWSRequest(method, self.options["aws_endpoint"] + path, headers)
        request.context["hash"] = hash
        secret = secret or self.options["aws_secret_access_key"]
        Signer(Credentials(self.options["aws_access_key_id"], secret), "s3", "us-east-1").add_auth(
            request
        )
        endpoint = urlsplit(self.options["aws_endpoint"])
        with urllib3.HTTPConnectionPool(endpoint.hostname, endpoint.port, retries=False) as pool:
            return pool.urlopen(method, path, body, dict(request.headers))


@contextmanager
def fails(status, code=None):
    with pytest.raises(ClientError) as caught:
        yield
    reply = caught.value.response
    assert reply["ResponseMetadata"]["HTTPStatusCode"] == status, reply
    assert code in (None, reply["Error"]["Code"]), reply


def staged(root):
    return [path for path in root.files() if path.startswith("_pennon/uploads/")]


@pytest.fixture(scope="module", params=["directory", "bucket"])
def gateway(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    local = request.param == "directory"
    root = Directory(folder / "root") if local else request.getfixturevalue("minio").new_root()
    with Server.on(root, folder, "--vending", "gateway") as running:
        yield running


@pytest.fixture
def table(gateway):
    return Table(gateway.admin)


def test_etags_agree_between_put_copy_head_get_and_list(table):
    put = table.put("d/a", b"hello")["ETag"]
    copied = table.s3.copy_object(**table.at("d/b"), CopySource=table.at("d/a"))
    listed = table.s3.list_objects_v2(Bucket=table.bucket, Prefix=f"{table.prefix}/d/")["Contents"]
    for name, etag, entry in zip(
        ["d/a", "d/b"], [put, copied["CopyObjectResult"]["ETag"]], listed, strict=True
    ):
        head, got = table.s3.head_object(**table.at(name)), table.s3.get_object(**table.at(name))
        assert etag == head["ETag"] == got["ETag"] == entry["ETag"]
        assert head["ContentLength"] == entry["Size"] == 5
        assert got["Body"].read() == b"hello"


@pytest.mark.parametrize("name", ["a b+c", "100%", "%2e%2e/x", "a#b?c&d=<e>", "$é/日本", "..a"])
def test_odd_keys_are_stored_under_their_own_names(gateway, table, name):
    table.put(f"d/{name}", b"x")
    assert table.get(f"d/{name}") == b"x"
    assert table.listed("d/") == [f"d/{name}"]
    assert f"d/{name}" in files_of(gateway.root, table.location)


def test_ranges_are_clamped_and_one_beyond_the_end_is_refused(table):
    data = random.Random(1).randbytes(600_000)
    table.put("f", data)
    size = len(data)
    for asked, start, end in [
        ("0-0", 0, 1),
        ("1000-599000", 1000, 599_001),
        ("599990-", 599_990, size),
        ("599990-9999999", 599_990, size),
        ("-7", size - 7, size),
        ("-9999999", 0, size),
    ]:
        reply = table.s3.get_object(**table.at("f"), Range=f"bytes={asked}")
        assert reply["ContentRange"] == f"bytes {start}-{end - 1}/{size}"
        assert reply["Body"].read() == data[start:end]
    for asked in [f"{size}-", "-0"]:
        with fails(416, "InvalidRange"):
            table.get("f", Range=f"bytes={asked}")
    table.put("empty")
    assert table.get("empty") == table.get("empty", Range="bytes=-7") == b""


def test_a_folder_or_a_path_through_a_file_is_a_missing_key(table):
    table.put("d/f", b"x")
    for name in ["nothing", "d", "d/f/below"]:
        with fails(404, "NoSuchKey"):
            table.get(name)
        with fails(404, "NoSuchKey"):
            table.get(name, Range="bytes=0-1")
        with fails(404):
            table.s3.head_object(**table.at(name))
        assert table.listed(f"{name}/x/") == []
        table.s3.delete_object(**table.at(name))
    assert table.get("d/f") == b"x"


def test_conditional_reads(table):
    etag = table.put("f", b"x")["ETag"]
    modified = table.s3.head_object(**table.at("f"))["LastModified"]
    earlier = modified - timedelta(seconds=5)
    for holds in [
        {"IfMatch": etag},
        {"IfNoneMatch": '"other"'},
        {"IfModifiedSince": earlier},
        {"IfUnmodifiedSince": modified},
    ]:
        assert table.get("f", **holds) == b"x"
    for status, condition in [
        (412, {"IfMatch": '"other"'}),
        (412, {"IfUnmodifiedSince": earlier}),
        (304, {"IfNoneMatch": etag}),
        (304, {"IfModifiedSince": modified}),
    ]:
        with fails(status):
            table.get("f", **condition)
        with fails(status):
            table.s3.head_object(**table.at("f"), **condition)


def test_exactly_one_of_many_conditional_puts_wins(table):
    def put(number):
        # MinIO may reset a connection after a refusal. That is a 503 here, which clients repeat.
        for _ in range(5):
            status = table.send("PUT", "/f", b"%d" % number, {"If-None-Match": "*"}).status
            if status != 503:
                break
        return status

    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(put, range(8)))
    assert sorted(statuses) == [200] + [412] * 7
    assert table.get("f") == b"%d" % statuses.index(200)


def test_a_put_if_match_is_honoured_or_refused_but_never_ignored(gateway, table):
    etag = table.put("f", b"old")["ETag"]
    on_bucket = isinstance(gateway.root, Bucket)
    with fails(412 if on_bucket else 501):
        table.put("f", b"new", IfMatch='"other"')
    assert table.get("f") == b"old"
    if on_bucket:
        table.put("f", b"new", IfMatch=etag)
        assert table.get("f") == b"new"


def test_copies_honour_conditions_and_leave_no_other_file(gateway, table):
    before = files_of(gateway.root, table.location)
    table.put("a", b"x")
    for target in ["b", "b", "a"]:
        table.s3.copy_object(**table.at(target), CopySource=table.at("a"))
    if_absent = {"x-amz-copy-source": f"{table.bucket}/{table.prefix}/a", "If-None-Match": "*"}
    assert [table.send("PUT", "/c", headers=if_absent).status for _ in range(2)] == [200, 412]
    with fails(412):
        table.s3.copy_object(**table.at("d"), CopySource=table.at("a"), CopySourceIfMatch='"no"')
    with fails(404, "NoSuchKey"):
        table.s3.copy_object(**table.at("d"), CopySource=table.at("nothing"))
    assert files_of(gateway.root, table.location) == sorted([*before, "a", "b", "c"])
    assert table.get("a") == table.get("b") == table.get("c") == b"x"


@pytest.mark.parametrize("page_size", [1, 2, 1000])
def test_listings_come_in_key_order_at_any_page_size(table, page_size):
    names = ["d/a-1", "d/a.x/1", "d/a/1", "d/a/2/3", "d/a0", "d/b/1", "d/c"]
    for name in [*reversed(names), "d2/x", "d/gone/x"]:
        table.put(name)
    table.s3.delete_object(**table.at("d/gone/x"))
    paged = {"PaginationConfig": {"PageSize": page_size}}
    by_folder = ["d/a-1", "d/a.x/", "d/a/", "d/a0", "d/b/", "d/c"]
    assert table.listed("d/", **paged) == names
    assert table.listed("d/a", **paged) == names[:5]
    assert table.listed("d/", Delimiter="/", **paged) == by_folder
    assert table.listed("d/", StartAfter=f"{table.prefix}/d/a/1", **paged) == names[3:]
    assert table.listed("d/", StartAfter="!", **paged) == names
    assert table.listed("d/", StartAfter="~", **paged) == []


def test_bulk_delete_reports_each_key_and_spares_a_neighbour(gateway, table):
    neighbour = Table(gateway.admin)
    neighbour.put("d/a", b"theirs")
    for name in ["d/a", "d/b", "d/kept"]:
        table.put(name)
    own = [table.at(name)["Key"] for name in ["d/a", "d/b", "d/never"]]
    foreign = [neighbour.at("d/a")["Key"], table.at(f"../{neighbour.name}.lance/d/a")["Key"]]
    objects = [{"Key": key} for key in own + foreign]
    reply = table.s3.delete_objects(Bucket=table.bucket, Delete={"Objects": objects})
    assert [entry["Key"] for entry in reply["Deleted"]] == own
    assert [(e["Key"], e["Code"]) for e in reply["Errors"]] == [
        (k, "AccessDenied") for k in foreign
    ]
    assert table.listed("d/") == ["d/kept"]
    assert neighbour.get("d/a") == b"theirs"


def test_any_replica_takes_any_part_and_the_table_sees_only_the_result(gateway, table, serve):
    replica = serve(gateway.root, "--vending", "gateway")
    other = Table(gateway.admin, table.name)
    other.s3 = s3.client(table.options | {"aws_endpoint": replica.url})
    data = random.Random(2).randbytes(5 * MIB)
    table.put("source", b"0123456789")
    before = files_of(gateway.root, table.location)

    upload = table.start("big")
    copy = {"CopySource": table.at("source"), "CopySourceRange": "bytes=2-4"}
    copied = other.s3.upload_part_copy(**upload, PartNumber=2, **copy)["CopyPartResult"]
    other.part(upload, 1, b"replaced by a retry")
    first = table.part(upload, 1, data)
    assert files_of(gateway.root, table.location) == before

    etag = other.finish(upload, first, {"PartNumber": 2, "ETag": copied["ETag"]})["ETag"]
    assert table.get("big", IfMatch=etag) == data + b"234"
    assert files_of(gateway.root, table.location) == sorted([*before, "big"])
    assert staged(gateway.root) == []


def test_an_upload_belongs_to_one_key_and_ends_when_aborted(gateway, table):
    neighbour, upload = Table(gateway.admin), table.start("f")
    part = table.part(upload, 1, b"x")
    for owner, wrong in [
        (table, upload | table.at("g")),
        (neighbour, upload | neighbour.at("f")),
        (table, upload | {"UploadId": "../keys"}),
    ]:
        with fails(404, "NoSuchUpload"):
            owner.part(wrong, 1, b"y")
        with fails(404, "NoSuchUpload"):
            owner.s3.abort_multipart_upload(**wrong)
    with fails(400, "InvalidPart"):
        table.finish(upload, part | {"ETag": '"3030"'})
    with fails(400, "InvalidPartOrder"):
        table.finish(upload, part | {"PartNumber": 2})
    with fails(400, "InvalidArgument"):
        table.part(upload, 10_001, b"x")
    table.s3.abort_multipart_upload(**upload)
    with fails(404, "NoSuchUpload"):
        table.finish(upload, part)
    assert table.listed("f") == staged(gateway.root) == []


def test_abandoned_uploads_are_cleared_and_open_ones_are_kept(root, serve):
    first = serve(root, "--vending", "gateway")
    table, dropped = Table(first.admin), Table(first.admin)

    def backdated(owner, name, hours):
        """Starts an upload, and renames its folder so that it seems to be this old."""
        upload = owner.start(name)
        owner.part(upload, 1, b"x")
        old = upload["UploadId"]
        new = f"{int((time.time() - hours * 3600) * 1000)}-{old.split('-')[1]}"
        if isinstance(root, Directory):
            (root.path / "_pennon/uploads" / old).rename(root.path / "_pennon/uploads" / new)
        else:
            bucket, prefix = s3.split(root.uri)
            record = {"Bucket": bucket, "Key": f"{prefix}/_pennon/uploads/{old}/upload.json"}
            storage = s3.client(root.storage_options)
            storage.copy_object(
                Bucket=bucket, Key=record["Key"].replace(old, new), CopySource=record
            )
            storage.delete_object(**record)
        return upload | {"UploadId": new}

    abandoned = [backdated(table, "stale", 25), backdated(dropped, "orphan", 2)]
    kept = backdated(table, "slow", 1)
    first.admin.table(dropped.name, "drop")

    serve(root, "--vending", "gateway")
    process.wait_until(
        lambda: {path.split("/")[2] for path in staged(root)} == {kept["UploadId"]},
        "only the open upload is left",
    )
    if isinstance(root, Bucket):
        left = s3.client(root.storage_options).list_multipart_uploads(Bucket=table.bucket)
        # MinIO also lists the uploads that other tests have left in their buckets.
        started = {upload["Key"] for upload in [*abandoned, kept]}
        assert started & {upload["Key"] for upload in left["Uploads"]} == {kept["Key"]}
    table.finish(kept, table.part(kept, 1, b"done"))
    assert table.get("slow") == b"done"


def chunked(data, checksum_of=None, length=None):
    """A body and headers as the AWS SDKs send them over TLS, with the checksum in a trailer."""
    crc = base64.b64encode(zlib.crc32(checksum_of or data).to_bytes(4, "big"))
    body = b"%x\r\n%s\r\n0\r\nx-amz-checksum-crc32:%s\r\n\r\n" % (len(data), data, crc)
    headers = {
        "Content-Encoding": "aws-chunked",
        "x-amz-trailer": "x-amz-checksum-crc32",
        "x-amz-decoded-content-length": str(length or len(data)),
    }
    return {"body": body, "headers": headers, "hash": "STREAMING-UNSIGNED-PAYLOAD-TRAILER"}


def test_a_damaged_body_stores_nothing(gateway, table):
    assert table.send("PUT", "/f", **chunked(b"good")).status == 200
    before = files_of(gateway.root, table.location)
    md5 = base64.b64encode(hashlib.md5(b"other").digest()).decode()
    for damaged in [
        {"body": b"bad", "hash": hashlib.sha256(b"other").hexdigest()},
        {"body": b"bad", "headers": {"Content-MD5": md5}},
        {"body": bytes(9 * MIB), "headers": {"x-amz-checksum-crc32": "AAAAAA=="}},
        chunked(b"bad", checksum_of=b"other"),
        chunked(b"bad", length=4),
    ]:
        assert table.send("PUT", "/f", **damaged).status == 400
    assert table.get("f") == b"good"
    assert files_of(gateway.root, table.location) == before


def test_a_chunk_too_long_to_hold_is_refused(table):
    # The server may hang up while the rest is still being sent.
    with suppress(urllib3.exceptions.ProtocolError):
        assert b"over 16 MiB" in table.send("PUT", "/f", **chunked(bytes(18 * MIB))).data
    assert table.listed("f") == []


def test_a_refused_upload_gets_its_answer_and_keeps_its_connection(table):
    for _ in range(20):
        with fails(403, "AccessDenied"):
            table.put("../f", b"x")
    assert table.send("PUT", "2/f", bytes(8 * MIB)).status == 403


def test_a_put_longer_than_the_buffer_is_stored_whole(table):
    data = random.Random(3).randbytes(17 * MIB)
    assert table.send("PUT", "/f", data).status == 200
    assert table.get("f") == data


def test_a_write_that_outlasts_its_table_brings_nothing_back(gateway, table):
    def slow_body():
        yield b"first"
        gateway.admin.table(table.name, "drop")
        yield b"second"

    assert table.send("PUT", "/f", slow_body(), {"Content-Length": "11"}).status == 403
    assert files_of(gateway.root, table.location) == []


@pytest.mark.parametrize(
    "tail",
    [
        "",
        "/",
        "2/f",
        "//f",
        "/./f",
        "/d/",
        "/../NEIGHBOUR/f",
        "/%2e%2e/NEIGHBOUR/f",
        "/..%2FNEIGHBOUR%2Ff",
        "/..%5CNEIGHBOUR%5Cf",
        "/f%00",
        "/f%231",
    ],
)
def test_a_key_that_is_not_plainly_below_the_table_is_refused(gateway, table, tail):
    neighbour = Table(gateway.admin)
    neighbour.put("f", b"theirs")
    table.put("f", b"ours")
    tail = tail.replace("NEIGHBOUR", neighbour.prefix.rsplit("/", 1)[-1])
    for method in ["GET", "HEAD", "PUT", "DELETE"]:
        assert table.send(method, tail).status == 403, method
    source = {"x-amz-copy-source": f"{table.bucket}/{table.prefix}{tail}"}
    assert table.send("PUT", "/copy", headers=source).status == 403
    assert (table.get("f"), neighbour.get("f")) == (b"ours", b"theirs")


def test_only_a_prefix_below_the_table_can_be_listed(table):
    for prefix in ["", "/", *(table.prefix + tail for tail in ["", "2/", "/..", "/../", "//"])]:
        with fails(403):
            table.s3.list_objects_v2(Bucket=table.bucket, Prefix=prefix)
    with fails(403):
        table.s3.list_objects(Bucket=table.bucket, Prefix=f"{table.prefix}/")
    with fails(403):
        table.s3.list_buckets()


def test_only_a_header_signed_with_the_right_secret_gets_in(table):
    table.put("f", b"private")
    url = table.s3.generate_presigned_url("get_object", table.at("f"))
    form = table.s3.generate_presigned_post(table.bucket, table.at("f")["Key"])
    as_form = {"Content-Type": "Multipart/Form-Data; boundary=x"}
    replies = [
        urllib3.request("GET", url.split("?")[0]),
        urllib3.request("GET", url),
        urllib3.request("POST", form["url"], fields=form["fields"] | {"file": ("f", b"x")}),
        table.send("POST", "/f", b"--x--", as_form),
        table.send("GET", "/f?X-Amz-Signature=0"),
        table.send("GET", "/f", secret="guessed"),
    ]
    assert [reply.status for reply in replies] == [403] * len(replies)
    assert table.get("f") == b"private"


def test_an_edited_access_key_does_not_fit_the_secret(gateway, table):
    neighbour = Table(gateway.admin)
    neighbour.put("f", b"theirs")
    secret = table.options["aws_secret_access_key"]
    reply = neighbour.send("GET", "/f", secret=secret)
    assert (reply.status, b"SignatureDoesNotMatch" in reply.data) == (403, True)


def test_credentials_stop_when_they_expire(directory, serve):
    table = Table(serve(directory, "--credential-ttl", "1s").admin)
    time.sleep(max(0, int(table.options["expires_at_millis"]) / 1000 - time.time()) + 0.01)
    with fails(403, "ExpiredToken"):
        table.put("f")


def test_a_read_only_replica_refuses_credentials_for_writing(gateway, table, serve):
    table.put("f", b"x")
    replica = serve(gateway.root, "--vending", "gateway", "--read-only")
    table.s3 = s3.client(table.options | {"aws_endpoint": replica.url})
    assert table.get("f") == b"x"
    with fails(403):
        table.put("f", b"y")


def test_no_reply_shows_where_or_how_the_server_stores(gateway, table):
    table.put("d/f")
    replies = [
        table.send(method, tail).data.decode()
        for method in ["GET", "PUT", "DELETE"]
        for tail in ["/nothing", "/d", "/d/f/g", f"/{'n' * 300}"]
    ]
    shown = json.dumps([replies, table.location, table.options])
    options = gateway.root.storage_options
    hidden = [options[name] for name in options if name.endswith(("key", "id", "endpoint"))]
    assert [text for text in hidden or [gateway.root.uri] if text in shown] == []


def test_lance_writes_compacts_and_cleans_up_through_the_gateway(gateway):
    name = unique("t")
    blobs = pa.array([random.Random(n).randbytes(MIB) for n in range(7)], pa.large_binary())
    large = rows(range(7)).append_column("blob", blobs)
    clients.write(gateway.admin, name, large, "create")
    dataset = clients.write(gateway.admin, name, large.slice(0, 1), "append")
    dataset.delete("id = 1")
    dataset.tags.create("kept", dataset.version)
    dataset.tags.delete("kept")
    dataset.optimize.compact_files()
    assert dataset.cleanup_old_versions(timedelta(0)).old_versions > 0

    read = clients.dataset(gateway.admin, name).to_table()
    assert ids(read) == [0, 0, 2, 3, 4, 5, 6]
    folder = Table(gateway.admin, name).prefix.rsplit("/", 1)[-1]
    options = gateway.root.storage_options or None
    assert lance.dataset(f"{gateway.root.uri}/{folder}", storage_options=options).to_table() == read
    assert staged(gateway.root) == []


def test_a_clients_own_aws_environment_does_not_redirect_it(gateway, monkeypatch):
    elsewhere = f"{gateway.url}/v1/elsewhere"
    for name, value in {
        "AWS_ACCESS_KEY_ID": "own",
        "AWS_SECRET_ACCESS_KEY": "own",
        "AWS_SESSION_TOKEN": "own",
        "AWS_REGION": "eu-west-3",
        "AWS_ENDPOINT": elsewhere,
        "AWS_ENDPOINT_URL": elsewhere,
        "AWS_ENDPOINT_URL_S3": elsewhere,
        "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true",
        "AWS_SKIP_SIGNATURE": "true",
        "AWS_CONDITIONAL_PUT": "disabled",
    }.items():
        monkeypatch.setenv(name, value)
    name = unique("t")
    clients.write(gateway.admin, name, rows(range(3)), "create")
    assert ids(clients.dataset(gateway.admin, name).to_table()) == [0, 1, 2]

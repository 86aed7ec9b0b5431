"""Vended credentials, from the gateway and from MinIO's STS, reach one table and nothing else."""

import time
from dataclasses import dataclass

import lance
import pytest
from botocore.exceptions import ClientError

from support import clients, codes, s3
from support.api import Api, grant, refused
from support.data import ids, partitioned, rows, rows_of, unique
from support.process import wait_until
from support.s3 import forbidden


@dataclass
class Tenants:
    contexts: str
    writer: Api
    reader: Api


def two_tenants(admin):
    """Partitions for acme (row 0) and globex (row 1), and two keys of acme."""
    contexts = partitioned(admin)
    admin.insert(contexts, rows_of(("acme", "bot"), ("globex", "bot")))
    keys = [admin.with_key(grant(contexts, role, tenant="acme")) for role in ("writer", "reader")]
    return Tenants(contexts, *keys)


@pytest.fixture
def acme(server):
    return two_tenants(server.admin)


def vended(api, id):
    """An S3 client with a table's credentials, and the table's bucket and prefix."""
    described = api.table(id, "describe")
    return s3.client(described["storage_options"]), *s3.split(described["location"])


def assert_out_of_reach(client, bucket, own, key):
    """No way of reading, finding, writing or deleting `key` works with this client."""
    own_file, folder = s3.keys(client, f"s3://{bucket}/{own}")[0], key.rpartition("/")[0]
    at = {"Bucket": bucket, "Key": key}
    for call in [
        lambda: client.get_object(**at),
        lambda: client.head_object(**at),
        lambda: client.list_objects_v2(Bucket=bucket, Prefix=f"{folder}/"),
        lambda: client.copy_object(Bucket=bucket, Key=f"{own}/stolen", CopySource=at),
        lambda: client.copy_object(**at, CopySource={"Bucket": bucket, "Key": own_file}),
        lambda: client.put_object(**at, Body=b"x"),
        lambda: client.put_object(Bucket=bucket, Key=f"{folder}/new", Body=b"x"),
        lambda: client.create_multipart_upload(**at),
        lambda: client.delete_object(**at),
    ]:
        with forbidden():
            call()

    part = {"Bucket": bucket, "Key": f"{own}/stolen"}
    part["UploadId"] = client.create_multipart_upload(**part)["UploadId"]
    with forbidden():
        client.upload_part_copy(**part, PartNumber=1, CopySource=at)
    client.abort_multipart_upload(**part)
    assert_bulk_delete_refused(client, bucket, key)


def assert_bulk_delete_refused(client, bucket, key):
    """Storage may refuse the whole request, or each key of it."""
    try:
        errors = client.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key}]})["Errors"]
    except ClientError as error:
        errors = [error.response["Error"]]
    assert [error["Code"] for error in errors] == ["AccessDenied"]


def test_a_tenant_reads_and_writes_its_partition_with_lancedb(server, acme):
    db = clients.connect(acme.writer)
    table = db.open_table("tenant=acme", namespace_path=[acme.contexts])
    table.add(rows(range(2, 12)))
    assert table.search([3.1, 0]).limit(3).to_arrow()["id"].to_pylist() == [3, 4, 2]
    table.delete("id > 4")
    table.update("id = 4", {"agent": "other"})
    table.optimize()

    assert ids(db.open_table(acme.contexts).to_arrow()) == [0, 2, 3, 4]
    assert server.admin.count(acme.contexts, "agent = 'other'") == 1
    assert server.admin.count(acme.contexts) == 5


def test_a_tenant_reads_and_writes_its_partition_with_pylance(acme):
    partition = f"{acme.contexts}$tenant=acme"
    clients.write(acme.writer, partition, rows([2]), "append")
    assert ids(clients.dataset(acme.reader, partition).to_table()) == [0, 2]
    assert ids(clients.dataset(acme.reader, partition, version=1).to_table()) == [0]


def test_a_new_tenant_creates_its_partition_with_lancedb(server, acme):
    db = clients.connect(server.admin.with_key(grant(acme.contexts, "writer", tenant="initech")))
    table = db.create_table("tenant.initech", rows([7], "initech"), namespace_path=[acme.contexts])
    table.add(rows([8], "initech"))
    assert server.admin.count([acme.contexts, "tenant=initech"]) == 2


def test_credentials_do_not_reach_another_partition(server, acme):
    other = f"{acme.contexts}$tenant=globex"
    with refused(codes.DENIED):
        acme.writer.table(other, "describe")
    owner, bucket, prefix = vended(server.admin, other)
    files = s3.keys(owner, f"s3://{bucket}/{prefix}")

    assert_out_of_reach(*vended(acme.writer, acme.contexts), files[-1])
    options = acme.writer.table(acme.contexts, "describe")["storage_options"]
    with pytest.raises(Exception, match=r"403|AccessDenied"):
        lance.dataset(f"s3://{bucket}/{prefix}", storage_options=options)
    assert s3.keys(owner, f"s3://{bucket}/{prefix}") == files
    assert ids(clients.dataset(server.admin, other).to_table()) == [1]


def test_credentials_do_not_reach_a_prefix_that_starts_like_their_own(server):
    admin, folder, names = server.admin, unique("folder"), [unique("t"), unique("t")]
    for name, place in zip(names, ["t", "t2"], strict=True):
        admin.table(name, "declare", location=f"{folder}/{place}")
        clients.write(admin, name, rows([1]), "overwrite")
    client, bucket, own = vended(admin, names[0])
    sibling = s3.keys(vended(admin, names[1])[0], f"s3://{bucket}/{own}2")[-1]

    assert_out_of_reach(client, bucket, own, sibling)
    for prefix in [own, own.removesuffix("t"), ""]:
        try:
            listed = client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        except ClientError:
            listed = []
        assert all(entry["Key"].startswith(f"{own}/") for entry in listed)
    assert admin.count(names[1], "id = 1") == 1


@pytest.mark.parametrize("place", ["__manifest/", "{mount}/__manifest/", "_pennon/"])
def test_credentials_do_not_reach_the_catalog(server, acme, place):
    client, bucket, own = vended(acme.writer, acme.contexts)
    *root, mount, _ = own.split("/")
    file = max(path for path in server.root.files() if path.startswith(place.format(mount=mount)))
    assert_out_of_reach(client, bucket, own, "/".join([*root, file]))
    assert server.admin.count(acme.contexts) == 2


def test_reader_credentials_cannot_write(server, acme):
    client, bucket, own = vended(acme.reader, acme.contexts)
    files = s3.keys(client, f"s3://{bucket}/{own}")
    old, new = {"Bucket": bucket, "Key": files[-1]}, {"Bucket": bucket, "Key": f"{own}/new"}
    assert client.get_object(**old)["Body"].read()
    for call in [
        lambda: client.put_object(**new, Body=b"x"),
        lambda: client.put_object(**old, Body=b"x"),
        lambda: client.copy_object(**new, CopySource=old),
        lambda: client.create_multipart_upload(**new),
        lambda: client.delete_object(**old),
    ]:
        with forbidden():
            call()
    assert_bulk_delete_refused(client, bucket, files[-1])

    table = clients.connect(acme.reader).open_table(acme.contexts)
    with pytest.raises(Exception, match=r"403|AccessDenied"):
        table.add(rows([2]))
    assert ids(table.to_arrow()) == [0]
    assert s3.keys(client, f"s3://{bucket}/{own}") == files


def test_a_partition_wider_than_the_grant_gets_no_credentials(server):
    admin = server.admin
    name = partitioned(admin, "bucket(tenant, 1) AS shard")
    admin.insert(name, rows_of(("acme", "1"), ("globex", "not a number")))
    acme = admin.with_key(grant(name, "writer", tenant="acme"))

    for id in [name, f"{name}$shard=0"]:
        reply = acme.send("POST", f"/v1/table/{id}/describe", {})
        assert reply.status in (400, 403)
        assert not acme.table(id, "describe", load_detailed_metadata=True).get("storage_options")
    for listed in acme.partitions(name, vend_credentials=True, load_detailed_metadata=True):
        assert not listed.get("storage_options")
        assert listed.get("num_rows") in (None, 1)

    acme.insert(name, rows([2], "acme", "2"))
    assert acme.count(name) == acme.count(name, "tenant = 'globex' OR true") == 2
    # The cast would fail, and print the value, if it ran on the row of globex.
    assert acme.count(name, "CAST(agent AS INT) > 0") == 2


def test_credentials_say_when_they_expire_and_when_to_refresh(acme):
    options = acme.writer.table(acme.contexts, "describe")["storage_options"]
    assert all(isinstance(value, str) for value in options.values())
    left = int(options["expires_at_millis"]) / 1000 - time.time()
    assert 1800 <= left <= 3601
    assert 0 < int(options["refresh_offset_millis"]) / 1000 <= 900


def test_credentials_from_sts_are_reused_for_the_same_table_and_role(sts_server):
    acme = two_tenants(sts_server.admin)
    first, second, reading = (
        api.table(acme.contexts, "describe")["storage_options"]["aws_access_key_id"]
        for api in [acme.writer, acme.writer, acme.reader]
    )
    assert first == second != reading


def test_a_request_may_decline_credentials(server):
    name = unique("t")
    for operation in ["declare", "describe"]:
        reply = server.admin.table(name, operation, vend_credentials=False)
        assert reply["location"]
        assert "aws_secret_access_key" not in (reply.get("storage_options") or {})


def test_vending_none_gives_the_location_alone(serve, bucket):
    described = serve(bucket, "--vending", "none").admin.table("t", "declare")
    assert described["location"] == f"{bucket.uri}/t.lance"
    assert "aws_secret_access_key" not in (described.get("storage_options") or {})


def test_the_server_s_own_secret_is_in_no_reply_or_log(serve, bucket):
    server = serve(bucket, *bucket.sts_flags, "--log", "debug")
    admin = server.admin
    contexts = two_tenants(admin).contexts
    replies = [
        admin.create("t", rows([1])),
        admin.table("u", "declare"),
        admin.table("t", "describe", load_detailed_metadata=True),
        admin.partitions(contexts, vend_credentials=True),
        admin.table("t", "deregister"),
    ]
    server.stop()
    assert bucket.storage_options["aws_secret_access_key"] not in f"{replies}{server.log}"


def test_the_gateway_refuses_a_dropped_partition_at_once(admin):
    acme = two_tenants(admin)
    client, bucket, own = vended(acme.writer, acme.contexts)
    client.put_object(Bucket=bucket, Key=f"{own}/before", Body=b"x")
    admin.table([acme.contexts, "tenant=acme"], "drop")
    with forbidden():
        client.put_object(Bucket=bucket, Key=f"{own}/after", Body=b"x")


def test_revoking_a_key_ends_its_gateway_credentials(admin):
    acme = two_tenants(admin)
    client, bucket, own = vended(acme.writer, acme.contexts)
    assert s3.keys(client, f"s3://{bucket}/{own}")
    admin.call("DELETE", f"/v1/auth/keys/{acme.writer.call('GET', '/v1/auth/whoami')['id']}")

    def is_refused():
        try:
            s3.keys(client, f"s3://{bucket}/{own}")
        except ClientError as error:
            return error.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 403)
        return False

    wait_until(is_refused, "the credentials are refused", seconds=10)

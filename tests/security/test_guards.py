"""Requests that look harmless, and would do great harm if taken at their word."""

import pyarrow as pa
import pytest

from support import codes
from support.api import ApiError, grant, path_id, refused
from support.data import encoded, partition_values, partitioned, rows_of, unique

WIDE = pa.schema({"tenant": pa.string(), "text": pa.string(), "v": pa.list_(pa.float32(), 1536)})
ONE_LONG_TEXT = pa.DictionaryArray.from_arrays(pa.array([0] * 5000, pa.int8()), ["x" * 100_000])


@pytest.mark.parametrize(
    "small",
    [pa.table({"tenant": pa.nulls(7_000_000)}), pa.table({"text": ONE_LONG_TEXT})],
    ids=["nulls", "dictionary"],
)
def test_a_batch_is_measured_as_it_will_be_once_filled_in(admin, small):
    name = partitioned(admin, schema=WIDE)
    with refused(codes.INVALID_INPUT, "--max-batch-bytes"):
        admin.insert(name, small)
    assert admin.partitions(name) == []


def test_a_shared_bucket_shows_no_value_of_a_neighbour(admin):
    name = partitioned(admin, "bucket(tenant, 1) AS shard, agent")
    admin.insert(name, rows_of(("acme", "a"), ("globex", "merger")))
    acme = admin.with_key(grant(name, "reader", tenant="acme"))
    assert (acme.all_tables(), acme.tables(f"{name}$shard=0"), acme.partitions(name)) == (
        [],
        [],
        [],
    )
    with refused(codes.NAMESPACE_NOT_FOUND):
        acme.namespace(f"{name}$agent=merger", "exists")
    assert acme.count(name) == 1


def test_a_drop_takes_no_more_than_it_names(admin):
    name = partitioned(admin, "tenant, agent")
    admin.insert(name, rows_of(("acme", "a"), ("acme", "b")))
    with refused(codes.INVALID_INPUT, "selector", "twice"):
        path = f"/v1/table/{path_id(name)}/drop"
        admin.call("POST", path, {"selector": {"tenant": "acme"}}, selector={"agent": "a"})
    with refused(codes.INVALID_INPUT, "empty"):
        admin.with_key(grant(name, "admin", tenant="acme")).table(name, "drop")
    admin.with_key(grant(name, "admin", tenant="acme", agent="a")).table(name, "drop")
    assert partition_values(admin, name) == [("b", "acme")]


def test_properties_and_grants_are_bounded(admin, ns):
    with refused(codes.INVALID_INPUT, "64 KiB"):
        admin.table(f"{ns}$t", "declare", properties={"note": "x" * 70_000})
    with refused(codes.INVALID_INPUT, "--max-name-bytes"):
        admin.with_key(grant("x" * 70_000, "reader"))


@pytest.mark.parametrize("header", [{"origin": "https://site.example"}, {"host": "site.example"}])
def test_a_web_page_cannot_call_a_server_without_keys(open_server, header):
    api, name = open_server.admin, unique()
    error = ApiError(api.send("POST", f"/v1/namespace/{name}/create", {}, headers=header))
    assert error.code == codes.DENIED
    assert name not in api.namespaces()


def test_a_misspelt_partition_by_makes_no_plain_namespace(admin):
    properties = {"arrow_schema": encoded(WIDE), "partitioned_by": "tenant"}
    with refused(codes.INVALID_INPUT, "partition_by"):
        admin.namespace(unique(), "create", properties=properties)


def test_a_selector_grant_on_a_parent_can_browse_to_its_partitions(admin, ns):
    admin.namespace(f"{ns}$eu", "create")
    admin.insert(partitioned(admin, name=f"{ns}$eu$memory"), rows_of(("acme", "a"), ("b", "a")))
    acme = admin.with_key(grant(ns, "reader", tenant="acme"))
    assert (acme.namespaces(ns), acme.namespaces(f"{ns}$eu")) == (["eu"], ["memory"])
    assert acme.tables(f"{ns}$eu$memory") == ["tenant.acme"]

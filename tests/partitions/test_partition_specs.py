"""Creating a partitioned namespace, its transforms, and how it is stored."""

import json
import re

import lance
import pyarrow as pa
import pytest
from lance_namespace import (
    CreateNamespaceRequest,
    DeclareTableRequest,
    DescribeTableRequest,
    DropNamespaceRequest,
    ListNamespacesRequest,
    ListTablesRequest,
    NamespaceNotEmptyError,
)

from support import clients, codes
from support.api import grant, refused
from support.data import (
    SCHEMA,
    WIDE,
    encoded,
    ids,
    partition_values,
    partitioned,
    rows,
    rows_of,
    unique,
)
from support.process import wait_until
from support.roots import Directory


def column(id, name, type):
    metadata = {"lance:field_id": str(id)}
    return {"name": name, "nullable": True, "type": {"type": type}, "metadata": metadata}


def field(name, source, result, **transform):
    types = {"transform": transform, "result_type": {"type": result}}
    return {"field_id": name, "source_ids": [source]} | types


def spec(*fields):
    return json.dumps({"id": 1, "fields": fields})


JSON_SCHEMA = json.dumps({"fields": [column(0, "id", "int64"), column(1, "tenant", "utf8")]})
BY_TENANT = field("tenant", 1, "utf8", type="identity")


def mount_of(api, namespace):
    """The folder of a partitioned namespace in the root, from the location of a partition."""
    return api.partitions(namespace)[0]["location"].split("/")[-2]


def test_the_spec_s_json_creates_a_partitioned_namespace(admin, ns):
    given = spec(BY_TENANT, field("shard", 0, "int32", type="bucket", num_buckets=10))
    properties = {"schema": JSON_SCHEMA, "partition_spec_v1": given, "owner": "ops"}
    admin.namespace(f"{ns}$p", "create", properties=properties)
    described = admin.namespace(f"{ns}$p", "describe")["properties"]
    assert json.loads(described["partition_spec_v1"]) == json.loads(given)
    assert json.loads(described["schema"])["fields"] == json.loads(JSON_SCHEMA)["fields"]
    assert described["owner"] == "ops"

    admin.insert(f"{ns}$p", pa.table({"id": [1], "tenant": ["acme"]}))
    assert [p["values"] for p in admin.partitions(f"{ns}$p")] == [{"tenant": "acme", "shard": 6}]


def test_partition_by_is_shorthand_for_the_spec(admin):
    contexts = partitioned(admin, "tenant, agent AS bot, bucket(id, 64) AS shard")
    stored = admin.namespace(contexts, "describe")["properties"]["partition_spec_v1"]
    expected = spec(
        BY_TENANT,
        field("bot", 2, "utf8", type="identity"),
        field("shard", 0, "int32", type="bucket", num_buckets=64),
    )
    assert json.loads(stored) == json.loads(expected)


def by(text):
    return {"arrow_schema": encoded(SCHEMA), "partition_by": text}


def by_spec(text):
    return {"schema": JSON_SCHEMA, "partition_spec_v1": text}


@pytest.mark.parametrize(
    ("properties", "named"),
    [
        ({"partition_by": "tenant"}, "schema"),
        ({"partition_by": "tenant", "schema": "{"}, "schema"),
        ({"partition_by": "tenant", "arrow_schema": "bm90IGFycm93"}, "arrow_schema"),
        (by("stranger"), "stranger"),
        (by("tenant, tenant"), "tenant"),
        (by("vector"), "vector"),
        (by("bucket(id, 0) AS shard"), "bucket"),
        (by("bucket(id"), "partition_by"),
        (by("tenant") | {"commit_mode": "sometimes"}, "commit_mode"),
        (by("tenant") | {"partition_spec_v1": spec(BY_TENANT)}, "partition_by"),
        (by_spec("[]"), "partition_spec"),
        (by_spec(spec(field("org", 9, "utf8", type="identity"))), "source_ids"),
        (by_spec(spec(field("tenant", 1, "int32", type="identity"))), "result_type"),
        (by_spec(spec(field("shard", 0, "int32", type="bucket"))), "buckets"),
    ],
)
def test_a_bad_definition_is_named_and_creates_nothing(admin, ns, properties, named):
    with refused(codes.INVALID_INPUT, named):
        admin.namespace(f"{ns}$p", "create", properties=properties)
    assert admin.namespaces(ns) == []


@pytest.mark.parametrize(
    ("type", "value", "expected"),
    [
        (pa.string(), "a", 1009084850),
        (pa.large_string(), "a", 1009084850),
        (pa.binary(), b"a", 1009084850),
        (pa.int64(), 1, 1392991556),
        (pa.int8(), 1, 1392991556),
        (pa.uint32(), 1, 1392991556),
        (pa.date32(), 1, 1392991556),
        (pa.timestamp("us"), 1, 1392991556),
        (pa.timestamp("ns"), 1000, 1392991556),
        # Murmur3 of "foo" is -156908512.
        (pa.string(), "foo", 156908512),
        (pa.string(), None, None),
    ],
    ids=str,
)
def test_bucket_is_the_absolute_murmur3_hash_of_fixed_bytes(admin, type, value, expected):
    data = pa.table({"key": pa.array([value], type)})
    contexts = partitioned(admin, f"bucket(key, {2**31 - 1}) AS shard", data.schema)
    admin.insert(contexts, data)
    assert partition_values(admin, contexts) == [(expected,)]


def test_every_level_of_a_deep_spec_is_a_namespace(admin):
    levels = "abcde"
    data = pa.table({name: [n, n + (name == "e")] for n, name in enumerate(levels)})
    path = [partitioned(admin, ", ".join(levels), data.schema)]
    admin.insert(path, data)
    for n, name in enumerate(levels[:-1]):
        assert (admin.namespaces(path), admin.tables(path)) == ([f"{name}.{n}"], [])
        path.append(f"{name}.{n}")
    assert (admin.namespaces(path), admin.tables(path)) == ([], ["e.4", "e.5"])


def test_a_partitioned_namespace_holds_only_partitions(admin):
    contexts = partitioned(admin)
    for call in [
        lambda: admin.namespace(f"{contexts}$child", "create"),
        lambda: admin.table(f"{contexts}$plain", "declare"),
        lambda: admin.create(f"{contexts}$plain", rows([1])),
    ]:
        with refused(codes.INVALID_INPUT):
            call()
    assert (admin.namespaces(contexts), admin.tables(contexts)) == ([], [])


def test_a_namespace_with_partitions_drops_only_with_cascade(server):
    admin = server.admin
    contexts = partitioned(admin)
    admin.insert(contexts, rows([1]))
    mount = mount_of(admin, contexts)
    with refused(codes.NAMESPACE_NOT_EMPTY):
        admin.namespace(contexts, "drop")
    admin.namespace(contexts, "drop", behavior="Cascade")
    wait_until(
        lambda: not any(path.startswith(f"{mount}/") for path in server.root.files()),
        "the mount's files are gone",
    )
    partitioned(admin, "agent", name=contexts)
    assert admin.count(contexts) == 0


def test_the_manifest_is_as_the_partitioning_spec_says(open_server):
    api = open_server.admin
    contexts = partitioned(api, "tenant, agent")
    api.insert(contexts, rows_of(("acme", "a"), ("acme", "b")))
    manifest = lance.dataset(open_server.root.path / mount_of(api, contexts) / "__manifest")
    assert {"schema", "partition_spec_v1"} <= manifest.metadata.keys()
    stored = [
        (
            re.sub(r"\$[0-9a-z]{16}", "$*", row["object_id"]),
            row["object_type"],
            row["partition_field_tenant"],
            row["partition_field_agent"],
        )
        for row in manifest.to_table().to_pylist()
    ]
    assert sorted(stored) == [
        ("v1", "namespace", None, None),
        ("v1$*", "namespace", "acme", None),
        ("v1$*$*", "namespace", "acme", "a"),
        ("v1$*$*", "namespace", "acme", "b"),
        ("v1$*$*$dataset", "table", "acme", "a"),
        ("v1$*$*$dataset", "table", "acme", "b"),
    ]


def test_stock_clients_read_a_mount_as_a_root_and_cannot_write_it(server):
    admin = server.admin
    contexts = partitioned(admin)
    admin.insert(contexts, rows([1, 2]))
    stock = clients.directory_namespace(server.root, mount_of(admin, contexts))

    assert stock.list_namespaces(ListNamespacesRequest(id=[])).namespaces == ["v1"]
    (name,) = stock.list_namespaces(ListNamespacesRequest(id=["v1"])).namespaces
    assert stock.list_tables(ListTablesRequest(id=["v1", name])).tables == ["dataset"]
    location = stock.describe_table(DescribeTableRequest(id=["v1", name, "dataset"])).location
    dataset = lance.dataset(location, storage_options=server.root.storage_options)
    assert ids(dataset.to_table()) == [1, 2]

    with pytest.raises(Exception, match="feature flag"):
        stock.create_namespace(CreateNamespaceRequest(id=["v1", "intruder"]))
    with pytest.raises(Exception, match="feature flag"):
        stock.declare_table(DeclareTableRequest(id=["v1", "intruder"]))
    assert partition_values(admin, contexts) == [("acme",)]


def test_a_stock_client_cannot_drop_a_mount_as_empty(serve, directory):
    admin = serve(directory).admin
    contexts = partitioned(admin)
    admin.insert(contexts, rows([1]))
    with pytest.raises(NamespaceNotEmptyError):
        clients.directory_namespace(directory).drop_namespace(DropNamespaceRequest(id=[contexts]))
    assert admin.count(contexts) == 1


def test_a_root_that_is_itself_partitioned_is_served(serve, directory):
    first = serve(directory)
    contexts = partitioned(first.admin)
    first.admin.insert(contexts, rows_of(("acme", "a"), ("globex", "a")))
    mount = Directory(directory.path / mount_of(first.admin, contexts))
    first.stop()

    admin = serve(mount).admin
    assert admin.tables() == admin.all_tables() == ["tenant.acme", "tenant.globex"]
    admin.insert("tenant=initech", rows([2], "initech"))
    assert admin.count("") == 3
    acme = admin.with_key(grant("", "writer", tenant="acme"))
    clients.connect(acme).open_table("tenant=acme").add(rows([3]))
    assert ids(clients.dataset(acme, "tenant=acme").to_table()) == [0, 3]
    with refused(codes.DENIED):
        acme.count("tenant=globex")


def test_a_misspelt_partition_by_makes_no_plain_namespace(admin):
    properties = {"arrow_schema": encoded(WIDE), "partitioned_by": "tenant"}
    with refused(codes.INVALID_INPUT, "partition_by"):
        admin.namespace(unique(), "create", properties=properties)

"""Indexes through the generated client, checked with pylance."""

import random

import pyarrow as pa
import pytest

from support import codes
from support.api import refused
from support.generated import rejected
from support.subject import KINDS, Subject

# Lance gives each partition of a PQ index at least 256 rows.
ROWS = 512
SMALL = {"num_partitions": 2, "max_iterations": 2, "sample_rate": 256}
GRAPH = {"m": 8, "ef_construction": 32}
QUANTIZED = {"num_sub_vectors": 2, "num_bits": 4}


def corpus(count=ROWS):
    draw = random.Random(7)
    vectors = [[draw.random() for _ in range(8)] for _ in range(count)]
    return pa.table(
        {
            "id": range(count),
            "tenant": ["acme"] * count,
            "text": [f"note number {n} of many" for n in range(count)],
            "labels": [[f"l{n % 3}"] for n in range(count)],
            "vector": pa.array(vectors, pa.list_(pa.float32(), 8)),
        }
    )


@pytest.fixture(params=KINDS)
def table(admin, request):
    return Subject.create(admin, request.param, corpus())


def stored_types(table):
    return {index.name: index.index_type for index in table.dataset().describe_indices()}


@pytest.mark.parametrize(
    ("index_type", "column", "settings", "stored"),
    [
        ("btree", "id", {}, "BTree"),
        ("BITMAP", "tenant", {}, "Bitmap"),
        ("LABEL_LIST", "labels", {}, "LabelList"),
        ("NGRAM", "text", {}, "NGram"),
        ("ZONEMAP", "id", {}, "ZoneMap"),
        ("BLOOM_FILTER", "id", {}, "BloomFilter"),
        ("FM", "text", {}, "Fm"),
        ("MINHASH_LSH", "text", {}, "MinHashLsh"),
        ("FTS", "text", {"language": "German", "stem": False, "max_token_length": 9}, "Inverted"),
    ],
)
def test_each_scalar_type_is_built(admin, index_type, column, settings, stored):
    table = Subject.create(admin, "table", corpus(20))
    request = {"column": column, "index_type": index_type} | settings
    table.client.create_table_scalar_index(table.id, request)
    assert stored_types(table) == {f"{column}_idx": stored}


@pytest.mark.parametrize(
    ("index_type", "settings"),
    [
        ("IVF_FLAT", {}),
        ("IVF_SQ", {"num_bits": 8}),
        ("IVF_PQ", QUANTIZED),
        ("IVF_RQ", {"num_bits": 1}),
        ("IVF_HNSW_FLAT", GRAPH),
        ("IVF_HNSW_SQ", GRAPH),
        ("IVF_HNSW_PQ", GRAPH | QUANTIZED),
    ],
)
def test_each_vector_type_is_built_and_searched(admin, index_type, settings):
    table = Subject.create(admin, "table", corpus())
    request = {"column": "vector", "index_type": index_type, "distance_type": "cosine"}
    table.client.create_table_index(table.id, request | SMALL | settings)
    stats = table.dataset().stats.index_stats("vector_idx")
    assert (stats["index_type"], stats["indices"][0]["num_partitions"]) == (index_type, 2)
    reply = table.client.describe_table_index_stats(table.id, "vector_idx", {})
    assert (reply.index_type, reply.distance_type) == (index_type, "cosine")

    search = {"k": 1, "nprobes": 2, "refine_factor": 50, "ef": 100}
    found = 0
    for row in range(8):
        search["vector"] = {"single_vector": corpus()["vector"][row].as_py()}
        found += table.query(**search)["id"].to_pylist() == [row]
    # Training takes no seed, and a graph can leave a row out of reach.
    assert found >= 4
    assert "ANNSubIndex" in table.client.analyze_table_query_plan(table.id, search)
    flat = search | {"bypass_vector_index": True}
    assert "ANNSubIndex" not in table.client.explain_table_query_plan(table.id, {"query": flat})


def test_fast_search_sees_only_indexed_rows(table):
    table.client.create_table_index(table.id, {"column": "vector", "index_type": "IVF_FLAT"})
    table.api.insert(table.id, corpus(1))
    search = {"k": 1000, "vector": {"single_vector": [0] * 8}}
    assert table.query(**search).num_rows == ROWS + 1
    assert table.query(**search, fast_search=True).num_rows == ROWS


def test_indexes_are_listed_described_and_dropped(table):
    client, id = table.client, table.id
    client.create_table_index(id, {"column": "id", "index_type": "BTREE", "name": "by id"})
    client.create_table_index(id, {"column": "text", "index_type": "FTS"})
    table.api.insert(id, corpus(2))

    first = client.list_table_indices(id, {"limit": 1})
    second = client.list_table_indices(id, {"page_token": first.page_token})
    listed = [(index.index_name, index.columns) for index in first.indexes + second.indexes]
    assert listed == [("by id", ["id"]), ("text_idx", ["text"])]
    assert client.list_table_indices(id, {"version": 1}).indexes == []
    stats = client.describe_table_index_stats(id, "by id", {})
    assert (stats.num_indexed_rows, stats.num_unindexed_rows, stats.num_indices) == (ROWS, 2, 1)

    client.drop_table_index(id, "by id")
    assert stored_types(table) == {"text_idx": "Inverted"}
    with rejected(codes.INDEX_NOT_FOUND):
        client.drop_table_index(id, "by id")
    with rejected(codes.INDEX_NOT_FOUND):
        client.describe_table_index_stats(id, "by id", {})
    with rejected(codes.VERSION_NOT_FOUND):
        client.list_table_indices(id, {"version": 99})


def test_an_index_is_replaced_only_on_request(table):
    table.client.create_table_index(table.id, {"column": "id", "index_type": "BTREE"})
    with rejected(codes.INDEX_EXISTS, "id_idx"):
        table.client.create_table_index(table.id, {"column": "id", "index_type": "BITMAP"})
    table.api.table(table.id, "create_index", column="id", index_type="BITMAP", replace=True)
    assert stored_types(table) == {"id_idx": "Bitmap"}


def test_a_bad_index_is_refused_with_its_cause(table):
    for request, code, word in [
        ({"column": "nope", "index_type": "BTREE"}, codes.COLUMN_NOT_FOUND, "nope"),
        ({"column": "id", "index_type": "HASH"}, codes.INVALID_INPUT, "BTREE"),
        ({"column": "id", "index_type": "BTREE", "m": 4}, codes.INVALID_INPUT, '"m"'),
        ({"column": "id", "index_type": "IVF_PQ"}, codes.INVALID_INPUT, "id"),
        ({"column": "id", "index_type": "FTS"}, codes.INVALID_INPUT, "Utf8"),
        (
            {"column": "vector", "index_type": "IVF_PQ", "num_sub_vectors": 3},
            codes.INVALID_INPUT,
            "divide",
        ),
        (
            {"column": "text", "index_type": "FTS", "language": "Elvish"},
            codes.INVALID_INPUT,
            "Elvish",
        ),
    ]:
        with rejected(code, word):
            table.client.create_table_index(table.id, request)
    with rejected(codes.INVALID_INPUT, "create_index"):
        table.client.create_table_scalar_index(
            table.id, {"column": "vector", "index_type": "IVF_FLAT"}
        )
    with rejected(codes.INVALID_INPUT, "Lance's own"):
        reserved = {"column": "id", "index_type": "BTREE", "name": "__lance_frag_reuse"}
        table.client.create_table_index(table.id, reserved)
    with refused(codes.INVALID_INPUT, "num_workers"):
        table.api.table(table.id, "create_index", column="text", index_type="FTS", num_workers=999)
    assert table.dataset().version == 1

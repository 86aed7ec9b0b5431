"""Queries and writes across partitions."""

import random
import re

import lance
import pyarrow as pa
import pytest

from support import clients, codes
from support.api import grant, refused
from support.data import SCHEMA, ids, partitioned, rows, rows_of
from support.process import wait_until

WORDS = ["red", "fox", "dog", "lazy", "quick", "foxes", "river", "stone", "box"]
NOTES = pa.schema({"id": pa.int64(), "tenant": pa.string(), "text": pa.string()})


def kept(api, id, **query):
    plan = api.table(id, "explain_plan", query={"k": 0} | query)
    return tuple(map(int, re.search(r"kept=(\d+), pruned=(\d+)", plan).groups()))


def test_a_plan_shows_the_partitions_kept_and_pruned(admin):
    name = partitioned(admin, "tenant, bucket(id, 4)")
    admin.insert(name, pa.concat_tables(rows(range(40), tenant) for tenant in "abc"))
    assert kept(admin, name) == (12, 0)
    assert kept(admin, f"{name}$tenant=a") == (4, 8)
    assert kept(admin, name, filter="tenant > 'a' AND id = 7") == (2, 10)
    assert kept(admin, name, filter="tenant IS NULL") == (0, 12)
    assert kept(admin, name, filter="id + 0 = 7") == (12, 0)
    assert len(admin.partitions(name, filter="tenant IN ('a', 'z') AND id = 7")) == 1
    own = admin.with_key(grant(name, "reader", tenant="a"))
    assert kept(own, name, filter="id = 7") == (1, 3)
    assert "output_rows=3" in admin.table(name, "analyze_plan", k=3)


def test_a_pruned_partition_is_not_opened(serve, directory):
    admin = serve(directory, "--no-auth", env={}).admin
    name = partitioned(admin)
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    location = admin.table(f"{name}$tenant=b", "describe")["location"]
    lance.write_dataset(pa.table({"other": [1]}), location, mode="overwrite")
    assert admin.count(name, "tenant = 'a'") == 1
    with refused(codes.INVALID_STATE, "schema of its own"):
        admin.query(name)


def test_scans_page_and_project(admin):
    name = partitioned(admin, "bucket(id, 3)")
    admin.insert(name, rows(range(10)))
    pages = [admin.query(name, k=4, offset=offset) for offset in (0, 4, 8)]
    assert ids(pa.concat_tables(pages)) == list(range(10))
    aliases = {"column_aliases": {"twice": "id * 2"}}
    assert admin.query(name, columns=aliases, filter="id = 4").to_pylist() == [{"twice": 8}]
    assert len(set(admin.query(name, with_row_id=True)["_rowid"].to_pylist())) == 10
    assert admin.query(partitioned(admin), vector=[1, 0]).column_names[-1] == "_distance"
    with refused(codes.COLUMN_NOT_FOUND):
        admin.query(name, vector=[1, 0], columns={"column_names": ["nope"]})
    assert admin.table(name, "stats")["num_rows"] == 10


def test_a_batch_of_vectors_is_searched_one_by_one(admin):
    name = partitioned(admin, "bucket(id, 3)")
    admin.insert(name, rows(range(10)))
    found = admin.query(name, k=2, vector={"multi_vector": [[0.1, 0], [8.9, 0]]})
    assert found.select(["query_index", "id"]).to_pydict() == {
        "query_index": [0, 0, 1, 1],
        "id": [0, 1, 9, 8],
    }


def match(terms, **more):
    return {"match": {"column": "text", "terms": terms} | more}


TEXT_QUERIES = [
    match("red fox"),
    match("lazy dog", operator="And", boost=2),
    match("fix", fuzziness=1),
    {"phrase": {"column": "text", "terms": "quick fox"}},
    {"boolean": {"must": [match("fox")], "should": [match("red")], "must_not": [match("dog")]}},
    {"boost": {"positive": match("fox"), "negative": match("river"), "negative_boost": 0.5}},
]


@pytest.mark.parametrize("query", TEXT_QUERIES, ids=str)
def test_text_is_scored_as_in_one_table(admin, ns, query):
    rng = random.Random(1)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) for _ in range(90)]
    notes = pa.table([range(90), rng.choices("aaaabc", k=90), texts], schema=NOTES)
    index = {"column": "text", "index_type": "FTS", "with_position": True}
    name, plain = partitioned(admin, schema=NOTES), f"{ns}$plain"
    admin.create(plain, notes)
    admin.table(plain, "create_index", **index)
    # The last third stays outside the partitions' indexes.
    admin.insert(name, notes[:60])
    admin.table(name, "create_index", **index)
    admin.insert(name, notes[60:])

    def scores(id, **more):
        found = admin.query(id, full_text_query={"structured_query": {"query": query}}, **more)
        assert found["_score"].to_pylist() == sorted(found["_score"].to_pylist(), reverse=True)
        return dict(zip(found["id"].to_pylist(), found["_score"].to_pylist(), strict=True))

    expected = scores(plain, k=90)
    assert len(expected) > 3
    assert scores(name, k=90) == pytest.approx(expected, rel=1e-4)
    best = sorted(expected.values(), reverse=True)[:3]
    assert list(scores(name, k=3).values()) == pytest.approx(best, rel=1e-4)
    only_b = {"k": 90, "filter": "tenant = 'b'", "prefilter": True}
    assert scores(name, **only_b) == pytest.approx(scores(plain, **only_b), rel=1e-4)


def test_overwrite_replaces_only_the_selected_rows(admin):
    name = partitioned(admin, "tenant, agent")
    admin.insert(name, rows_of(("a", "x"), ("a", "y"), ("b", "x")))
    admin.insert(f"{name}$tenant=a", rows([7], "a", "z"), mode="overwrite")
    assert ids(admin.query(name)) == [2, 7]


def test_no_change_moves_a_row_and_a_refused_one_changes_nothing(admin):
    name = partitioned(admin)
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    with refused(codes.INVALID_INPUT, "another partition"):
        admin.table(name, "update", updates=[["tenant", "'a'"], ["agent", "'y'"]])
    with refused(codes.INVALID_INPUT, "another partition"):
        admin.merge(name, pa.concat_tables([rows([0], "b"), rows([9], "c")]))
    with refused(codes.INVALID_INPUT):
        admin.table(name, "update", updates=[["id", "1 / (id - 1)"]])
    assert admin.query(name).sort_by("id") == rows_of(("a", "x"), ("b", "x"))
    assert len(admin.partitions(name)) == 2


def test_a_merge_with_some_columns_keeps_the_others(admin):
    name = partitioned(admin)
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    admin.merge(name, pa.table({"id": [1], "agent": ["y"]}))
    assert admin.query(name).sort_by("id") == rows_of(("a", "x"), ("b", "y"))


def test_an_index_reaches_later_partitions_too(admin):
    name = partitioned(admin)
    admin.insert(name, rows_of(("a", "x"), ("b", "x")))
    admin.table(name, "create_index", column="agent", index_type="BTREE")
    admin.table(name, "create_index", column="vector", index_type="IVF_FLAT", distance_type="dot")
    with refused(codes.INDEX_EXISTS):
        admin.table(name, "create_index", column="agent", index_type="BTREE")

    def names(id):
        return {index["index_name"] for index in admin.table(id, "index/list")["indexes"]}

    assert names(f"{name}$tenant=a") == {"agent_idx"}
    admin.insert(name, rows(range(10, 310), "c"))
    wait_until(lambda: len(names(f"{name}$tenant=c")) == 2, "upkeep builds both indexes")
    found = admin.query(name, vector=[1, 0], k=400)
    assert found["id"].to_pylist()[::301] == [309, 0]
    assert admin.table(name, "index/agent_idx/stats")["num_indexed_rows"] == 302
    admin.table(name, "index/agent_idx/drop")
    assert names(name) == names(f"{name}$tenant=c") == {"vector_idx"}


LAYOUTS = {
    "tenant": 2,
    "tenant, bot_id AS agent, source": 8,
    "tenant, bucket(user_id, 64) AS user_bucket": 4,
}


@pytest.mark.parametrize(("by", "partitions"), LAYOUTS.items())
def test_the_recommended_layouts_work_through_lancedb(server, by, partitions):
    keys = ["tenant", "bot_id", "source", "user_id"]
    schema = pa.schema([SCHEMA.field("id"), SCHEMA.field("vector"), *((k, "string") for k in keys)])
    name = partitioned(server.admin, by, schema)
    records = [
        {"id": n, "vector": [n, 0]}
        | {key: f"{key[0]}{n >> bit & 1}" for bit, key in enumerate(keys)}
        for n in range(16)
    ]
    clients.remote(server.admin).open_table(name).add(pa.Table.from_pylist(records, schema))
    assert len(server.admin.partitions(name)) == partitions

    tenant = server.admin.with_key(grant(name, "writer", tenant="t1"))
    table = clients.remote(tenant).open_table(name)
    assert table.search([6.1, 0]).limit(3).to_arrow()["id"].to_pylist() == [7, 5, 9]
    table.delete("id = 7")
    table.update(where="id = 5", values={"vector": [20.0, 0.0]})
    assert table.search([6.1, 0]).limit(1).to_arrow()["id"].to_pylist() == [9]
    direct = [clients.dataset(tenant, "$".join(it["table_id"])) for it in tenant.partitions(name)]
    assert sum(dataset.count_rows() for dataset in direct) == 7
    assert server.admin.count(name) == 15

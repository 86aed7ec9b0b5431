"""LanceDB's clients, connected in each way, on a plain table and on a tenant's partition."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from lancedb import index
from lancedb.query import MatchQuery, PhraseQuery

from support import clients
from support.api import Api, grant
from support.data import ids, partitioned, unique
from support.node import run_script
from support.proxy import Proxy

SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("tenant", pa.string()),
        ("text", pa.string()),
        ("vector", pa.list_(pa.float32(), 2)),
    ]
)
FIRST = {1: "red fox", 2: "green owl", 3: "red bee"}
LAST = {1: "it's", 3: "red bee", 4: "blue owl", 5: "grey fox"}
INDEXES = {"id_idx": "BTree", "text_idx": "FTS", "vector_idx": "IvfFlat"}
CONNECTIONS = {
    "direct": clients.connect,
    "pushdown": lambda api: clients.connect(api, pushdown=["CreateTable", "QueryTable"]),
    "remote": clients.remote,
}


def rows(texts, tenant="acme"):
    records = [{"id": n, "tenant": tenant, "text": t, "vector": [n, 0]} for n, t in texts.items()]
    return pa.Table.from_pylist(records, SCHEMA)


def texts(table):
    return dict(zip(table["id"].to_pylist(), table["text"].to_pylist(), strict=True))


def found(query):
    return query.to_arrow()["id"].to_pylist()


@dataclass
class Place:
    """Where a table is to be, and keys that reach no further than they must."""

    namespace: list[str]
    name: str
    writer: Api
    owner: Api

    @property
    def id(self):
        return "$".join([*self.namespace, self.name])


@pytest.fixture(params=["plain", "partition"])
def place(request, admin, ns):
    """It has a neighbour, which no test may show or change."""
    if request.param == "plain":
        name, neighbour, selector = "t", unique(), {}
    else:
        ns = partitioned(admin, schema=SCHEMA)
        name, neighbour, selector = "tenant.acme", f"{ns}$tenant.other", {"tenant": "acme"}
    theirs = rows({2: "red fox", 4: "red fox"}, "other")
    admin.create(neighbour, theirs)
    keys = [admin.with_key(grant(ns, role, **selector)) for role in ("writer", "admin")]
    yield Place([ns], name, *keys)
    assert clients.dataset(admin, neighbour).to_table() == theirs


@pytest.fixture
def db(admin):
    return clients.remote(admin)


@pytest.fixture
def table(place):
    """Over db://, with the rows of FIRST."""
    db = clients.remote(place.owner)
    return db.create_table(place.name, rows(FIRST), namespace_path=place.namespace)


@pytest.fixture
def plain(db, ns):
    return db.create_table("t", rows(FIRST), namespace_path=[ns])


@pytest.mark.parametrize("connection", CONNECTIONS)
def test_python_takes_a_table_through_its_life(admin, place, connection):
    connect, at = CONNECTIONS[connection], {"namespace_path": place.namespace}
    db = connect(place.writer)
    db.create_table(place.name, rows(FIRST), **at)
    assert db.list_tables(place.namespace).tables == [place.name]
    table = db.open_table(place.name, **at)
    table.add(rows({4: "blue fox"}))
    assert table.count_rows() == 4

    table.create_index("id", config=index.BTree())
    table.create_index("text", config=index.FTS())
    table.create_index("vector", config=index.IvfFlat(num_partitions=1))
    assert {made.name: made.index_type for made in table.list_indices()} == INDEXES

    assert found(table.search([3.1, 0]).limit(2)) == [3, 4]
    assert found(table.search([3.1, 0]).where("id < 3").limit(1)) == [2]
    assert sorted(found(table.search("fox", query_type="fts"))) == [1, 4]
    assert found(table.search(query_type="hybrid").vector([4, 0]).text("blue").limit(2)) == [4, 3]

    merge = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    merged = merge.execute(rows({4: "blue owl", 5: "grey fox"}))
    assert (merged.num_updated_rows, merged.num_inserted_rows) == (1, 1)
    assert table.update(where="id = 1", values={"text": "it's"}).rows_updated == 1
    table.delete("id = 2")
    assert texts(table.search().to_arrow()) == LAST
    assert found(table.search("fox", query_type="fts")) == [5]
    stored = clients.dataset(admin, place.id)
    assert texts(stored.to_table()) == LAST
    assert {made.name for made in stored.describe_indices()} == set(INDEXES)

    connect(place.owner).drop_table(place.name, **at)
    assert place.writer.tables(place.namespace) == []
    with pytest.raises(Exception, match="not found"):
        connect(place.writer).open_table(place.name, **at)


def test_node_takes_a_table_through_its_life(node, place):
    keys = {"key": place.writer.key, "dropKey": place.owner.key}
    where = {"url": place.writer.url, "namespace": place.namespace, "name": place.name}
    seen = run_script(node, "lifecycle.cjs", keys | where)
    assert "already exists" in seen.pop("duplicate")
    assert "not found" in seen.pop("missing")
    assert seen == {
        "listed": [place.name],
        "count": 4,
        "indexes": INDEXES,
        "nearest": [3, 4],
        "filtered": [2],
        "foxes": [1, 4],
        "merged": [1, 1],
        "updated": 1,
        "texts": {str(id): text for id, text in LAST.items()},
    }
    assert place.writer.tables(place.namespace) == []


def test_pushdown_sends_scans_to_the_server(admin, ns):
    with Proxy(admin.url) as proxy:
        db = CONNECTIONS["pushdown"](Api(proxy.url, admin.key))
        table = db.create_table("t", rows(FIRST), namespace_path=[ns])
        assert sorted(found(table.search().where("id > 1"))) == [2, 3]
        assert "query" in proxy.take_operations()


def test_remote_table_names_take_a_limit_and_a_name_to_start_after(serve, directory):
    admin = serve(directory).admin
    admin.namespace("inner", "create")
    for id in ["a", "b", "c.d", "e", "inner$x", "inner$y", "inner$z"]:
        admin.table(id, "declare")
    db = clients.remote(admin)
    assert list(db.table_names()) == ["a", "b", "c.d", "e"]
    assert list(db.table_names(limit=2)) == ["a", "b"]
    assert list(db.table_names("b", limit=1)) == ["c.d"]
    assert list(db.table_names("bb")) == ["c.d", "e"]
    assert list(db.table_names("e")) == []
    assert list(db.table_names("x", limit=1, namespace_path=["inner"])) == ["y"]


def test_remote_manages_namespaces_and_renames(db, ns, plain):
    db.create_namespace([ns, "inner"], properties={"owner": "ops"})
    assert db.list_namespaces([ns]).namespaces == ["inner"]
    assert db.describe_namespace([ns, "inner"]).properties == {"owner": "ops"}
    db.rename_table("t", "u", cur_namespace_path=[ns], new_namespace_path=[ns, "inner"])
    assert db.open_table("u", namespace_path=[ns, "inner"]).count_rows() == 3
    db.drop_namespace([ns, "inner"], behavior="cascade")
    assert db.list_namespaces([ns]).namespaces == []


def test_remote_create_refuses_or_keeps_a_table_that_exists(db, place, table):
    at = {"namespace_path": place.namespace}
    with pytest.raises(Exception, match="already exists"):
        db.create_table(place.name, rows({9: "new"}), **at)
    assert db.create_table(place.name, rows({9: "new"}), exist_ok=True, **at).count_rows() == 3


def test_remote_says_when_a_table_is_missing(db, place, table):
    db.drop_table(place.name, namespace_path=place.namespace)
    for call in [
        lambda: db.open_table(place.name, namespace_path=place.namespace),
        table.count_rows,
        lambda: table.search().to_arrow(),
        lambda: table.delete("id = 1"),
    ]:
        with pytest.raises(Exception, match="not found"):
            call()


def test_remote_does_not_call_a_table_missing_when_a_column_is(plain):
    with pytest.raises(Exception, match="stranger"):
        plain.search().select(["stranger"]).to_arrow()
    with pytest.raises(Exception, match="stranger"):
        plain.update(values={"stranger": 1})
    with pytest.raises(Exception, match="stranger"):
        plain.count_rows("stranger = 1")


def test_remote_keeps_a_tenant_out_of_other_partitions(admin):
    contexts = partitioned(admin, schema=SCHEMA)
    admin.insert(contexts, pa.concat_tables([rows(FIRST), rows({9: "secret"}, "other")]))
    db = clients.remote(admin.with_key(grant(contexts, "writer", tenant="acme")))
    own = db.open_table(contexts)
    assert found(own.search([9, 0]).limit(1)) == [3]
    with pytest.raises(Exception, match="403"):
        db.open_table("tenant.other", namespace_path=[contexts])
    with pytest.raises(Exception, match="403"):
        own.add(rows({8: "planted"}, "other"))
    with pytest.raises(Exception, match="another partition"):
        own.update(values={"tenant": "other"})
    assert (admin.count(f"{contexts}$tenant.acme"), admin.count(contexts)) == (3, 4)


def test_remote_keeps_the_types_of_a_schema(db, ns):
    moment = datetime(2024, 2, 29, 12, 30, tzinfo=UTC)
    columns = {
        "naive": (pa.timestamp("us"), moment.replace(tzinfo=None)),
        "zoned": (pa.timestamp("ms", "UTC"), moment),
        "offset": (pa.timestamp("ns", "+05:30"), moment),
        "day": (pa.date32(), date(2024, 2, 29)),
        "span": (pa.duration("s"), timedelta(seconds=3)),
        "price": (pa.decimal128(9, 2), Decimal("1.50")),
        "flag": (pa.bool_(), True),
        "long": (pa.large_string(), "text"),
        "bytes": (pa.binary(), b"\0"),
        "role": (pa.dictionary(pa.int8(), pa.string()), "user"),
        "tags": (pa.list_(pa.string()), ["a"]),
        "state": (pa.struct([("step", pa.int32()), ("at", pa.timestamp("us"))]), {"step": 1}),
        "halves": (pa.list_(pa.float16(), 2), None),
    }
    sent = pa.table({name: pa.array([value], type) for name, (type, value) in columns.items()})
    db.create_table("t", sent, namespace_path=[ns])
    table = db.open_table("t", namespace_path=[ns])
    assert table.schema == sent.schema
    table.add(sent)
    assert table.search().to_arrow().to_pylist() == sent.to_pylist() * 2
    assert table.count_rows("naive > timestamp '2024-01-01 00:00:00'") == 2


def test_remote_counts_filters_projects_and_pages(table):
    assert (table.count_rows(), table.count_rows("text LIKE 'red%'")) == (3, 2)
    assert found(table.search().limit(1).offset(1)) == [2]
    assert found(table.search([0, 0]).limit(2).offset(1)) == [2, 3]
    assert found(table.search([0, 0]).where("id = 3", prefilter=False).limit(2)) == []
    assert found(table.search([0, 0]).distance_range(2, 5)) == [2]
    assert found(table.search([1, 0]).distance_type("dot").limit(1)) == [3]
    aliased = table.search().where("id = 2").select({"twice": "id * 2"})
    assert aliased.to_list() == [{"twice": 4}]
    assert ids(table.take_offsets([0, 2]).to_arrow()) == [1, 3]
    assert (table.stats()["num_rows"], table.head(2).num_rows) == (3, 2)
    assert "KNN" in table.search([0, 0]).explain_plan()
    assert "output_rows" in table.search([0, 0]).analyze_plan()


def test_remote_searches_for_several_vectors_at_once(plain):
    results = plain.search([[0, 0], [9, 0]]).limit(2).to_list()
    pairs = sorted((row["query_index"], row["id"]) for row in results)
    assert pairs == [(0, 1), (0, 2), (1, 2), (1, 3)]


def test_remote_searches_text_in_each_form(plain):
    plain.create_index("text", config=index.FTS(with_position=True))
    assert sorted(found(plain.search(MatchQuery("fox bee", "text")))) == [1, 3]
    assert found(plain.search('"red fox"', query_type="fts")) == [1]
    assert found(plain.search(PhraseQuery("red fox", "text"))) == [1]


@pytest.mark.parametrize(
    ("column", "config"),
    [
        ("tenant", index.Bitmap()),
        ("text", index.NGram()),
        ("id", index.ZoneMap()),
        ("vector", index.IvfPq(num_bits=4, num_sub_vectors=2)),
        ("vector", index.IvfSq()),
        ("vector", index.HnswSq(distance_type="dot")),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_remote_builds_describes_and_drops_an_index(db, ns, column, config):
    table = db.create_table("t", rows(dict.fromkeys(range(32), "fox")), namespace_path=[ns])
    table.create_index(column, config=config, name="made", wait_timeout=timedelta(seconds=60))
    table.add(rows({32: "owl"}))
    stats = table.index_stats("made")
    assert (stats.num_indexed_rows, stats.num_unindexed_rows) == (32, 1)
    assert stats.distance_type == getattr(config, "distance_type", None)
    assert [(made.name, made.columns) for made in table.list_indices()] == [("made", [column])]
    table.drop_index("made")
    assert (list(table.list_indices()), table.index_stats("made")) == ([], None)


def test_remote_reads_and_restores_versions(table):
    assert table.add(rows({4: "blue fox"})).version == 2
    assert table.add(rows({5: "grey fox"}), mode="overwrite").version == 3
    assert sorted(entry["version"] for entry in table.list_versions()) == [1, 2, 3]
    table.checkout(2)
    assert (table.version, table.count_rows(), found(table.search([9, 0]).limit(1))) == (2, 4, [4])
    table.restore()
    assert (table.version, table.count_rows()) == (4, 4)
    with pytest.raises(Exception, match="9"):
        table.checkout(9)


def test_remote_manages_tags(table):
    table.add(rows({4: "blue fox"}))
    table.tags.create("first", 1)
    with pytest.raises(Exception, match="already exists"):
        table.tags.create("first", 2)
    assert {name: tag["version"] for name, tag in table.tags.list().items()} == {"first": 1}
    table.checkout("first")
    assert table.count_rows() == 3
    table.checkout_latest()
    table.tags.update("first", 2)
    assert table.tags.get_version("first") == 2
    table.tags.delete("first")
    assert table.tags.list() == {}


def test_remote_writes_to_a_branch(table):
    side = table.branches.create("side")
    side.add(rows({4: "blue fox"}))
    side.delete("id < 3")
    assert (sorted(found(side.search())), table.count_rows()) == ([3, 4], 3)
    assert list(table.branches.list()) == ["side"]
    table.branches.delete("side")
    assert list(table.branches.list()) == []


def test_remote_adds_alters_and_drops_columns(admin, ns, plain):
    assert plain.add_columns({"twice": "id * 2"}).version == 2
    plain.alter_columns({"path": "twice", "rename": "double"})
    plain.alter_columns({"path": "double", "data_type": pa.int32()})
    plain.alter_columns({"path": "tenant", "data_type": pa.large_string()})
    plain.update_field_metadata({"path": "double", "metadata": {"unit": "m"}})
    plain.drop_columns(["text", "vector"])
    stored = clients.dataset(admin, f"{ns}$t").to_table()
    assert stored.to_pylist()[2] == {"id": 3, "tenant": "acme", "double": 6}
    assert stored.schema.types == [pa.int64(), pa.large_string(), pa.int32()]
    assert plain.schema == stored.schema
    assert plain.schema.field("double").metadata == {b"unit": b"m"}


def test_remote_cannot_change_the_columns_of_one_partition(admin, db):
    contexts = partitioned(admin, schema=SCHEMA)
    table = db.create_table("tenant.acme", rows(FIRST), namespace_path=[contexts])
    with pytest.raises(Exception, match="namespace"):
        table.drop_columns(["text"])
    assert clients.dataset(admin, f"{contexts}$tenant.acme").schema == SCHEMA

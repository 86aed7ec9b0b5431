"""Dictionary columns with more distinct values than their key type holds."""

import pyarrow as pa
import pytest

from support import codes, contexts
from support.api import refused
from support.contexts import Memory
from support.data import partitioned
from support.subject import KINDS, Subject

WORD = pa.dictionary(pa.int8(), pa.string())
SHAPES = {
    "flat": (WORD, lambda word: word),
    "list": (pa.list_(WORD), lambda word: [word, None]),
    "struct": (pa.struct({"inner": WORD}), lambda word: {"inner": word}),
}


def words(ids, shape="flat", distinct=1000, tenant="acme"):
    kind, wrap = SHAPES[shape]
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "tenant": [tenant] * len(ids),
            "word": pa.array([wrap(f"w{id % distinct:03}") for id in ids], kind),
            "vector": pa.array([[id, 0] for id in ids], pa.list_(pa.float32(), 2)),
        }
    )


def fifties(shape="flat"):
    return [words(range(start, start + 50), shape) for start in range(0, 300, 50)]


def by_id(*tables):
    return {row["id"]: row["word"] for table in tables for row in table.to_pylist()}


def filled(admin, kind, parts):
    table = Subject.create(admin, kind, parts[0])
    for part in parts[1:]:
        admin.insert(table.id, part)
    return table


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_read_and_rewrite_keeps_the_rows(admin, kind, shape):
    parts = fifties(shape)
    table, expected = filled(admin, kind, parts), by_id(*parts)
    assert by_id(table.query(filter="id >= 0")) == expected
    assert by_id(table.query(300, vector={"single_vector": [0, 0]})) == expected

    admin.table(table.id, "optimize")
    assert 1 < len(table.dataset().get_fragments()) < len(parts)
    assert by_id(table.query()) == by_id(table.dataset().to_table()) == expected

    admin.table(table.id, "update", predicate="id >= 0", updates=[["id", "id"]])
    assert by_id(table.query()) == by_id(table.dataset().to_table()) == expected


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_insert_of_many_batches_is_split_into_files(admin, kind, shape):
    whole = pa.concat_tables(fifties(shape))
    table = filled(admin, kind, [whole, whole])
    for stored in [table.query(), table.dataset().to_table()]:
        assert (stored.num_rows, by_id(stored)) == (600, by_id(whole))


def test_batches_that_repeat_their_values_stay_in_one_file(admin):
    whole = pa.concat_tables(words(range(n, n + 120), distinct=120) for n in range(0, 600, 120))
    table = filled(admin, "table", [whole])
    assert (len(table.dataset().get_fragments()), by_id(table.query())) == (1, by_id(whole))


def test_compaction_settles_on_fragments_that_cannot_be_joined(admin):
    table = filled(admin, "partition", [words(range(n, n + 100)) for n in range(0, 900, 100)])
    before = table.dataset().version
    assert admin.table(table.id, "optimize")["fragments_removed"] == 0
    assert (table.dataset().version, table.query().num_rows) == (before, 900)


def test_partitions_are_sorted_together_and_moved_into_one(admin):
    parts = [words(range(n * 100, n * 100 + 100), tenant=f"t{n}") for n in range(3)]
    name = partitioned(admin, schema=parts[0].schema)
    for part in parts:
        admin.insert(name, part)
    order = [{"column_name": "word", "ascending": False, "nulls_first": False}]
    assert admin.query(name, order_by=order)["id"].to_pylist() == list(range(299, -1, -1))

    for by in ["bucket(id, 1)", "tenant", "bucket(tenant, 1)"]:
        admin.partition(name, "evolve", partition_by=by)
        admin.partition(name, "repartition")
        admin.table(name, "optimize")
        assert by_id(admin.query(name)) == by_id(*parts)
        assert admin.query(name, order_by=order)["id"].to_pylist() == list(range(299, -1, -1))


@pytest.mark.parametrize("distinct", [100, 128])
def test_rows_are_erased_from_a_large_fragment_with_a_full_dictionary(admin, distinct):
    whole = words(range(20_000), distinct=distinct)
    whole = whole.set_column(1, "tenant", [["gone"] + ["acme"] * 19_999])
    name = partitioned(admin, "bucket(tenant, 1)", schema=whole.schema)
    admin.insert(name, whole)
    admin.table(f"{name}$tenant=gone", "drop")
    assert by_id(admin.query(name)) == by_id(whole.slice(1))


def test_a_new_column_that_would_overflow_is_refused(admin):
    table = filled(admin, "table", [pa.table({"id": range(20_000)})])
    text = "cast(id % 100 + id / 8192 * 100 as string)"
    column = {"name": "word", "expression": f"arrow_cast({text}, 'Dictionary(Int8, Utf8)')"}
    with refused(codes.INVALID_INPUT):
        admin.table(table.id, "add_columns", new_columns=[column])
    assert table.dataset().to_table().column_names == ["id"]


def test_records_with_many_roles_are_listed_compacted_and_purged(admin):
    space = contexts.create(admin)
    roles = [f"agent-{n}" for n in range(480)]
    for start in range(0, 480, 60):
        tenant = "acme" if start < 300 else f"t{start}"
        records = [{"id": role, "text": "x", "role": role} for role in roles[start : start + 60]]
        Memory(admin, f"{space}$tenant={tenant}").add(*records)

    def listed():
        return sorted(record["role"] for record in Memory(admin, space).records(limit=1000))

    assert listed() == sorted(roles)
    acme, gone = Memory(admin, f"{space}$tenant=acme"), roles[:300:60]
    acme.call("forget", ids=gone, purge=True)
    admin.table(space, "optimize")
    assert listed() == sorted(set(roles) - set(gone))

    with refused(codes.INVALID_INPUT, "role"):
        acme.add(*[{"text": "x", "role": role} for role in roles])

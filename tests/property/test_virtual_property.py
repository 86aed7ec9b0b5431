"""A virtual table against one plain Lance table, under random specs, rows, filters and writes."""

import os
import random
from datetime import UTC, datetime, timedelta

import lance
import pyarrow as pa
import pytest

from support.data import partitioned

FIRST_SEED = int(os.environ.get("PENNON_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("PENNON_VIRTUAL_SEEDS", "6")))
STEPS = 14

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "tenant": pa.string(),
        "n": pa.int32(),
        "at": pa.timestamp("us", "UTC"),
        "amount": pa.int64(),
        "vector": pa.list_(pa.float32(), 2),
    }
)
FIELDS = [
    "tenant",
    "n",
    "bucket(tenant, 2)",
    "bucket(n, 3)",
    "multi_bucket(tenant, n, 3)",
    "truncate(tenant, 1)",
    "truncate(n, 3)",
    "year(at)",
    "year(at), month(at)",
    "month(at)",
    "day(at)",
    "hour(at)",
    "n % 2 AS parity",
    "upper(tenant) AS shouted",
]
TENANTS = ["ab", "ac", "b", "", None]
NUMBERS = [-4, -1, 0, 2, 3, None]
TIMES = [datetime(2025, 12, 31, 23, tzinfo=UTC) + timedelta(hours=n) for n in (0, 1, 800)]


def fields_of(rng):
    """One or two items of FIELDS, without the repeat that two of them can make."""
    chosen = rng.sample(FIELDS, rng.randint(1, 2))
    return chosen[0] if all("(at)" in item for item in chosen) else ", ".join(chosen)


def draw_test(rng):
    time = f"TIMESTAMP '{rng.choice(TIMES):%Y-%m-%d %H:%M:%S}'"
    column, values = rng.choice(
        [
            ("tenant", [f"'{name}'" for name in [*TENANTS[:-1], "a"]]),
            ("n", [str(n) for n in range(-5, 5)]),
            ("`at`", [time]),
            ("amount", ["1", "5"]),
        ]
    )
    one, other = rng.choice(values), rng.choice(values)
    comparison = rng.choice(["=", "=", "<", "<=", ">", ">=", "!="])
    return rng.choice(
        [
            f"{column} {comparison} {one}",
            f"{one} {comparison} {column}",
            f"{column} IN ({one}, {other})",
            f"{column} NOT IN ({one}, {other})",
            f"{column} BETWEEN {one} AND {other}",
            f"{column} IS NULL",
            f"{column} IS NOT NULL",
            "tenant LIKE 'a%'",
            "n + 1 > 2",
        ]
    )


def draw_filter(rng, depth=2):
    if depth == 0 or rng.random() < 0.4:
        return draw_test(rng)
    left, right = draw_filter(rng, depth - 1), draw_filter(rng, depth - 1)
    return rng.choice([f"({left}) AND ({right})", f"({left}) OR ({right})", f"NOT ({left})"])


def in_order(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


class Pair:
    def __init__(self, admin, path, seed):
        self.admin, self.path, self.rng, self.next_id = admin, path, random.Random(seed), 0
        mode = ["independent", "atomic"][seed % 2]
        self.id = partitioned(admin, fields_of(self.rng), SCHEMA, commit_mode=mode)
        lance.write_dataset(SCHEMA.empty_table(), path)

    @property
    def plain(self):
        return lance.dataset(self.path)

    def draw_rows(self, count):
        rng, first = self.rng, self.next_id
        self.next_id += count
        return [
            {
                "id": id,
                "tenant": rng.choice(TENANTS),
                "n": rng.choice(NUMBERS),
                "at": rng.choice([*TIMES, None]),
                "amount": rng.choice([*range(8), None]),
                "vector": rng.choice([[rng.random(), rng.random()]] * 9 + [None]),
            }
            for id in range(first, self.next_id)
        ]

    def insert(self, mode="append"):
        rows = pa.Table.from_pylist(self.draw_rows(12), SCHEMA)
        assert self.admin.insert(self.id, rows, mode=mode)["num_inserted_rows"] == 12
        lance.write_dataset(rows, self.path, mode=mode)

    def overwrite(self):
        self.insert("overwrite")

    def delete(self):
        where = f"({draw_filter(self.rng)}) AND id % 2 = 0"
        deleted = self.admin.table(self.id, "delete", predicate=where)["num_deleted_rows"]
        assert deleted == self.plain.count_rows(where), where
        self.plain.delete(where)

    def update(self):
        where = draw_filter(self.rng)
        reply = self.admin.table(
            self.id, "update", predicate=where, updates=[["amount", "amount + 1"]]
        )
        expected = self.plain.update({"amount": "amount + 1"}, where)["num_rows_updated"]
        assert reply["updated_rows"] == expected, where

    def merge(self):
        rng, present = self.rng, in_order(self.plain.to_table())
        changed = [row | {"amount": rng.randrange(8)} for row in present if rng.random() < 0.3]
        rows = pa.Table.from_pylist(changed + self.draw_rows(3), SCHEMA)
        condition = rng.choice([None, "source.amount > target.amount"])
        options = {"when_matched_update_all_filt": condition} if condition else {}
        builder = self.plain.merge_insert("id").when_matched_update_all(condition)
        if rng.random() < 0.3:
            options["when_not_matched_by_source_delete_filt"] = "amount = 1"
            builder = builder.when_not_matched_by_source_delete("amount = 1")
        reply = self.admin.merge(self.id, rows, **options)
        expected = builder.when_not_matched_insert_all().execute(rows)
        for count in ["num_inserted_rows", "num_updated_rows", "num_deleted_rows"]:
            assert reply[count] == expected[count]

    def evolve(self):
        reply = self.admin.send(
            "POST", f"/v1/partition/{self.id}/evolve", {"partition_by": fields_of(self.rng)}
        )
        assert reply.status == 200 or "already" in reply.json()["error"]

    def repartition(self):
        self.admin.partition(self.id, "repartition")
        assert len({found["spec_id"] for found in self.admin.partitions(self.id)}) <= 1

    def optimize(self):
        self.admin.table(self.id, "optimize", retention="0s")

    def compare(self):
        admin, plain, rng = self.admin, self.plain, self.rng
        assert in_order(admin.query(self.id)) == in_order(plain.to_table())
        for _ in range(3):
            where = draw_filter(rng)
            expected = plain.to_table(filter=where)
            assert admin.count(self.id, where) == expected.num_rows, where
        order = [{"column_name": "id", "ascending": False, "nulls_first": False}]
        page = admin.query(self.id, filter=where, order_by=order, k=4, offset=1)
        assert page.to_pylist() == in_order(expected)[::-1][1:5], where

        vector, prefilter = [rng.random(), rng.random()], rng.random() < 0.5
        found = admin.query(self.id, vector=vector, k=5, filter=where, prefilter=prefilter)
        nearest = {"column": "vector", "q": vector, "k": 5}
        best = plain.to_table(nearest=nearest, filter=where, prefilter=prefilter)
        assert found.to_pylist() == best.to_pylist(), where


@pytest.mark.parametrize("seed", SEEDS)
def test_a_virtual_table_answers_as_one_table_would(admin, tmp_path, seed):
    pair = Pair(admin, tmp_path / "plain", seed)
    steps = [pair.insert, pair.delete, pair.update, pair.merge, pair.evolve] * 3
    steps += [pair.overwrite, pair.repartition, pair.repartition, pair.optimize]
    pair.insert()
    for step in pair.rng.choices(steps, k=STEPS):
        print(step.__name__)
        step()
        pair.compare()

"""What partitions cost and gain: one-partition queries, fan-out, and routed ingest."""

import json
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from benches.bench import Bench, figure, print_row, seconds_of
from benches.servers import pennon
from support import data
from support.api import Api, arrow_stream

DIMENSIONS, ROWS_EACH, ROUNDS = 32, 200, 5
FANNED, FANNED_ROWS, INGESTED = 64, 500, 1_000_000


def run(bench: Bench) -> None:
    """queries and ingest on partitioned namespaces, beside a plain table and pylance"""
    print_row(("operation", "", "partitioned", "baseline"))
    with bench.directory(0) as root, pennon(root, "--vending", "none", role="admin") as server:
        for count in (200, 2_000):
            _one_partition(bench, server.api, count)
        _fan_out(bench, server.api)
        _ingest(bench, server.api)


def _rows(tenants: range, each: int) -> pa.Table:
    count = len(tenants) * each
    vectors = np.random.default_rng(0).random(count * DIMENSIONS, np.float32)
    columns = [np.arange(count), np.tile(tenants, each)]
    columns.append(pa.FixedSizeListArray.from_arrays(vectors, DIMENSIONS))
    table = pa.table(columns, names=["id", "tenant", "vector"])
    return pa.Table.from_batches(table.to_batches(8192))


def _compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], times: int) -> float:
    """Runs both in turn, and gives the ratio of their median times."""
    pairs = [(seconds_of(ours), seconds_of(theirs)) for _ in range(times)]
    first, second = (median(column) for column in zip(*pairs, strict=True))
    print_row((name, "ms", figure(first * 1e3), figure(second * 1e3)))
    return float(first / second)


def _one_partition(bench: Bench, api: Api, count: int) -> None:
    one = _rows(range(7, 8), ROWS_EACH)
    name = data.partitioned(api, schema=one.schema)
    for start in range(0, count, 200):
        api.insert(name, _rows(range(start, start + 200), ROWS_EACH))
    api.create(plain := data.unique(), one)
    search = {"k": 10, "vector": [0.5] * DIMENSIONS}
    filtered = search | {"filter": "tenant = 7", "prefilter": True}
    for how, id, body in [("selector", f"{name}$tenant=7", search), ("filter", name, filtered)]:
        ours, theirs = (partial(api.query, it, **body) for it in (id, plain))
        ratio = _compare(f"1 of {count:,} by {how}", ours, theirs, 300)
        bench.at_most(f"query of 1 of {count:,} partitions by {how}, times a plain one", ratio, 1.2)


def _fan_out(bench: Bench, api: Api) -> None:
    rows, query = _rows(range(FANNED), FANNED_ROWS), [0.5] * DIMENSIONS
    api.insert(name := data.partitioned(api, schema=rows.schema), rows)
    datasets = [lance.dataset(partition["location"]) for partition in api.partitions(name)]
    nearest = {"column": "vector", "q": query, "k": 10}

    def ours() -> Any:
        return api.query(name, k=10, vector=query)["id"].to_pylist()

    def theirs() -> Any:
        found = pa.concat_tables(dataset.to_table(nearest=nearest) for dataset in datasets)
        return found.sort_by("_distance")["id"].to_pylist()[:10]

    if ours() != theirs():
        raise RuntimeError(f"the results differ: {json.dumps([ours(), theirs()])}")
    ratio = _compare(f"top 10 over {FANNED}", ours, theirs, 30)
    bench.at_least(f"top 10 over {FANNED} partitions, times a pylance loop's speed", 1 / ratio, 3)


def _ingest(bench: Bench, api: Api) -> None:
    rows = _rows(range(FANNED), INGESTED // FANNED)
    stream = arrow_stream(rows)

    def routed() -> None:
        api.insert(data.partitioned(api, schema=rows.schema), stream)

    ratio = _compare("ingest of 1M rows", routed, lambda: api.create(data.unique(), stream), ROUNDS)
    bench.at_least(f"ingest into {FANNED} partitions, times one table's speed", 1 / ratio, 0.5)

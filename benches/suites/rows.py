"""Large inserts and scans through the server, beside pylance on the same directory."""

import http.client
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from statistics import median

import lance
import numpy as np
import pyarrow as pa

from benches.bench import Bench, figure, print_row
from benches.servers import pennon
from support.api import ARROW_STREAM, Api

# A row is 1 KiB, a batch 8 MiB, and the table 2 GiB.
DIMENSIONS, BATCH_ROWS, BATCHES = 254, 8192, 256
MIB = BATCHES * 8
ROUNDS = 3


def run(bench: Bench) -> None:
    """a 2 GiB insert and a 2 GiB scan, through Pennon and with pylance"""
    print_row(("operation", "", "Pennon", "pylance", "peak MiB"))
    rounds = [_measure(bench) for _ in range(ROUNDS)]
    for name, results in zip(("insert", "scan"), zip(*rounds, strict=True), strict=True):
        ratios, peaks = zip(*results, strict=True)
        bench.at_least(f"2 GiB {name}, times pylance's speed", median(ratios), 0.7)
        bench.at_most(f"peak memory in a 2 GiB {name}, MiB", max(peaks), 1024)


def _measure(bench: Bench) -> list[tuple[float, float]]:
    """The ratio of speeds and the server's peak memory, for an insert and for a scan."""
    vectors = np.random.default_rng(0).random(BATCH_ROWS * DIMENSIONS, np.float32)
    columns = [np.arange(BATCH_ROWS), pa.FixedSizeListArray.from_arrays(vectors, DIMENSIONS)]
    batch = pa.record_batch(columns, names=["id", "vector"])
    with bench.directory(0) as root:
        with pennon(root) as server:
            server.api.create("ours", batch.schema.empty_table())
            ours = _speed(lambda: _insert(server.api, batch))
            theirs = _speed(lambda: _write(f"{root.uri}/theirs", batch))
            insert = _report("insert", ours, theirs, server.memory_mib())
        with pennon(root) as server:
            ours = _speed(lambda: _query(server.api))
            batches = lance.dataset(f"{root.uri}/ours.lance").to_batches
            theirs = _speed(lambda: sum(map(len, batches())))
            return [insert, _report("scan", ours, theirs, server.memory_mib())]


def _report(name: str, ours: float, theirs: float, peak: float) -> tuple[float, float]:
    print_row((name, "MiB a second", *map(figure, (ours, theirs, peak))))
    return ours / theirs, peak


def _speed(move_rows: Callable[[], int]) -> float:
    os.sync()
    began = time.monotonic()
    rows = move_rows()
    if rows != BATCHES * BATCH_ROWS:
        raise RuntimeError(f"{rows} rows were moved, not {BATCHES * BATCH_ROWS}")
    return MIB / (time.monotonic() - began)


def _post(api: Api, operation: str, kind: str, body: Iterator[bytes]) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(api.url.removeprefix("http://"))
    headers = {"x-api-key": api.key or "", "content-type": kind, "connection": "close"}
    connection.request("POST", f"/v1/table/ours/{operation}", body, headers)
    reply = connection.getresponse()
    if reply.status != 200:
        raise RuntimeError(f"{operation} failed: {reply.read()!r}")
    return reply


def _insert(api: Api, batch: pa.RecordBatch) -> int:
    schema, message = bytes(batch.schema.serialize()), bytes(batch.serialize())
    stream = itertools.chain([schema], itertools.repeat(message, BATCHES))
    return int(json.load(_post(api, "insert", ARROW_STREAM, stream))["num_inserted_rows"])


def _write(uri: str, batch: pa.RecordBatch) -> int:
    dataset = lance.write_dataset(itertools.repeat(batch, BATCHES), uri, batch.schema)
    # Pennon answers only once the rows are on disk, and pylance leaves that to the kernel.
    os.sync()
    return int(dataset.count_rows())


def _query(api: Api) -> int:
    request = json.dumps({"k": 2**31 - 1, "vector": {}}).encode()
    reply = _post(api, "query", "application/json", iter([request]))
    # An Arrow file holds a stream, after its magic word and some zeros.
    reply.read(len("ARROW1"))
    while reply.peek(1)[:1] == b"\0":
        reply.read(1)
    rows = sum(map(len, pa.ipc.open_stream(reply)))
    reply.read()
    return rows

"""Agents' small writes, and searches after them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

import lance_context
import numpy as np

from benches import embeddings
from benches.bench import COLUMNS, Bench, figure, print_row, seconds_of
from benches.servers import pennon
from benches.workloads import MARK, Request, Workload
from support import contexts
from support.contexts import Memory
from support.embedding import DIMENSIONS

SINGLE_ADDS, RECALL_RECORDS, QUERIES = 10_000, 100_000, 100
VECTORS = np.random.default_rng(0).random((SINGLE_ADDS, DIMENSIONS)).round(6)


def run(bench: Bench) -> None:
    """single-record adds with 384 dimensions, and search after them, beside lance-context"""
    print_row(COLUMNS)
    with bench.directory(0) as root, pennon(root, role="admin") as server:
        name = contexts.create(server.api, dimensions=DIMENSIONS)
        body = json.dumps({"records": [{"text": f"note {MARK}", "embedding": VECTORS[0].tolist()}]})
        add = Request("POST", f"/v1/context/{name}$tenant=rate/add", body)
        rate = bench.measure(server, Workload("AddRecords", [add], "rising"), 1).rate
        bench.at_least("single-record adds a second", rate, 2_000)

        memory = Memory(server.api, f"{name}$tenant=search")
        with ThreadPoolExecutor(64) as pool:
            list(
                pool.map(lambda it: memory.add({"text": "note", "embedding": it.tolist()}), VECTORS)
            )
        after_adds = _search_ms(memory)
        server.api.table(memory.id, "optimize")
        compacted = _search_ms(memory)
        print_row(("Pennon", "search ms: as is, compacted", figure(after_adds), figure(compacted)))
        bench.at_most("search after 10,000 adds, times a compacted one", after_adds / compacted, 2)

    with bench.scratch() as folder:
        peer, added = lance_context.Context.create(str(folder), embedding_dim=DIMENSIONS), 0
        began = time.monotonic()
        while time.monotonic() - began < bench.seconds:
            peer.add("user", "note", embedding=VECTORS[added % SINGLE_ADDS].tolist())
            added += 1
        print_row(("lance-context", "adds a second", figure(added / (time.monotonic() - began))))
        took = median(
            seconds_of(lambda: peer.search(VECTORS[0].tolist(), limit=10)) for _ in range(3)
        )
        print_row(("lance-context", f"search ms after {added} adds", figure(took * 1e3)))


def _search_ms(memory: Memory) -> float:
    def one(query: list[float]) -> float:
        return seconds_of(lambda: memory.call("search", query=query, include_embedding=False))

    return median(one(query.tolist()) for query in VECTORS[:QUERIES]) * 1e3


def recall(bench: Bench) -> None:
    """recall@10 of the template's index on 100,000 real embeddings"""
    vectors = embeddings.load(RECALL_RECORDS + QUERIES)[1]
    stored, queries = vectors[:RECALL_RECORDS], vectors[RECALL_RECORDS:]
    with bench.directory(0) as root, pennon(root, role="admin") as server:
        name = contexts.create(server.api, dimensions=DIMENSIONS, distance_metric="cosine")
        memory = Memory(server.api, f"{name}$tenant=acme")
        for start in range(0, RECALL_RECORDS, 1000):
            chunk = enumerate(stored[start : start + 1000].astype(float).round(6).tolist(), start)
            memory.add(*({"id": str(n), "embedding": vector} for n, vector in chunk))
        server.api.table(memory.id, "optimize")
        if "embedding_idx" not in str(server.api.table(memory.id, "index/list")):
            raise RuntimeError("upkeep built no vector index")
        shares = []
        for query in queries:
            hits = memory.call("search", query=query.tolist(), include_embedding=False)["results"]
            exact = set(np.argsort(-(stored @ query))[:10].tolist())
            shares.append(len(exact & {int(hit["record"]["id"]) for hit in hits}) / 10)
        print_row(("Pennon", "search ms", figure(_search_ms(memory))))
        bench.at_least("recall@10 on 100,000 embeddings", mean(shares), 0.95)

"""What an agent does all day: search one tenant, and add one record."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import lance
import numpy as np

from benches import load, servers
from benches.bench import CONNECTIONS, Bench, figure, print_row
from benches.load import Load
from benches.servers import PENNON
from benches.stores import chroma, pennon, pgvector
from benches.stores.pennon import Pennon
from benches.stores.store import TENANTS, TOP, Corpus, Store
from support.embedding import DIMENSIONS
from support.roots import Directory

FEW, MANY = 1_000, 10_000
READERS = 16
STEADY_ADDS_A_SECOND = 50
# For each dataset. Upkeep keeps a partition to about as many fragments.
COMMITS = 8
COLUMNS = "store", "operation", "req/s", "p50 ms", "p99 ms"


def run(bench: Bench) -> None:
    """search and single adds over 32 tenants, beside Chroma and pgvector"""
    print_row(COLUMNS)
    for size in (FEW, MANY):
        corpus, searches, adds = Corpus.of(size), {}, {}
        for start in (pennon.start, chroma.start, pgvector.start):
            with bench.scratch() as folder, start(folder, corpus) as store:
                recall = _recall(store, corpus)
                done = store.search(READERS, bench.seconds)
                what = f"search {size:,}, recall {recall:.2f}"
                searches[store.name] = _report(store.name, what, done)
                if store.name == PENNON:
                    bench.at_least(f"recall@10 among {size:,} records", recall, 0.95)
                if size == FEW:
                    adds[store.name] = _add(bench, store)
        lead = searches.pop(PENNON) / max(searches.values())
        bench.at_least(f"searches among {size:,} records, times the faster peer's", lead, 2)
        if adds:
            share = adds[PENNON] / adds[pgvector.Pgvector.name]
            bench.at_least("single adds, times pgvector's", share, 0.25)


def add_floor(bench: Bench) -> None:
    """what bounds single adds: with syncs that cost nothing, and for a bare Lance commit"""
    print_row((*COLUMNS, "CPU ms"))
    corpus = Corpus.of(FEW)
    for what, parent in [("add", bench.output), ("add, root in memory", Path("/dev/shm"))]:
        with TemporaryDirectory(dir=parent) as folder, pennon.start(Path(folder), corpus) as store:
            os.sync()
            before = store.server.cpu_seconds()
            done = store.add(CONNECTIONS, bench.seconds)
            cpu_ms = 1000 * (store.server.cpu_seconds() - before) / done.requests
            figures = done.requests / done.seconds, done.p50_ms, done.p99_ms, cpu_ms
            print_row((PENNON, what, *map(figure, figures)))
            row = store.server.api.query(pennon.NAMESPACE, k=1)
    with bench.scratch() as scratch:
        datasets = [lance.write_dataset(row, scratch / str(n)) for n in range(TENANTS)]
        before = time.process_time()
        for dataset in datasets * COMMITS:
            dataset.insert(row)
        cpu_ms = 1000 * (time.process_time() - before) / TENANTS / COMMITS
    print_row(("pylance", "append one row, no sync", "", "", "", figure(cpu_ms)))


def reads(bench: Bench) -> None:
    """the other reads of records against a search, and search beside adds or with a small cache"""
    print_row(COLUMNS)
    corpus = Corpus.of(FEW)
    with bench.scratch() as folder:
        with pennon.start(folder, corpus) as store:
            quiet = _report(PENNON, "search", store.search(READERS, bench.seconds))
            _other_reads(bench, store, quiet)
            _search_beside_adds(bench, store, quiet)
            store.optimize()
        vector_bytes = TENANTS * FEW * DIMENSIONS * 4
        for share in (2, 10):
            flag = f"--cache-memory={vector_bytes // share}"
            with servers.pennon(Directory(folder), flag, role="admin") as server:
                done = Pennon(server, corpus).search(READERS, bench.seconds)
                _report(PENNON, f"1/{share} cached, {server.memory_mib():.0f} MiB", done)


def _report(store: str, what: str, done: Load) -> float:
    rate = done.requests / done.seconds
    print_row((store, what, *map(figure, (rate, done.p50_ms, done.p99_ms))))
    return rate


def _recall(store: Store, corpus: Corpus) -> float:
    vectors = np.array(corpus.vectors)

    def share(tenant: int) -> float:
        distances = np.linalg.norm(vectors - corpus.queries[tenant], axis=1)
        exact = {str(position) for position in np.argsort(distances)[:TOP]}
        return len(exact.intersection(store.nearest(tenant))) / TOP

    return mean(map(share, range(TENANTS)))


def _add(bench: Bench, store: Store) -> float:
    os.sync()
    before = store.count()
    done = store.add(CONNECTIONS, bench.seconds)
    if (added := store.count() - before) < done.requests:
        raise RuntimeError(f"{store.name} acknowledged {done.requests} records, and has {added}")
    return _report(store.name, "add", done)


def _other_reads(bench: Bench, store: Pennon, search_rate: float) -> None:
    corpus, bare = store.corpus, {"include_embedding": False}
    workloads = {
        "retrieve": store.workload(
            "retrieve",
            lambda n: {"text": corpus.query_texts[n], "vector": corpus.queries[n]} | bare,
        ),
        "get": store.workload("get", lambda n: {"id": corpus.ids[n]} | bare),
        "filtered search": store.workload(
            "search", lambda n: store.search_body(n) | {"filters": {"role": "user"}}
        ),
    }
    for name, workload in workloads.items():
        rate = _report(PENNON, name, store.apply(workload, READERS, bench.seconds))
        bench.at_most(f"the cost of a {name}, times a search's", search_rate / rate, 2)


def _search_beside_adds(bench: Bench, store: Pennon, quiet_rate: float) -> None:
    searches, adds = store.workload("search", store.search_body), []
    with ThreadPoolExecutor(TENANTS) as pool:
        searching = pool.submit(load.apply, store.server.api, searches, READERS, bench.seconds)
        for tenant in itertools.cycle(range(TENANTS)):
            if searching.done():
                break
            adds.append(pool.submit(store.tenants[tenant].add, store.new_record(tenant)))
            time.sleep(1 / STEADY_ADDS_A_SECOND)
    for add in adds:
        add.result()
    rate = _report(PENNON, f"search beside {len(adds)} adds", searching.result())
    bench.at_least("searches beside steady adds, times the quiet rate", rate / quiet_rate, 0.7)

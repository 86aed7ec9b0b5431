"""Both servers on MinIO, behind a proxy that makes it as slow as a cloud's object store."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from benches import seed, workloads
from benches.bench import COLUMNS, COLUMNS_BY_PROXY, CONNECTIONS, Bench, Result, print_row
from benches.servers import Running, pennon, reference
from benches.slow_proxy import DELAY_MS, SlowProxy
from benches.stores.pennon import Pennon
from benches.stores.store import TENANTS, Corpus
from benches.workloads import Workload
from support.api import Json
from support.minio import Minio, find_minio
from support.roots import Bucket

SIZE = 100_000
# Describes go to this many tables, each described once before so that its credentials are cached.
WARM_TABLES = 500
RECORDS = 1_000


def run(bench: Bench) -> None:
    """both servers on MinIO with 20 ms added to each request"""
    print_row(COLUMNS + COLUMNS_BY_PROXY)
    with _slowed_minio(bench) as (minio, proxy):
        _compare(bench, minio, proxy)


def records(bench: Bench) -> None:
    """one client's search, add and upsert on the same slowed MinIO"""
    print_row(COLUMNS + COLUMNS_BY_PROXY)
    corpus = Corpus.of(RECORDS)
    with _slowed_minio(bench) as (minio, proxy):
        direct = minio.new_root()
        with pennon(direct, role="admin") as server:
            Pennon(server, corpus).fill()
        root = _behind(proxy, direct)

        def p50(store: Pennon, operation: str, body_of: Callable[[int], Json]) -> float:
            workload = store.workload(operation, body_of)
            store.warm(workload)
            return bench.measure(store.server, workload, TENANTS, 1, proxy).p50_ms

        with pennon(root, "--max-staleness=1s", role="admin") as server:
            store = Pennon(server, corpus)
            stale = p50(store, "search", store.search_body)
        with pennon(root, role="admin") as server:
            store = Pennon(server, corpus)
            fresh = p50(store, "search", store.search_body)
            p50(store, "add", lambda n: {"records": [store.new_record(n)]})
            p50(
                store, "upsert", lambda n: {"records": [store.new_record(n) | {"external_id": "e"}]}
            )
    bench.at_most("ms of a warm search on slowed MinIO", fresh, DELAY_MS + 5)
    bench.at_most("ms of it with --max-staleness", stale, 5)


@contextmanager
def _slowed_minio(bench: Bench) -> Iterator[tuple[Minio, SlowProxy]]:
    program = find_minio()
    if not program:
        raise SystemExit("this suite needs MinIO; `make tools` fetches it")
    with ExitStack() as stack:
        minio = Minio(program, stack.enter_context(bench.scratch()))
        stack.callback(minio.stop)
        proxy = SlowProxy(minio.url)
        stack.callback(proxy.close)
        yield minio, proxy


def _behind(proxy: SlowProxy, root: Bucket) -> Bucket:
    return Bucket(root.uri, root.storage_options | {"aws_endpoint": proxy.url})


def _compare(bench: Bench, minio: Minio, proxy: SlowProxy) -> None:
    def new_root() -> Bucket:
        root = minio.new_root()
        seed.write_catalog(root, SIZE)
        return _behind(proxy, root)

    def measure(server: Running, workload: Workload, connections: int = CONNECTIONS) -> Result:
        return bench.measure(server, workload, SIZE, connections, proxy)

    with pennon(new_root()) as server:
        warm = measure(server, _warm_describes(server))
        measure(server, workloads.describe(WARM_TABLES), connections=1)
        measure(server, workloads.list_tables(server.api, SIZE))
        declares = measure(server, workloads.declare(SIZE))
        measure(server, workloads.declare_in_root())
    with pennon(new_root(), "--max-staleness=1s") as server:
        stale = measure(server, _warm_describes(server))
    with reference(new_root()) as server:
        measure(server, _warm_describes(server))
        measure(server, workloads.list_tables(server.api, SIZE))
        measure(server, workloads.declare(SIZE))

    bench.at_least("DeclareTable on slowed MinIO, a second", declares.rate, 300)
    bench.at_most("STS calls for a warm DescribeTable", warm.sts_requests or 0, 0)
    bench.at_most("round trips in a warm DescribeTable's p50", warm.p50_ms // DELAY_MS, 1)
    bench.at_most("round trips in its p99 with --max-staleness", stale.p99_ms // DELAY_MS, 0)


def _warm_describes(server: Running) -> Workload:
    workload = workloads.describe(WARM_TABLES)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda n: workload.requests[0].send(server.api, n), range(WARM_TABLES)))
    return workload

"""Both servers on MinIO, behind a proxy that makes it as slow as a cloud's object store."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benches import seed, workloads
from benches.bench import COLUMNS, COLUMNS_BY_PROXY, CONNECTIONS, Bench, Result, print_row
from benches.servers import Running, pennon, reference
from benches.slow_proxy import DELAY_MS, SlowProxy
from benches.workloads import Workload
from support.minio import Minio, find_minio
from support.roots import Bucket

SIZE = 100_000
# Describes go to this many tables, each described once before so that its credentials are cached.
WARM_TABLES = 500


def run(bench: Bench) -> None:
    """both servers on MinIO with 20 ms added to each request"""
    program = find_minio()
    if not program:
        raise SystemExit("this suite needs MinIO; `make tools` fetches it")
    print_row(COLUMNS + COLUMNS_BY_PROXY)
    with ExitStack() as stack:
        minio = Minio(program, stack.enter_context(bench.scratch()))
        stack.callback(minio.stop)
        proxy = SlowProxy(minio.url)
        stack.callback(proxy.close)
        _compare(bench, minio, proxy)


def _compare(bench: Bench, minio: Minio, proxy: SlowProxy) -> None:
    def new_root() -> Bucket:
        root = minio.new_root()
        seed.write_catalog(root, SIZE)
        return Bucket(root.uri, root.storage_options | {"aws_endpoint": proxy.url})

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

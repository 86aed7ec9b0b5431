"""Peak memory under the largest writes."""

from benches.bench import Bench, figure, print_row
from benches.servers import pennon
from support.large_writes import CLIENTS, MEMORY_CAP_MIB, WRITES, Crowd


def run(bench: Bench) -> None:
    """32 tenants send the largest body of a route at once, while another writes and reads"""
    print_row(("write", "", "taken", "refused", "peak MiB", "calm max s"))
    peaks = []
    for name in WRITES:
        with bench.directory(0) as root, pennon(root, role="admin") as server:
            outcome = Crowd(server.api).send([name])
            peaks.append(server.memory_mib())
        taken = outcome.statuses[200]
        figures = [taken, CLIENTS - taken, peaks[-1], max(outcome.served)]
        print_row((name, "", *map(figure, figures)))
    bench.at_most("peak MiB under the largest writes", max(peaks), MEMORY_CAP_MIB)

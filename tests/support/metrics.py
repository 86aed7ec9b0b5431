"""Reading a server's Prometheus metrics."""

from support.api import Api


def metric(api: Api, name: str, **labels: str) -> float:
    """The sum of the series of `pennon_<name>` that have these labels."""
    total = 0.0
    for line in api.send("GET", "/metrics").data.decode().splitlines():
        series, _, value = line.rpartition(" ")
        has_labels = all(f'{label}="{text}"' in series for label, text in labels.items())
        if series.partition("{")[0] == f"pennon_{name}" and has_labels:
            total += float(value)
    return total

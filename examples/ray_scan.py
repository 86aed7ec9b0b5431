"""Counts the rows of a partitioned namespace by one column, on a Ray cluster.

Usage: ray_scan.py NAMESPACE COLUMN, with PENNON_URL and PENNON_API_KEY set. Pennon only names the
partitions and vends credentials for each. The workers read the rows from storage.
"""

import json
import os
import sys
from collections.abc import Iterator
from urllib.parse import quote
from urllib.request import Request, urlopen

import lance_ray
import ray

URL, KEY = os.environ["PENNON_URL"], os.environ["PENNON_API_KEY"]


def partitions(namespace: str) -> Iterator[list[str]]:
    url, token = f"{URL}/v1/partition/{quote(namespace, safe='')}/list", None
    while True:
        body = json.dumps({"page_token": token}).encode()
        with urlopen(Request(url, body, {"x-api-key": KEY})) as reply:
            page = json.load(reply)
        yield from (partition["table_id"] for partition in page["partitions"])
        if not (token := page["page_token"]):
            return


def main(namespace: str, column: str) -> None:
    # With RAY_ADDRESS set, this joins that cluster. Otherwise it starts one on this machine.
    ray.init(include_dashboard=False, log_to_driver=False)
    connection = {"uri": URL, "headers.x-api-key": KEY}
    first, *others = [
        lance_ray.read_lance(
            namespace_impl="rest", namespace_properties=connection, table_id=id, columns=[column]
        )
        for id in partitions(namespace)
    ]
    rows = first.union(*others) if others else first
    counts = rows.groupby(column, num_partitions=1).count().take_all()
    print(json.dumps({row[column]: row["count()"] for row in counts}, sort_keys=True))


if __name__ == "__main__":
    main(*sys.argv[1:])

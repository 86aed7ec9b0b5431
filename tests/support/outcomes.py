"""Running calls side by side, and reading back what they left."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from support import clients
from support.api import Api, ApiError
from support.data import ids

OK = "ok"


def outcome(call: Callable[[], object]) -> int | str:
    """OK, or the code of the error."""
    try:
        call()
    except ApiError as error:
        return error.code
    return OK


def at_once(calls: Sequence[Callable[[], object]]) -> list[int | str]:
    """The outcome of each call, all started at the same moment."""
    start = threading.Barrier(len(calls))

    def run(call: Callable[[], object]) -> int | str:
        start.wait()
        return outcome(call)

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def stored_ids(api: Api, table: str) -> list[int]:
    """The ids in a table or a partition, read by pylance from its data files."""
    if not api.count(table):
        return []
    return ids(clients.dataset(api, table).to_table(columns=["id"]))

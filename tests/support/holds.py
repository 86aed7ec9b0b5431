"""Stopping a call at one of its requests to storage, so that a test decides a race."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from support.faults import Exchange, FaultyStorage
from support.process import wait_until


def is_data_file(sent: Exchange) -> bool:
    """Whether the request writes a file of a table's rows."""
    return sent.command == "PUT" and "/data/" in sent.target and "/__manifest/" not in sent.target


def is_table_commit(sent: Exchange) -> bool:
    """Whether the request writes a version of a table, as opposed to one of the catalog."""
    return sent.is_commit and "/__manifest/" not in sent.target


@contextmanager
def held(
    storage: FaultyStorage,
    call: Callable[[], object],
    at: Callable[[Exchange], bool],
    *,
    applied: bool = False,
) -> Iterator[Future[object]]:
    """Runs the block while `call` waits at the requests that match. The call then goes to its end.

    With `applied`, storage has acted on the request, and it is the reply that waits.
    """
    reached, released = threading.Event(), threading.Event()

    def hold(sent: Exchange) -> None:
        if released.is_set() or not at(sent):
            return sent.forward()
        reply = sent.apply_silently() if applied else None
        reached.set()
        released.wait()
        if reply is None:
            return sent.forward()
        sent.wfile.write(reply)
        return None

    with storage.following(hold), ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        try:
            wait_until(lambda: reached.is_set() or running.done(), "the call is held")
            assert reached.is_set(), f"the call was never held, and gave {running.result()}"
            yield running
        finally:
            released.set()

"""A proxy that delays and counts HTTP/1.1 requests.

It shares the cores with what is measured, so it parses nothing: bytes from a client that follow
bytes from the server start a new request.
"""

import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

DELAY_MS = 20
_CHUNK = 1 << 18


class SlowProxy:
    def __init__(self, upstream_url: str) -> None:
        # The requests so far, under `sts` and `storage`.
        self.counts = Counter(sts=0, storage=0)
        self._upstream = urlsplit(upstream_url)
        self._loop = asyncio.new_event_loop()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self._server = self._loop.run_until_complete(listening)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def wait_until_quiet(self) -> None:
        """Lets a server finish what an earlier run asked of it."""
        seen = None
        while seen != self.counts.total():
            seen = self.counts.total()
            time.sleep(0.3)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)

    async def _serve(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        replies, server = await asyncio.open_connection("127.0.0.1", self._upstream.port)
        answered = True

        async def forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            nonlocal answered
            with suppress(ConnectionError):
                while chunk := await source.read(_CHUNK):
                    is_new, answered = answered and sink is server, sink is client
                    if is_new:
                        self.counts["sts" if chunk.startswith(b"POST / ") else "storage"] += 1
                        await asyncio.sleep(DELAY_MS / 1000)
                    sink.write(chunk)
                    await sink.drain()
            sink.close()

        await asyncio.gather(forward(requests, server), forward(replies, client))

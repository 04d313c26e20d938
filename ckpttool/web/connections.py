"""Running an ASGI application in a thread, so that no client can take what training needs.

The thread shares its process's file descriptors and Python's global lock with training. So it keeps few connections,
and rests when it has had its share of processor time. Uvicorn speaks HTTP. Its own `Server` is not used, because that
accepts any number of connections, wakes ten times a second, and waits for slow clients when it ends.
"""

import asyncio
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

MAX_CONNECTIONS = 32
BACKLOG = 16
"""How many connections asyncio accepts at a time. It may do so four times before the surplus is closed."""

_MAX_REQUESTS = 256  # in progress, including those whose client has left
_TIME_SHARE, _BURST_SECONDS = 0.05, 2.0  # an open page needs a tenth of that share
_LAST_ANSWERS_SECONDS = 1.0

# Uvicorn warns of each malformed request, with which a client could fill the terminal.
log = logging.getLogger(__name__)
log.setLevel(logging.ERROR)


class ServerThread:
    """Serves `app` on a listening socket, which it owns. `on_close` runs in the thread, before the last answers."""

    def __init__(self, listener: socket.socket, app: ASGIApp, on_close: Callable[[], None]) -> None:
        self._listener, self._on_close = listener, on_close
        self._config = Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            proxy_headers=False,
            limit_concurrency=_MAX_REQUESTS,
        )
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="page", daemon=True)

    def start_once(self) -> None:
        if self._thread.ident is None and not self._closing.done():
            self._thread.start()

    def close(self) -> None:
        if not self._closing.done():
            self._closing.set_result(None)
        if self._thread.is_alive():
            self._thread.join(5 * _LAST_ANSWERS_SECONDS)
        else:
            self._listener.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_RestingSelector(self._closing))) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        state = ServerState()
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self._config, state, {}), sock=self._listener, backlog=BACKLOG
        )
        await asyncio.wrap_future(self._closing)
        server.close()
        self._on_close()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=_LAST_ANSWERS_SECONDS)
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0.01)  # lets the requests of those connections end


class _Connection(H11Protocol):
    """An HTTP connection that closes another if there are too many: the oldest idle one, or else the oldest.

    Refusing the new one instead would let a few silent clients lock the user out.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.logger, self.access_log, self.opened = log, False, time.perf_counter()
        others = [each for each in self.connections if isinstance(each, _Connection) and not each.is_dropped]
        if len(others) >= MAX_CONNECTIONS:
            dropped = min(others, key=lambda each: (each.is_busy, each.opened))
            dropped.is_dropped = True
            dropped.transport.abort()
        self.is_dropped: bool = False
        super().connection_made(transport)

    @property
    def is_busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete


class _RestingSelector(selectors.DefaultSelector):
    """A selector that first sleeps off any processor time that its thread has used beyond its share.

    An event loop calls it between any two rounds of work, so this covers accepting, parsing and answering alike.
    """

    def __init__(self, closing: Future[None]) -> None:
        super().__init__()
        self._is_closing = threading.Event()
        closing.add_done_callback(lambda _: self._is_closing.set())
        self._credit, self._clock, self._used = _BURST_SECONDS, time.monotonic(), time.thread_time()

    def select(self, timeout: float | None = None) -> Any:
        clock, used = time.monotonic(), time.thread_time()
        self._credit = min(self._credit + _TIME_SHARE * (clock - self._clock), _BURST_SECONDS) - (used - self._used)
        self._clock, self._used = clock, used
        if self._credit < 0:
            self._is_closing.wait(-self._credit / _TIME_SHARE)
        return super().select(timeout)

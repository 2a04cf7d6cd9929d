"""A TCP proxy that goes silent on demand, as a network does. It has its own thread, so it outlasts a blocked loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from .ports import free_port


class StallingProxy:
    """Forwards `port` to `target_port`, both on loopback. Each control has taken effect when it returns."""

    def __init__(self, target_port: int) -> None:
        self.port = free_port()
        self.held = 0  # how many reads are waiting at a stall; a test can wait for this before it drops them
        self.replies_cut = 0
        self._target_port = target_port
        self._cut_after: bytes | None = None
        self._requests, self._replies, self._closing = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._connections: set[asyncio.Task[None]] = set()

    def __enter__(self) -> Self:
        listening: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)], daemon=True)
        self._thread.start()
        self._loop = listening.result()
        self.resume()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def stall(self, *, requests: bool = True, replies: bool = True) -> None:
        """Holds back the chosen directions, on old and new connections, and lets the other flow."""
        self._call(self._requests.clear if requests else self._requests.set)
        self._call(self._replies.clear if replies else self._replies.set)

    def resume(self) -> None:
        """Delivers what was held back."""
        self.stall(requests=False, replies=False)

    def drop_connections(self) -> None:
        """Cuts the open connections and loses what they held. A stall stays in force for new ones."""
        asyncio.run_coroutine_threadsafe(self._drop(), self._loop).result()

    def cut_reply_to(self, marker: bytes | None) -> None:
        """The next request that contains `marker` is delivered, and its connection is cut when the reply comes."""
        self._cut_after = marker

    def _call(self, action: Callable[[], None]) -> None:
        async def call() -> None:
            action()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _serve(self, listening: Future[asyncio.AbstractEventLoop]) -> None:
        try:
            server = await asyncio.start_server(self._accept, "127.0.0.1", self.port)
        except OSError as error:
            listening.set_exception(error)
            return
        listening.set_result(asyncio.get_running_loop())
        await self._closing.wait()
        server.close()
        await self._drop()

    async def _drop(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._forward(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(lambda _: writer.close())
        connection.add_done_callback(self._connections.discard)

    async def _forward(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target_port)
            connection, marked = asyncio.current_task(), False

            def see_request(data: bytes) -> bool:
                nonlocal marked
                if self._cut_after is not None and self._cut_after in data:
                    self._cut_after, marked = None, True
                return True

            def see_reply(_: bytes) -> bool:
                if marked and not connection.cancelling():
                    self.replies_cut += 1
                    connection.cancel()
                return not marked

            try:
                async with asyncio.TaskGroup() as copies:
                    copies.create_task(self._copy(from_client, to_server, self._requests, see_request))
                    copies.create_task(self._copy(from_server, to_client, self._replies, see_reply))
            except asyncio.CancelledError:
                to_client.transport.abort()
                to_server.transport.abort()
                raise
            finally:
                to_server.close()

    async def _copy(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        flowing: asyncio.Event,
        passes: Callable[[bytes], bool],
    ) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                stalled = not flowing.is_set()
                self.held += stalled
                try:
                    await flowing.wait()
                finally:
                    self.held -= stalled
                if passes(data):
                    writer.write(data)
                    await writer.drain()
        await flowing.wait()  # a silent network hides a hang-up too
        with contextlib.suppress(OSError):
            writer.write_eof()

"""A mock vendor on loopback that notes what reaches it."""

import asyncio
import contextlib
import inspect
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web


@dataclass
class Call:
    path: str
    body: object
    headers: dict
    query: dict
    at: float
    status: int | None = None


class Vendor:
    """`answer(call)`, plain or async, gives a JSON value, a status, or a status and headers."""

    def __init__(self, answer=None, latency=0.0):
        self.answer, self.latency = answer or (lambda call: 200), latency
        self.calls: list[Call] = []
        self.in_flight = self.peak = 0
        self.url = ""

    async def _handle(self, request):
        text = await request.text()
        call = Call(request.path, text and json.loads(text), request.headers, dict(request.query), time.monotonic())
        self.calls.append(call)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await asyncio.sleep(self.latency)
            reply = self.answer(call)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        reply = (reply, {}) if isinstance(reply, int) else reply
        is_status = isinstance(reply, tuple)
        call.status = reply[0] if is_status else 200
        return web.Response(status=reply[0], headers=reply[1]) if is_status else web.json_response(reply)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[Vendor]:
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

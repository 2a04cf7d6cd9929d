"""Serves the monitoring routes from a thread, so that a page which blocks the loop is not taken for a dead process."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
from collections.abc import AsyncIterator

import uvicorn
from starlette.applications import Starlette

from orchestrator.errors import InvalidInput
from orchestrator.monitoring.routes import monitoring_routes
from orchestrator.runtime import Runtime

log = logging.getLogger("orchestrator")


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InvalidInput(
            f"Cannot listen on {host}:{port}: {cause}. Check --host, or choose another --port."
        ) from None


def url_of(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@contextlib.asynccontextmanager
async def monitoring_server(runtime: Runtime, host: str, port: int, *, deployment: bool) -> AsyncIterator[str]:
    """Gives its URL."""
    with listen(host, port) as listener:
        url = url_of(host, listener)
        app = Starlette(routes=monitoring_routes(runtime, deployment=deployment, has_loops=True))
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=([listener],), name="monitoring", daemon=True)
        thread.start()
        log.info("Health and metrics at %s", url)
        try:
            yield url
        finally:
            server.should_exit = True
            await asyncio.to_thread(thread.join, 2)

"""Serves the monitoring routes from a thread, so that a page which blocks the loop is not taken for a dead process."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import AsyncIterator

import uvicorn
from starlette.applications import Starlette

from orchestrator.errors import InvalidInput
from orchestrator.monitoring.routes import monitoring_routes
from orchestrator.runtime import Runtime

log = logging.getLogger("orchestrator")


@contextlib.asynccontextmanager
async def monitoring_server(runtime: Runtime, host: str, port: int, *, deployment: bool) -> AsyncIterator[int]:
    """Gives the port, which the system picks if `port` is 0."""
    is_v6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        raise InvalidInput(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None
    with listener:
        port = listener.getsockname()[1]
        app = Starlette(routes=monitoring_routes(runtime, deployment=deployment, has_loops=True))
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=([listener],), name="monitoring", daemon=True)
        thread.start()
        log.info("Health and metrics at http://%s:%d", f"[{host}]" if is_v6 else host, port)
        try:
            yield port
        finally:
            server.should_exit = True
            await asyncio.to_thread(thread.join, 2)

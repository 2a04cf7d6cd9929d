"""The console as a service."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router

from orchestrator.client import Client
from orchestrator.console.app import console_app
from orchestrator.console.guard import Guard, is_loopback
from orchestrator.console.refusals import Refused
from orchestrator.errors import InvalidInput
from orchestrator.monitoring.routes import monitoring_routes
from orchestrator.monitoring.server import listen, url_of
from orchestrator.runtime import Runtime, alongside
from orchestrator.services import Service

log = logging.getLogger("orchestrator.console")
DEFAULT_PORT = 8080


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _monitoring(runtime: Runtime) -> list[Route]:
    """Probes send no token and any Host. The metrics name jobs, so they are guarded like the API."""
    routes, guard = {route.path: route for route in monitoring_routes(runtime)}, Guard(runtime.settings)
    scrape = routes.pop("/metrics").endpoint

    async def guarded_scrape(request: Request) -> Response:
        try:
            guard.check_route(request)
            await guard.access(request)
        except Refused as refusal:
            return refusal.response()
        metrics: Response = await scrape(request)
        return metrics

    return [*routes.values(), Route("/metrics", guarded_scrape)]


def console_service(
    host: str = "127.0.0.1", port: int = DEFAULT_PORT, *, on_ready: Callable[[str], object] | None = None
) -> Service:
    """Port 0 takes any free one. `on_ready` is given the URL."""

    async def serve(runtime: Runtime) -> None:
        if not is_loopback(host) and not Guard(runtime.settings).checks_identity:
            raise InvalidInput(
                f"The console needs a token to listen on {host}. Set ORCHESTRATOR_CONSOLE_TOKEN to a long random text."
            )
        client = Client(settings=runtime.settings)
        app = Router([*_monitoring(runtime), Mount("", console_app(client, closing=runtime.stopping))])
        config = uvicorn.Config(
            app, log_config=None, log_level="warning", lifespan="off", proxy_headers=False, timeout_graceful_shutdown=5
        )
        server = _Server(config)

        async def stop() -> None:
            await runtime.stopping.wait()
            server.should_exit = True

        with listen(host, port) as listener:
            async with client.database:
                url = url_of(host, listener)
                log.info("The console is at %s", url)
                if on_ready:
                    on_ready(url)
                await alongside(server.serve([listener]), stop())

    return serve

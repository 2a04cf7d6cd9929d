"""The console and its API as one ASGI app."""

import asyncio
import functools
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from orchestrator.client import Client
from orchestrator.console.api import ENDPOINTS
from orchestrator.console.endpoints import Call, Endpoint
from orchestrator.console.guard import Authorize, Guard, Guarded
from orchestrator.console.openapi import openapi_document
from orchestrator.console.refusals import Refused, refusal_for

MAX_BODY = 32 * 1024 * 1024
_STATIC = Path(__file__).parent / "static"


def console_app(
    client: Client, *, authorize: Authorize | None = None, closing: asyncio.Event | None = None
) -> Starlette:
    """Mount it under any path, and keep `client` open while it serves.

    With no token in the client's settings it answers this machine only. `authorize` lets the host app decide
    instead: given the request, it returns "write", "read" or None. Setting `closing` ends streams and waits.
    """
    guard, closed = Guard(client.settings, authorize), closing or asyncio.Event()
    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoint in ENDPOINTS:
        paths.setdefault(endpoint.path, {})[endpoint.method] = endpoint

    async def answer(methods: dict[str, Endpoint], request: Request) -> Response:
        endpoint = methods["GET" if request.method == "HEAD" else request.method]
        try:
            return await endpoint.answer(Call(client, await guard.access(request), closed, request.headers), request)
        except Exception as error:
            if refusal := refusal_for(error):
                return refusal.response()
            raise

    return Starlette(
        routes=[
            Route("/", _index),
            Route("/api/openapi.json", _openapi),
            *(Route(path, functools.partial(answer, methods), methods=methods) for path, methods in paths.items()),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ],
        middleware=[Middleware(Guarded, guard)],
        exception_handlers={HTTPException: _no_such_route},
        max_body_size=MAX_BODY,
    )


async def _index(_: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


_document = functools.cache(lambda: openapi_document(ENDPOINTS))


async def _openapi(_: Request) -> Response:
    return JSONResponse(_document())


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = Refused(error.status_code, f"{error.detail}. See api/openapi.json.").response()
    response.headers.update(error.headers or {})
    return response

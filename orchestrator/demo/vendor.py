"""A stand-in for a data vendor's bulk API, with the usual faults. They depend on the records, so runs are alike."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import click
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

INDUSTRIES = ("Agriculture", "Banking", "Construction", "Education", "Energy", "Health", "Logistics", "Retail")


def vendor_api() -> Starlette:
    """`POST /bulk` takes `[{"id", "name"}]` and returns `[{"id", "industry"}]`."""
    told_to_retry: set[str] = set()

    async def bulk(request: Request) -> JSONResponse:
        try:
            names = {int(account["id"]): account["name"].strip() for account in await request.json()}
        except ValueError, TypeError, LookupError, AttributeError:
            return JSONResponse({"error": 'Send a JSON array like [{"id": 1, "name": "Acme"}]'}, 400)
        if not all(names.values()):
            return JSONResponse({"error": "A name is blank"}, 422)
        key = request.headers.get("Idempotency-Key", "")
        if key not in told_to_retry and any(id % 12_000 == 900 for id in names):
            told_to_retry.add(key)
            return JSONResponse({"error": "Overloaded, try again"}, 503)
        told_to_retry.discard(key)
        listed = (id for id, name in names.items() if not name.startswith("Unlisted"))
        return JSONResponse([{"id": id, "industry": INDUSTRIES[id % len(INDUSTRIES)]} for id in listed])

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    return Starlette(routes=[Route("/bulk", bulk, methods=["POST"]), Route("/health", health)])


@contextlib.contextmanager
def vendor_on_loopback() -> Iterator[str]:
    """Serves from a thread, and yields the URL."""
    server = uvicorn.Server(uvicorn.Config(vendor_api(), log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="vendor", daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(2)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8900, show_default=True)
def main(host: str, port: int) -> None:
    """Serve the demo's flaky vendor API."""
    uvicorn.run(vendor_api(), host=host, port=port, access_log=False)


if __name__ == "__main__":
    main()

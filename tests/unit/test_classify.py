import socket
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

import aiohttp
import asyncpg
import httpx
import httpx2
import pydantic
import pytest
import requests

from orchestrator.errors import InvalidInput
from orchestrator.jobs.classify import Verdict, classify
from orchestrator.jobs.errors import RetryableError, Snooze, TerminalError

every_library = pytest.mark.parametrize("library", ["httpx", "httpx2", "aiohttp", "requests", "urllib"])


class Vendor(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/hang":
            self.rfile.read()  # Until the client gives up.
        elif url.path != "/drop":
            self.send_response(int(url.path[1:]))
            for after in parse_qs(url.query).get("after", []):
                self.send_header("Retry-After", after)
            self.send_header("Content-Length", "9")
            self.end_headers()
            self.wfile.write(b"bad\nname\0")

    def log_message(self, format: str, *args: object) -> None:
        """Keeps the test output quiet."""


@pytest.fixture(scope="module")
def vendor() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Vendor) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("no_proxy", "127.0.0.1")


async def post(library: str, url: str, timeout: float = 30) -> Verdict:
    try:
        if library == "aiohttp":
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout)) as client:
                await client.post(url, raise_for_status=True)
        elif library == "urllib":
            urllib.request.urlopen(url, b"", timeout)
        else:
            module = {"httpx": httpx, "httpx2": httpx2, "requests": requests}[library]
            module.post(url, timeout=timeout).raise_for_status()
    except Exception as error:
        return classify(error)
    pytest.fail("The request succeeded.")


def summary(verdict: Verdict) -> str:
    return " ".join([verdict.kind, *(flag for flag in ("throttled", "oversized", "outage") if getattr(verdict, flag))])


@every_library
async def test_statuses(library: str, vendor: str) -> None:
    expected = {
        400: "terminal",
        401: "fatal",
        403: "fatal",
        408: "retry oversized outage",
        413: "terminal oversized",
        429: "retry throttled",
        503: "retry outage",
        504: "retry oversized outage",
    }
    assert {status: summary(await post(library, f"{vendor}/{status}")) for status in expected} == expected


@every_library
async def test_the_message_has_no_query(library: str, vendor: str) -> None:
    method = "" if library == "urllib" else "POST "
    body = "" if library in ("urllib", "aiohttp") else ": bad name\ufffd"
    verdict = await post(library, f"{vendor}/422?who=ann")
    assert verdict.message == f"HTTP 422 Unprocessable Content from {method}{vendor}/422{body}"


@every_library
async def test_retry_after(library: str, vendor: str) -> None:
    now = datetime.now(UTC)
    past, far = (format_datetime(now + timedelta(days=days), usegmt=True) for days in (-1, 9))
    for header, after in {"7": 7, "9" * 400: 86400, "soon": None, "nan": None, past: 0, far: 86400}.items():
        assert (await post(library, f"{vendor}/429?after={quote(header)}")).after == after


@every_library
async def test_network_failures(library: str, vendor: str) -> None:
    assert summary(await post(library, f"{vendor}/hang", 0.2)) == "retry oversized outage"
    assert summary(await post(library, f"{vendor}/drop")) == "retry outage"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        verdict = await post(library, f"http://127.0.0.1:{closed.getsockname()[1]}/?token=hunter2")
    assert summary(verdict) == "retry outage"
    assert "hunter2" not in verdict.message


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (asyncpg.UniqueViolationError("x"), "terminal"),
        (asyncpg.NumericValueOutOfRangeError("x"), "terminal"),
        (asyncpg.UndefinedColumnError("x"), "terminal"),
        (asyncpg.DeadlockDetectedError("x"), "retry"),
        (asyncpg.SerializationError("x"), "retry"),
        (asyncpg.InvalidCachedStatementError("x"), "retry"),
        (asyncpg.ConnectionDoesNotExistError("x"), "retry outage"),
        (asyncpg.AdminShutdownError("x"), "retry outage"),
        (asyncpg.InterfaceError("connection is closed"), "retry outage"),
        (asyncpg.QueryCanceledError("x"), "retry oversized outage"),
        (requests.HTTPError("without a response"), "retry"),
        (httpx.ConnectTimeout("x"), "retry outage"),
        (InvalidInput("x"), "terminal"),
        (ExceptionGroup("", [TerminalError("x"), ExceptionGroup("", [ConnectionError()])]), "retry outage"),
        (ExceptionGroup("", [TerminalError("x"), TerminalError("y")]), "terminal"),
    ],
)
def test_other_errors(error: Exception, expected: str) -> None:
    assert summary(classify(error)) == expected


def test_our_own_errors() -> None:
    assert classify(RetryableError("busy", after="2m")) == Verdict("retry", "busy", 120)
    assert classify(TerminalError("no\nplan")) == Verdict("terminal", "no plan")
    assert classify(Snooze(timedelta(seconds=5))) == Verdict("snooze", "Snoozed for 5s", 5)


def test_validation_names_fields_without_their_values() -> None:
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.create_model("Account", age=(int, ...), name=(str, ...))(age="hunter2")
    verdict = classify(caught.value)
    assert verdict.kind == "terminal"
    assert "age: Input should be a valid integer" in verdict.message
    assert "name: Field required" in verdict.message
    assert "hunter2" not in verdict.message


def test_an_unknown_error_takes_the_verdict_of_its_cause() -> None:
    error = RuntimeError("lookup failed")
    error.__context__ = TerminalError("no plan")
    assert classify(error) == Verdict("retry", "RuntimeError: lookup failed")
    error.__cause__ = error.__context__
    assert classify(error) == Verdict("terminal", "RuntimeError: lookup failed (caused by no plan)")


def test_a_broken_exception_is_retried() -> None:
    class Broken(Exception):
        def __str__(self) -> str:
            raise RuntimeError

    error = Broken()
    error.__cause__ = error
    assert classify(error) == Verdict("retry", "Broken")


def test_no_heavy_library_is_imported() -> None:
    modules = "orchestrator.jobs.classify, orchestrator.jobs.exact, orchestrator.cli.ids_file"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydantic", "asyncpg", "httpx", "httpx2", "aiohttp", "requests", "urllib.request"} & set(loaded)

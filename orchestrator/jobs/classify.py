"""Decides what an exception means for a page. Libraries are recognised by class name, so none is imported."""

import errno
import functools
import http
import re
import time
from dataclasses import dataclass, replace
from datetime import UTC
from typing import Any, Literal
lazy from email.utils import parsedate_to_datetime

from orchestrator.errors import InvalidInput
from orchestrator.jobs.errors import RetryableError, Snooze, TerminalError, Throttled
from orchestrator.jobs.text import clean

Kind = Literal["retry", "terminal", "fatal", "snooze"]


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: Kind
    message: str
    after: float | None = None
    """Seconds to wait, when the error says."""
    throttled: bool = False
    """The dependency asked us to slow down."""
    oversized: bool = False
    """A smaller page may pass."""
    outage: bool = False
    """Evidence that the dependency is down."""


_LONGEST_WAIT = 86400.0
_EXCERPT = 300
_DEEPEST = 20  # Causes can form a cycle.

_RETRY = Verdict("retry", "")
_TERMINAL = Verdict("terminal", "")
_DOWN = Verdict("retry", "", outage=True)
_TIMEOUT = Verdict("retry", "", outage=True, oversized=True)

# The nearest class in an error's ancestry decides. A timeout while connecting says nothing about the page's size.
_BY_CLASS = {
    name: verdict
    for verdict, names in (
        (_RETRY, "httpx.PoolTimeout asyncpg.InvalidCachedStatementError asyncpg.OutdatedSchemaCacheError"),
        (
            _TERMINAL,
            """httpx.InvalidURL httpx.UnsupportedProtocol aiohttp.InvalidURL aiohttp.NonHttpUrlClientError
            requests.InvalidURL requests.MissingSchema requests.InvalidSchema asyncpg.DataError""",
        ),
        (
            _DOWN,
            """builtins.ConnectionError socket.gaierror ssl.SSLError http.IncompleteRead http.BadStatusLine
            httpx.ConnectTimeout httpx.NetworkError httpx.RemoteProtocolError httpx.ProxyError
            aiohttp.ConnectionTimeoutError aiohttp.ClientConnectionError aiohttp.ClientPayloadError
            requests.ConnectionError requests.ChunkedEncodingError urllib.URLError""",
        ),
        (_TIMEOUT, "builtins.TimeoutError httpx.TimeoutException aiohttp.ServerTimeoutError requests.Timeout"),
    )
    for name in names.split()
}
# By SQLSTATE, or else by its class, the first two characters.
_BY_SQLSTATE = {
    **dict.fromkeys(("0A", "21", "22", "23", "27", "2B", "3F", "42", "44", "54", "P0"), _TERMINAL),
    **dict.fromkeys(("08", "53", "57", "58"), _DOWN),
    "57014": _TIMEOUT,
}
_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# In a group, anything that may yet pass outranks a terminal error, so that no record is given up early.
_PRECEDENCE = ("fatal", "retry", "snooze", "terminal")


def classify(error: BaseException) -> Verdict:
    """Never raises. What is not recognised is retried."""
    return _classify(error, _DEEPEST) or Verdict("retry", _describe(error))


def _classify(error: BaseException, depth: int) -> Verdict | None:
    if depth == 0:
        return None
    if isinstance(error, BaseExceptionGroup):
        return _of_group(error, depth)
    try:
        verdict = _recognise(error)
    except Exception:  # A subclass or a mock need not have the attributes of the real thing.
        verdict = None
    if verdict is None and error.__cause__ is not None and (cause := _classify(error.__cause__, depth - 1)):
        return replace(cause, message=_line(f"{_describe(error, 500)} (caused by {cause.message})"))
    return verdict


def _recognise(error: Any) -> Verdict | None:
    if isinstance(error, Snooze):
        return Verdict("snooze", _text(error), error.delay)
    if isinstance(error, RetryableError):
        return Verdict(
            "retry", _text(error) or _describe(error), getattr(error, "after", None), isinstance(error, Throttled)
        )
    if isinstance(error, TerminalError | InvalidInput):
        return Verdict("terminal", _text(error) or _describe(error))
    names = _ancestry(error.__class__)
    if "pydantic_core.ValidationError" in names:
        return Verdict("terminal", _invalid_fields(error))
    if verdict := _of_response(error, names):
        return verdict
    template = _template(error, names)
    return template and replace(template, message=_describe(error))


@functools.lru_cache(maxsize=512)
def _ancestry(kind: type) -> tuple[str, ...]:
    return tuple(
        f"{base.__module__.partition('.')[0].replace('httpx2', 'httpx')}.{base.__name__}" for base in kind.__mro__
    )


def _template(error: Any, names: tuple[str, ...]) -> Verdict | None:
    for name in names:
        if name in _BY_CLASS:
            return _BY_CLASS[name]
    if "asyncpg.PostgresError" in names:
        state = error.sqlstate or ""
        return _BY_SQLSTATE.get(state) or _BY_SQLSTATE.get(state[:2], _RETRY)
    if "asyncpg.InterfaceError" in names:
        text = _text(error)
        return _DOWN if "closed" in text else _TERMINAL if "the server expects" in text else _RETRY
    # asyncio reports a host whose addresses all refuse as a bare OSError.
    if isinstance(error, OSError) and (error.errno in _UNREACHABLE or "Connect call failed" in _text(error)):
        return _DOWN
    return None


def _of_response(error: Any, names: tuple[str, ...]) -> Verdict | None:
    # `_content` is the body only if it was read already; `content` could block on the network.
    if "httpx.HTTPStatusError" in names or "requests.HTTPError" in names:
        response = error.response
        method = getattr(error.request, "method", None)
        url = getattr(error.request, "url", None)
        return _of_status(response.status_code, response.headers, method, url, getattr(response, "_content", None))
    if "aiohttp.ClientResponseError" in names:
        request = error.request_info
        method, url = getattr(request, "method", None), getattr(request, "url", None)
        # aiohttp also uses this class for a reply it cannot parse, with the status 400 or the reply's own.
        if error.status < 400 or error.__cause__ is not None:
            return Verdict("retry", _line(f"{type(error).__name__}: {error.message}{_origin(method, url)}"))
        return _of_status(error.status, error.headers, method, url, None)
    if "urllib.HTTPError" in names:
        return _of_status(error.code, error.headers, None, error.filename, None)
    # Vendors' SDKs raise errors of their own, which carry the response.
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int) and status >= 400:
        return _of_status(status, error.response.headers, None, None, getattr(error.response, "_content", None))
    return None


def _of_status(status: int, headers: Any, method: str | None, url: object, body: object) -> Verdict:
    message = f"HTTP {status} {_PHRASES.get(status, '')}".rstrip() + _origin(method, url)
    if isinstance(body, bytes) and (excerpt := _line(body[:8192].decode(errors="replace"), _EXCERPT)):
        message += f": {excerpt}"
    retry = status in (408, 429) or status >= 500
    return Verdict(
        "retry" if retry else "fatal" if status in (401, 403) else "terminal",
        _line(message),
        after=_retry_after(headers.get("Retry-After")) if retry and headers else None,
        throttled=status == 429,
        oversized=status in (408, 413, 504),
        outage=status == 408 or status >= 500,
    )


_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}


def _origin(method: str | None, url: object) -> str:
    if not url:
        return ""
    address = re.sub(r"://[^/]*@", "://", re.split(r"[?#]", str(url), maxsplit=1)[0], count=1)
    return f" from {method} {address}" if method else f" from {address}"


def _retry_after(header: str | None) -> float | None:
    if not header:
        return None
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", header):
        return min(float(header), _LONGEST_WAIT)
    try:
        moment = parsedate_to_datetime(header)
    except ValueError, OverflowError:
        return None
    return min(max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time(), 0.0), _LONGEST_WAIT)


def _invalid_fields(error: Any) -> str:
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    shown = []
    for problem in problems[:10]:
        # These two quote the input in their text.
        text = re.sub(r"(?<=^Input tag )'.*' (?=found using)|(?<=valid UUID),.*", "", problem["msg"][:500])
        shown.append(f"{'.'.join(map(str, problem['loc'])) or error.title}: {text}")
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return _line(f"ValidationError: {'; '.join(shown)}")


def _of_group(group: BaseExceptionGroup[BaseException], depth: int) -> Verdict:
    verdicts = [_classify(error, depth - 1) or Verdict("retry", _describe(error)) for error in group.exceptions]
    first = min(verdicts, key=lambda verdict: _PRECEDENCE.index(verdict.kind))
    return replace(
        first,
        after=max((verdict.after for verdict in verdicts if verdict.after is not None), default=None),
        throttled=any(verdict.throttled for verdict in verdicts),
        oversized=any(verdict.oversized for verdict in verdicts),
        outage=any(verdict.outage for verdict in verdicts),
    )


def _describe(error: BaseException, limit: int = 2000) -> str:
    name, text = type(error).__name__, _text(error)
    return _line(f"{name}: {text}" if text else name, limit)


def _text(error: BaseException) -> str:
    try:
        return _line(str(error))
    except Exception:
        return ""


def _line(text: str, limit: int = 2000) -> str:
    return " ".join(clean(text, limit).split())

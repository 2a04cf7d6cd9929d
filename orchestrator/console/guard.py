"""Who may do what. Every request passes here, whether we serve it or the user's own app does."""

import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable
from typing import Literal

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.console.refusals import Refused
from orchestrator.errors import InvalidInput
from orchestrator.settings import Settings

Access = Literal["read", "write"]
Authorize = Callable[[Request], Awaitable[Access | None]]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d+)?")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _host_name(header: str) -> str:
    found = _HOST.fullmatch(header.strip().lower())
    return (found[1] or found[2]) if found else ""


class Guard:
    def __init__(self, settings: Settings, authorize: Authorize | None = None) -> None:
        if settings.console_token and settings.console_token == settings.console_read_token:
            raise InvalidInput("ORCHESTRATOR_CONSOLE_READ_TOKEN must differ from ORCHESTRATOR_CONSOLE_TOKEN.")
        tokens: dict[Access, str | None] = {"write": settings.console_token, "read": settings.console_read_token}
        if not all(token.isascii() and token.isprintable() for token in tokens.values() if token):
            raise InvalidInput("The console's tokens travel in a header, so use only printable ASCII in them.")
        self._tokens = {access: token.encode() for access, token in tokens.items() if token}
        self._authorize = authorize
        self._hosts = {_host_name(host) for host in (settings.console_hosts or "").split(",") if host.strip()}
        if "" in self._hosts:
            raise InvalidInput("ORCHESTRATOR_CONSOLE_HOSTS must list host names, like ops.example.com,console.")

    @property
    def checks_identity(self) -> bool:
        return bool(self._tokens or self._authorize)

    def check_route(self, request: Request) -> None:
        """How the request came: from where, under which name, and sent by which site."""
        headers = request.headers
        host = _host_name(headers.get("host", ""))
        # DNS rebinding needs a name, so a bare address is safe wherever a token is asked for.
        if not (is_loopback(host) or host in self._hosts or (self.checks_identity and _address(host))):
            raise Refused(403, "This host name is not allowed. Add it to ORCHESTRATOR_CONSOLE_HOSTS.")
        if not self.checks_identity:
            direct = request.client and is_loopback(request.client.host)
            if not direct or any(name in headers for name in _PROXY_HEADERS):
                raise Refused(403, "Only this machine may connect, with no proxy. Set ORCHESTRATOR_CONSOLE_TOKEN.")
        if request.method not in ("GET", "HEAD") and _is_cross_site(request):
            raise Refused(403, "Requests from other sites are refused. Use the console's own page, or a server.")

    async def access(self, request: Request) -> Access:
        if not self.checks_identity:
            return "write"
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        for access, token in self._tokens.items():
            if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), token):
                return access
        if self._authorize and (granted := await self._authorize(request)) in ("read", "write"):
            return granted
        if not self._tokens:
            raise Refused(403, "You are not allowed here. Sign in to the application that hosts this console.")
        raise Refused(401, "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`.")


def _is_cross_site(request: Request) -> bool:
    """Browsers say where a request comes from. Other clients say nothing, and no other site can drive them."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != request.headers["host"].lower()


class Guarded:
    """Middleware that applies `Guard.check_route`, and tells browsers to run nothing but our own files."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self._app
        if scope["type"] == "http":
            try:
                self._guard.check_route(Request(scope))
            except Refused as refusal:
                app = refusal.response()
        await app(scope, receive, send_with_headers)

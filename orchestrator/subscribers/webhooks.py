"""Posts status events to a URL, signed as Standard Webhooks specifies.

Any part of a URL may be a credential, so no error or log line made here holds it, or anything the endpoint answered.
"""

import base64
import contextlib
import contextvars
import hmac
import logging
import time
from collections.abc import Sequence
from typing import Self

import httpx2
from orchestrator_events import JobStatus

from orchestrator.jobs.classify import classify
from orchestrator.jobs.errors import RetryableError, TerminalError

_DRAINED_BYTES = 64 * 1024  # Reading a short reply to its end keeps the connection for the next event.

# httpx2 logs each request's URL. The app's own requests still are logged.
_posting = contextvars.ContextVar("posting", default=False)
logging.getLogger("httpx2").addFilter(lambda _: not _posting.get())


class Endpoint:
    """Open it with `async with`; `post` is then a subscriber's handler."""

    def __init__(self, url: str, keys: Sequence[bytes]) -> None:
        self._url, self._keys = url, keys

    async def __aenter__(self) -> Self:
        self._client = httpx2.AsyncClient(
            follow_redirects=False,
            timeout=None,  # The subscriber's timeout covers the whole exchange, and its concurrency the connections.
            limits=httpx2.Limits(max_connections=None),
            headers={"user-agent": "heartbeat-orchestrator", "content-type": "application/json"},
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def post(self, status: JobStatus) -> None:
        body = status.model_dump_json().encode()
        quiet = _posting.set(True)
        try:
            async with self._client.stream(
                "POST", self._url, content=body, headers=self._sign(status.id, body)
            ) as response:
                await _drain(response)
        except Exception as error:
            cause = f": {error}" if isinstance(error, httpx2.ConnectError) else ""
            raise RetryableError(f"The webhook could not be reached. {type(error).__name__}{cause}") from None
        finally:
            _posting.reset(quiet)
        if not response.is_success:
            raise _refusal(response)

    def _sign(self, id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signed = f"{id}.{now}.".encode() + body
        signatures = (f"v1,{base64.b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in self._keys)
        return {"webhook-id": id, "webhook-timestamp": now, "webhook-signature": " ".join(signatures)}


async def _drain(response: httpx2.Response) -> None:
    with contextlib.suppress(httpx2.TransportError):  # The status line is the answer.
        async for _ in response.aiter_raw():
            if response.num_bytes_downloaded > _DRAINED_BYTES:
                break


def _refusal(response: httpx2.Response) -> Exception:
    """Even a 404 or a 401 is retried, since a receiver that is being deployed answers so."""
    code = response.status_code
    answer = f"The webhook answered HTTP {code} {httpx2.codes.get_reason_phrase(code)}".rstrip()
    if code == 410:
        return TerminalError(f"{answer}, so it wants no more events. Remove it from the webhooks file.")
    if 300 <= code < 400:
        return RetryableError(f"{answer}. Redirects are not followed, so configure the final URL.")
    # Never less than a second, so that `Retry-After: 0` cannot spend every attempt at once.
    after = classify(httpx2.HTTPStatusError("", request=response.request, response=response)).after
    return RetryableError(answer, after=None if after is None else max(after, 1))

"""The error that httpx2 raises for a status."""

import httpx2


def http_error(status: int) -> httpx2.HTTPStatusError:
    request = httpx2.Request("POST", "http://127.0.0.1/bulk")
    return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status, request=request))

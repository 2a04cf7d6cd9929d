"""Errors as HTTP answers: a status, and `{"error": "cause and remedy"}`."""

import asyncpg
from pydantic import ValidationError
from starlette.responses import JSONResponse

from orchestrator.errors import Conflict, NotFound, OrchestratorError, Unavailable
from orchestrator.jobs.text import clean
from orchestrator.store.database import is_transient

_STATUSES = {NotFound: 404, Conflict: 409, Unavailable: 503, OrchestratorError: 400}


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> JSONResponse:
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else None
        return JSONResponse({"error": clean(str(self))}, self.status, headers)


def invalid_request(error: ValidationError) -> Refused:
    """Names the fields, and never repeats a value, which may be a secret."""
    problems = [
        f"{'.'.join(map(str, problem['loc']))[:100] or 'body'}: {problem['msg']}"
        for problem in error.errors(include_input=False, include_url=False)[:5]
    ]
    return Refused(400, f"Invalid request. {'; '.join(problems)}. See api/openapi.json.")


def refusal_for(error: Exception) -> Refused | None:
    """None for a fault of our own."""
    if isinstance(error, Refused):
        return error
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Refused(status, str(error))
    if isinstance(error, asyncpg.UndefinedTableError | asyncpg.InvalidSchemaNameError):
        return Refused(503, "The schema is missing or out of date. Run `orchestrator migrate`.")
    if isinstance(error, asyncpg.InvalidAuthorizationSpecificationError | asyncpg.InvalidCatalogNameError):
        return Refused(503, "PostgreSQL refused the connection. Check ORCHESTRATOR_DATABASE_URL.")
    if isinstance(error, asyncpg.DataError):
        return Refused(400, "A value is out of range, or holds a character that cannot be stored.")
    if is_transient(error):
        return Refused(503, "PostgreSQL is not available. Try again shortly.")
    return None

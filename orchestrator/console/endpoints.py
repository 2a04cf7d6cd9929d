"""An endpoint is a typed function. Its signature gives the checks on a request, the answer's form and its OpenAPI."""

import asyncio
import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, create_model
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.client import Client
from orchestrator.console.guard import Access
from orchestrator.console.refusals import Refused, invalid_request


@dataclass(frozen=True)
class Call:
    """Every handler's first argument. `closing` is set when the server stops, and ends whatever is waiting."""

    client: Client
    access: Access
    closing: asyncio.Event
    headers: Headers


@dataclass
class Endpoint:
    """Arguments named in the path come from it. The others are a GET's query, or else the fields of a JSON body."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    tag: str
    covers: str | None
    """The `Client` operation that this offers."""

    @property
    def path_names(self) -> list[str]:
        return re.findall(r"{(\w+)", self.path)

    @functools.cached_property
    def inputs(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            name: (argument.annotation, ... if argument.default is argument.empty else argument.default)
            for name, argument in list(inspect.signature(self.handler).parameters.items())[1:]
            if name not in self.path_names
        }
        name = self.handler.__name__.title().replace("_", "") + "Request"
        return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

    @functools.cached_property
    def output(self) -> TypeAdapter[Any] | None:
        """None for a stream of events, which the handler writes itself."""
        returns = inspect.signature(self.handler).return_annotation
        return None if returns is Response else TypeAdapter(returns)

    async def answer(self, call: Call, request: Request) -> Response:
        if self.method != "GET" and call.access != "write":
            raise Refused(403, "This access is read-only. Use ORCHESTRATOR_CONSOLE_TOKEN to change anything.")
        result = await self.handler(call, **request.path_params, **dict(await self._read(request)))
        if self.output is None:
            stream: Response = result
            return stream
        return Response(self.output.dump_json(result), 200, {"Cache-Control": "no-store"}, "application/json")

    async def _read(self, request: Request) -> BaseModel:
        if self.method != "GET" and request.query_params:  # A filter that was ignored would widen the action.
            raise Refused(400, "Send the arguments as a JSON body, not in the query string.")
        try:
            if self.method == "GET":
                return self.inputs.model_validate(dict(request.query_params))
            return self.inputs.model_validate_json(await request.body() or b"{}", strict=True)
        except ValidationError as error:
            raise invalid_request(error) from None


class Section:
    """The endpoints of one topic."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.endpoints: list[Endpoint] = []

    def on[Handler: Callable[..., Awaitable[Any]]](
        self, method: str, path: str, *, covers: str | None = None
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.endpoints.append(Endpoint(method, f"/api{path}", handler, self.tag, covers))
            return handler

        return add

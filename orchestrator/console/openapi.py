"""The OpenAPI document, made from the endpoints themselves."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from orchestrator.console.endpoints import Endpoint

_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}


def openapi_document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    adapters: list[Any] = [(e.handler, "serialization", e.output) for e in endpoints if e.output]
    adapters += [(e.handler, "validation", TypeAdapter(e.inputs)) for e in endpoints if e.method != "GET"]
    schemas, shared = TypeAdapter.json_schemas(adapters, ref_template="#/components/schemas/{model}")
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        methods = paths.setdefault(endpoint.path.replace(":path}", "}"), {})
        methods[endpoint.method.lower()] = _operation(endpoint, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Heartbeat Orchestrator", "version": version("heartbeat-orchestrator")},
        "servers": [{"url": ".."}],  # Relative to this document, so it holds under any path prefix.
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"] | {"Error": _ERROR},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint, schemas: dict[Any, Any]) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in endpoint.path_names
    ]
    content = {"text/event-stream": {"schema": {"type": "string"}}}
    if endpoint.output:
        content = _json(schemas[endpoint.handler, "serialization"])
    operation: dict[str, Any] = {
        "operationId": endpoint.handler.__name__,
        "tags": [endpoint.tag],
        "description": inspect.getdoc(endpoint.handler),
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": content},
            "default": {"description": "Refused.", "content": _json({"$ref": "#/components/schemas/Error"})},
        },
    }
    inputs = endpoint.inputs.model_json_schema()
    required = inputs.get("required", [])
    if endpoint.method == "GET":
        parameters += [
            {"name": name, "in": "query", "required": name in required, "schema": schema}
            for name, schema in inputs["properties"].items()
        ]
    elif inputs["properties"]:
        body = _json(schemas[endpoint.handler, "validation"])
        operation["requestBody"] = {"required": bool(required), "content": body}
    return operation


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}

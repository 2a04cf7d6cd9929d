"""A run's parameters as JSON text, and the checks on them that need no user code."""

import json
from collections.abc import Mapping
from typing import Any

lazy import jsonschema_rs
lazy from pydantic_core import to_jsonable_python

from orchestrator.errors import InvalidInput, suggest
lazy from orchestrator.jobs.text import clean

MAX_BYTES = 1_000_000
MASK = "********"


def _plain(value: Any) -> Any:
    if hasattr(value, "get_secret_value"):  # pydantic would write stars, and the worker needs the secret
        return value.get_secret_value()
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, round_trip=True)
    if isinstance(value, Mapping):
        return dict(value)
    return to_jsonable_python(value)


_encode = json.JSONEncoder(default=_plain, allow_nan=False, separators=(",", ":")).encode


def encode_params(params: Any) -> str:
    try:
        text = "{}" if params is None else _encode(params)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The parameters cannot be written as JSON: {str(error)[:200]}") from None
    if text[0] != "{":
        raise InvalidInput('The parameters must be an object, like {"region": "EU"}.')
    if len(text) > MAX_BYTES:
        raise InvalidInput("The parameters are over 1 MB. Pass long lists as ids, or keep them in a table.")
    return text


class ParamsCheck:
    """Checks parameters against the JSON Schema that a worker registered. No message repeats a value."""

    def __init__(self, job: str, schema: dict[str, Any]) -> None:
        self._job = job
        self._names = list(schema.get("properties", ()))
        self._closed = schema.get("additionalProperties") is False
        self._validator = jsonschema_rs.validator_for(schema, mask="the value", validate_formats=False)

    def __call__(self, text: str) -> None:
        params = json.loads(text)
        try:
            if self._validator.is_valid(params):
                return
            problems = [
                f"{'.'.join(map(str, error.instance_path))}: {error.message}".removeprefix(": ")
                for error in self._validator.iter_errors(params)
            ]
        except ValueError:
            problems = ["they hold text that is not valid Unicode, or are nested too deeply"]
        unknown = [name for name in params if name not in self._names] if self._closed else []
        hints = "".join(suggest(name, self._names) for name in unknown[:3])
        raise InvalidInput(f"Invalid parameters for {self._job}: {'; '.join(problems[:5])[:700]}.{hints}")


_SECRET_WORDS = ("password", "passwd", "secret", "apikey", "credential", "privatekey", "accesskey", "authorization")


def masked(params: Any, secret_names: frozenset[str] = frozenset()) -> Any:
    """Hides, at any depth, the fields typed as secrets, those named like one, and credentials in URLs."""
    if isinstance(params, dict):
        return {
            clean(name): MASK if name in secret_names or _sounds_secret(name) else masked(value, secret_names)
            for name, value in params.items()
        }
    if isinstance(params, list):
        return [masked(value, secret_names) for value in params]
    return clean(params, MAX_BYTES) if isinstance(params, str) else params


def _sounds_secret(name: str) -> bool:
    word = name.lower().replace("_", "").replace("-", "")
    return word.endswith("token") or any(secret in word for secret in _SECRET_WORDS)


def secret_names(schema: Any) -> set[str]:
    """The properties, at any depth, that hold a `SecretStr` or the like."""
    if isinstance(schema, list):
        return set().union(*map(secret_names, schema))
    if not isinstance(schema, dict):
        return set()
    fields = schema.get("properties")
    own = {name for name, field in fields.items() if '"writeOnly": true' in json.dumps(field)} if fields else set()
    return own.union(*map(secret_names, schema.values()))

"""Reads a command from a record that anyone may have written, or says what is wrong with it."""

import base64
import contextlib
import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson
from orchestrator_events import CancelRun, Command, PauseRun, ResumeRun, StartRun
from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json

from orchestrator.bus.base import Record
from orchestrator.errors import InvalidInput, suggest

MAX_COMMAND_BYTES = 900 * 1024
MAX_DEPTH = 64

_MAX_REASON = 1000
_MAX_NAME = 200
_MODELS: dict[str, type[Command]] = {model.__name__: model for model in (StartRun, PauseRun, ResumeRun, CancelRun)}
_EXAMPLE = 'Send one JSON object, such as {"type": "StartRun", "job": "my_job"}.'
_BOM = b"\xef\xbb\xbf"
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_DIGITS_AS_ZEROS = bytes(48 if 48 <= byte <= 57 else 32 for byte in range(256))
_LONG_NUMBER = b"0" * 19
_NAME_FIELD = re.compile(rb'\s*[{,]\s*"(type|id|job)"\s*:\s*("(?:[^"\\]|\\.){0,1200}"|-?\d{1,200}(?=\s*[,}]))')


class Received(NamedTuple):
    command: Command
    """Its `id` is always filled."""
    has_own_id: bool
    traceparent: str | None


class BadCommand(InvalidInput):
    """Every attribute is bounded and safe to store. None of them holds a parameter's value."""

    def __init__(
        self, reason: str, *, command_id: str | None = None, type: str | None = None, job: str | None = None
    ) -> None:
        self.reason = _printable(reason, _MAX_REASON)
        self.command_id = command_id
        self.type = type
        self.job = job
        super().__init__(self.reason)


class _Refused(Exception):
    """A reason that does not know its sender yet."""


def read_command(record: Record) -> Received:
    headers = {name.lower(): value for name, value in record.headers if value}
    attributes: dict[str, Any] = {
        "id": _text(headers.get("ce_id")),
        "type": _text(headers.get("ce_type")),
        "traceparent": _text(headers.get("traceparent") or headers.get("ce_traceparent")),
    }
    body = None
    try:
        body = _parse(_value(record))
        if "specversion" in body and _is_structured(body, headers.get("content-type")):
            attributes |= {name: body[name] for name in attributes if name in body}
            event, body = body, {}
            body = _data(event)
        model = _model(body.get("type") or attributes["type"])
        own_id = attributes["id"] if body.get("id") is None else body["id"]
        command = _validate(
            model, body | {"type": model.__name__, "id": derived_id(record) if own_id is None else own_id}
        )
    except _Refused as refusal:
        known = _leading_fields(record.value) if body is None else body
        raise BadCommand(
            str(refusal),
            command_id=_usable_id(attributes["id"] if known.get("id") is None else known["id"]),
            type=_name(known.get("type") or attributes["type"]),
            job=_name(known.get("job")),
        ) from None
    traceparent = attributes["traceparent"]
    valid = isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent)
    return Received(command, own_id is not None, traceparent if valid else None)


def derived_id(record: Record) -> str:
    """The same for a record that is read again. Time and value tell it from one at that offset of a remade topic."""
    topic, number = record.partition
    digest = hashlib.blake2b(b"%d:" % record.timestamp_ms + (record.value or b""), digest_size=8).hexdigest()
    return f"{topic}-{number}-{record.offset}-{digest}"


def _value(record: Record) -> bytes:
    value = record.value
    if record.undecodable:
        raise _Refused(f"The record cannot be decoded: {record.undecodable}. Correct the producer and send it again.")
    if not value:
        raise _Refused(f"The record's value is {'null' if value is None else 'empty'}. {_EXAMPLE}")
    if len(value) > MAX_COMMAND_BYTES:
        raise _Refused(
            f"The command is too large: {len(value):,} bytes, and the limit is {MAX_COMMAND_BYTES:,}. "
            "Pass a long list of ids with `orchestrator start --ids-file` or `Client.start`."
        )
    return value


def _parse(value: bytes) -> dict[str, Any]:
    value = value.removeprefix(_BOM)
    try:
        body = orjson.loads(value)
    except orjson.JSONDecodeError as error:
        raise _Refused(_why_not_json(value, error)) from None
    if not isinstance(body, dict):
        kinds = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
        raise _Refused(f"The command is {kinds.get(type(body), 'a number')}, not a JSON object. {_EXAMPLE}")
    if value.count(b"{") + value.count(b"[") > MAX_DEPTH and _is_too_deep(body):
        raise _Refused(_too_deep())
    # orjson turns an integer past 64 bits into a float, which would name another record.
    if _LONG_NUMBER in value.translate(_DIGITS_AS_ZEROS):
        return dict(from_json(value))
    return body


def _why_not_json(value: bytes, error: orjson.JSONDecodeError) -> str:
    try:
        text = value.decode()
    except UnicodeDecodeError as bad:
        return f"The command is not UTF-8: byte {bad.start} is invalid. Send JSON encoded as UTF-8."
    where = f"line {error.lineno}, column {error.colno}"
    if "depth" in error.msg:
        return _too_deep()
    if "surrogate" in error.msg:
        return f"The command has a lone surrogate escape at {where}. Send whole Unicode characters."
    if "infinity" in error.msg or text[error.pos :].lstrip("-").startswith(("NaN", "Infinity")):
        return f"The command has NaN or an infinite number at {where}, which JSON does not allow. Use null or a string."
    return f"The command is not JSON: {error.msg} at {where}. {_EXAMPLE}"


def _too_deep() -> str:
    return f"The command is nested more than {MAX_DEPTH} levels deep. Flatten its parameters."


def _is_too_deep(body: dict[str, Any]) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def _is_structured(body: dict[str, Any], content_type: bytes | None) -> bool:
    """Without the header, as from a console producer, the event's own shape decides."""
    declared = content_type is not None and content_type.lower().startswith(b"application/cloudevents")
    return declared or "data" in body or "data_base64" in body


def _data(event: dict[str, Any]) -> dict[str, Any]:
    data = event.get("data")
    if isinstance(data, dict):
        return data
    if isinstance(data, str):
        return _parse(data.encode())
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return _parse(base64.b64decode(event["data_base64"], validate=True))
    raise _Refused("The CloudEvent holds no command. Put the command's fields in `data`, as a JSON object.")


def _model(name: object) -> type[Command]:
    if isinstance(name, str) and name in _MODELS:
        return _MODELS[name]
    choices = f"Use one of {', '.join(_MODELS)}."
    if not isinstance(name, str):
        raise _Refused(f"The command has no 'type' that is a string. {choices}")
    raise _Refused(f"Unknown command type {name[:80]!r}.{_spelling(name.rpartition('.')[2], _MODELS)} {choices}")


def _validate(model: type[Command], fields: dict[str, Any]) -> Command:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False)
    # A misspelt field comes first, as it is often why another is missing. A union reports once for each member.
    errors.sort(key=lambda detail: detail["type"] != "extra_forbidden")
    problems = list({detail["loc"][:1]: detail for detail in errors}.values())
    more = f" There are {len(problems) - 5} more problems." if len(problems) > 5 else ""
    raise _Refused(f"Invalid {model.__name__}. {' '.join(_describe(model, detail) for detail in problems[:5])}{more}")


def _describe(model: type[Command], detail: ErrorDetails) -> str:
    location, message = detail["loc"], detail["msg"].removeprefix("Value error, ")
    if not location:
        return f"{message[0].upper()}{message[1:]}."
    field = str(location[0])[:80]
    if detail["type"] == "extra_forbidden":
        hint = _spelling(field, model.model_fields) or (
            " A job's parameters go in 'params'." if model is StartRun else " Remove it."
        )
        return f"Unknown field {field!r}.{hint}"
    if detail["type"] == "missing":
        return f"The field {field!r} is missing."
    if detail["type"] == "string_pattern_mismatch":
        return f"{field!r} must not contain NUL."
    if field == "ids" and len(location) > 1:
        return f"ids[{location[1]}] must be an integer, a string, or a list of those for a composite key."
    return f"{field!r}: {message}."


def _spelling(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    hint = suggest(word, by_lower_case)
    return next((hint.replace(repr(low), repr(real)) for low, real in by_lower_case.items() if repr(low) in hint), "")


def _leading_fields(value: bytes | None) -> dict[str, Any]:
    """The sender of a command that is too large or not quite JSON still deserves an answer."""
    value = (value or b"").removeprefix(_BOM)
    with contextlib.suppress(ValueError):
        if isinstance(body := from_json(value, allow_partial=True), dict):
            return body
    fields, position = {}, 0
    with contextlib.suppress(ValueError):
        while match := _NAME_FIELD.match(value, position):
            fields[match[1].decode()] = from_json(match[2])
            position = match.end()
    return fields


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _usable_id(value: object) -> str | None:
    """An id is kept exactly or not at all, since a cleaned one could be another command's."""
    text = str(value) if type(value) is int else value
    return text if isinstance(text, str) and 0 < len(text) <= _MAX_NAME and "\0" not in text else None


def _name(value: object) -> str | None:
    return _printable(value, _MAX_NAME) if isinstance(value, str) and value else None


def _printable(text: str, limit: int) -> str:
    text = "".join(char if char.isprintable() else "?" for char in text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 1] + "…"

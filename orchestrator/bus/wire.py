"""Turns events into messages: the key, and the headers of CloudEvents' binary mode."""

import orjson
from pydantic import BaseModel

from orchestrator.bus.base import Headers, Message

SOURCE = "heartbeat-orchestrator"

_SPECVERSION = ("ce_specversion", b"1.0")
_SOURCE = ("ce_source", SOURCE.encode())
_CONTENT_TYPE = ("content-type", b"application/json")


def headers(type: str, id: str, time: str, traceparent: str | None = None) -> Headers:
    result: Headers = [
        _SPECVERSION,
        _SOURCE,
        _CONTENT_TYPE,
        ("ce_type", type.encode()),
        ("ce_id", id.encode()),
        ("ce_time", time.encode()),
    ]
    if traceparent:
        result.append(("traceparent", traceparent.encode()))
    return result


def lane_key(run_id: str, lane: int) -> str:
    return f"{run_id}:{lane}"


def envelope(value: bytes) -> Message:
    """The message for an event that is already JSON. The value goes out byte for byte."""
    event = orjson.loads(value)
    type = event["type"]
    run_id = event.get("run_id")
    if run_id is None:
        key = None
    elif type == "Continuation":
        key = lane_key(run_id, event["lane"]).encode()
    else:
        key = run_id.encode()
    return key, value, headers(type, event["id"], event["time"], event.get("traceparent"))


def to_message(event: BaseModel) -> Message:
    """The message for a model. A command without `id` and `time` is no CloudEvent, so it gets no headers."""
    value = event.model_dump_json().encode()
    if getattr(event, "id", None) is None or getattr(event, "time", None) is None:
        return None, value, []
    return envelope(value)

"""Reads the operator's webhooks from a TOML file. No error quotes a secret or a URL."""

import base64
import contextlib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from orchestrator.durations import to_seconds
from orchestrator.errors import InvalidInput, suggest
from orchestrator.jobs.retry import Retry
from orchestrator.jobs.subscriber import Subscriber, names_of
from orchestrator.subscribers.webhooks import Endpoint

_MAX_BYTES = 1024 * 1024
_SHORTEST_KEY = 24
_RETRY: dict[str, Any] = {"attempts": 12, "delay": "5s", "factor": 4, "max_delay": "6h"}
_TEXTS, _DURATION = ((str, list), "text or a list of texts"), ((str, int, float), 'a duration, such as "30s"')
_TEXT, _WHOLE = ((str,), "text"), ((int,), "a whole number")
_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "url": _TEXT,
    "url_env": _TEXT,
    "secret": _TEXT,
    "secret_env": _TEXT,
    "phases": _TEXTS,
    "jobs": _TEXTS,
    "start": _TEXT,
    "timeout": _DURATION,
    "concurrency": _WHOLE,
    "retry": ((dict,), "a table, such as { attempts = 5 }"),
}
_RETRY_KEYS = {"attempts": _WHOLE, "delay": _DURATION, "factor": ((int, float), "a number"), "max_delay": _DURATION}


class Webhook(NamedTuple):
    subscriber: Subscriber
    endpoint: Endpoint


def read_webhooks(path: Path) -> list[Webhook]:
    tables = (document := _load(path)).pop("webhooks", {})
    if document or not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InvalidInput(f"{path} must hold only [webhooks.NAME] tables, each with a url and a secret.")
    webhooks = []
    for name, table in tables.items():
        try:
            webhooks.append(_webhook(name, table))
        except InvalidInput as error:
            raise InvalidInput(f"{path}, [webhooks.{name[:100]}]: {error}") from None
    return webhooks


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InvalidInput(f"{path} is larger than 1 MiB. Check that it is the webhooks file.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InvalidInput(f"Cannot read the webhooks file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}.") from None


def _webhook(name: str, table: dict[str, Any]) -> Webhook:
    _check_keys(table, _KEYS)
    _check_keys(table.get("retry", {}), _RETRY_KEYS)
    endpoint = Endpoint(_url(_private(table, "url")), [_key(secret) for secret in _private(table, "secret").split()])
    subscriber = Subscriber(
        handler=endpoint.post,
        name=f"webhook.{name}",
        phases=names_of(table.get("phases")),
        jobs=names_of(table.get("jobs")),
        start=table.get("start", "registration"),
        retry=Retry(**_RETRY | table.get("retry", {})),
        timeout=to_seconds(table.get("timeout", "15s"), "timeout"),
        concurrency=table.get("concurrency", 16),
    )
    return Webhook(subscriber, endpoint)


def _check_keys(table: dict[str, Any], known: Mapping[str, tuple[tuple[type, ...], str]]) -> None:
    for key, value in table.items():
        if key not in known:
            raise InvalidInput(f"Unknown key {key[:40]!r}.{suggest(key, known) or ' Use ' + ', '.join(known) + '.'}")
        types, wanted = known[key]
        if type(value) not in types or (isinstance(value, list) and not all(type(each) is str for each in value)):
            raise InvalidInput(f"{key} must be {wanted}.")


def _private(table: dict[str, Any], key: str) -> str:
    """The value of `key`, or of the environment variable that `key_env` names."""
    variable = table.get(f"{key}_env")
    if (key in table) == (variable is not None):
        raise InvalidInput(f"Give exactly one of {key} and {key}_env.")
    if variable is not None and (not re.fullmatch(r"\w+", variable) or variable.startswith("whsec_")):
        raise InvalidInput(f"{key}_env must be the name of an environment variable, not its value.")
    if value := (table[key] if variable is None else os.environ.get(variable, "")).strip():
        return str(value)
    if variable is None:
        raise InvalidInput(f"{key} is empty.")
    # Anything but a conventional name may be the secret itself, in the wrong place.
    shown = f" {variable}" if variable.isupper() else ""
    raise InvalidInput(f"The environment variable{shown} that {key}_env names is not set.")


def _url(text: str) -> str:
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 65536:
            return text
    raise InvalidInput("The URL must look like https://host/path.")


def _key(secret: str) -> bytes:
    encoded = secret.removeprefix("whsec_").rstrip("=")
    with contextlib.suppress(ValueError):
        if len(key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _SHORTEST_KEY:
            return key
    raise InvalidInput(
        f"A secret is whsec_ and then at least {_SHORTEST_KEY} random bytes in base64. "
        'Make one with: echo "whsec_$(openssl rand -base64 32)"'
    )

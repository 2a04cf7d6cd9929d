"""Reads `schedules.toml`. A fault in the file's shape refuses the file; a bad cadence is left to its own schedule."""

import hashlib
import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, time
from pathlib import Path
from typing import Any, Literal

from orchestrator.cadence import Cadence, parse_cadence
from orchestrator.durations import to_seconds
from orchestrator.errors import InvalidInput, suggest

Overlap = Literal["skip", "queue", "allow"]

MAX_BYTES = 32 * 1024 * 1024
_LONGEST_NAME = 200
_OVERLAPS: dict[str, Overlap] = {"skip": "skip", "queue": "queue", "allow": "allow"}
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_KEYS = ("job", "every", "cron", "timezone", "params", "overlap", "jitter", "enabled")
# What other schedulers call them. Too far in spelling for `suggest` to find.
_OTHER_WORDS = {
    "interval": "every",
    "frequency": "every",
    "period": "every",
    "schedule": "cron",
    "tz": "timezone",
    "args": "params",
    "kwargs": "params",
    "task": "job",
    "active": "enabled",
}


@dataclass(frozen=True, slots=True)
class ScheduleSpec:
    name: str
    job: str
    every: str | None = None
    cron: str | None = None
    timezone: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    overlap: Overlap = "skip"
    jitter: float = 0.0
    """Seconds."""
    enabled: bool = True

    def cadence(self) -> Cadence:
        """Raises InvalidInput, which is this schedule's error alone."""
        return parse_cadence(self.every, self.cron, self.timezone)


def content_hash(specs: Iterable[ScheduleSpec]) -> str:
    """Ignores comments, layout, order and defaults that are spelt out."""
    rows = [
        [s.name, s.job, s.every, s.cron, s.timezone, dict(s.params), s.overlap, float(s.jitter), s.enabled]
        for s in sorted(specs, key=lambda spec: spec.name)
    ]
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()


class _Fault(Exception):
    def __init__(self, key: str | None, problem: str) -> None:
        self.key = key
        self.problem = problem


def read_file(path: Path) -> bytes:
    """Reads no more than it takes for `read_schedules` to refuse a file that is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def spec_of(name: str, table: Mapping[str, Any]) -> ScheduleSpec:
    """One schedule given from Python, checked as a file's would be."""
    try:
        return _spec(name, dict(table))
    except _Fault as fault:
        raise InvalidInput(f"Schedule {name[:80]!r}: {fault.problem}") from None


def read_schedules(data: bytes, source: str = "schedules.toml") -> list[ScheduleSpec]:
    """The file's schedules in order, or InvalidInput. `source` names the file in errors."""
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{source} is larger than the limit of {MAX_BYTES >> 20} MB. Is it the right file?")
    try:
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{source}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        where = str(error).replace("at end of document", f"at line {text.count(chr(10)) + 1}, the end of the file")
        raise InvalidInput(f"{source} is not valid TOML: {where}. {_syntax_hint(text)}") from None

    specs = []
    name = None
    try:
        for name, table in _schedule_tables(document).items():
            specs.append(_spec(name, table))
    except _Fault as fault:
        place = source + _line_of(text, name, fault.key) + ("" if name is None else f", schedule {name[:80]!r}")
        raise InvalidInput(f"{place}: {fault.problem}") from None
    return specs


def _syntax_hint(text: str) -> str:
    """An editor does not show the first two causes."""
    if re.search(r"\r(?!\n)", text):
        return "Its lines end in CR alone. Save it with LF or CRLF line endings."
    if found := re.search(r"""^[^#"'\n]*\xa0""", text, re.MULTILINE):
        return f"Line {text.count(chr(10), 0, found.start()) + 1} has a non-breaking space. Type a plain one."
    return 'Text needs straight quotes, as in every = "6h", and true and false are lower case.'


def _schedule_tables(document: dict[str, Any]) -> dict[str, Any]:
    if not document:
        raise _Fault(
            None, "there is no [schedules] table, so the file may be half-written. For none, write [schedules]."
        )
    tables: dict[str, Any] = {}
    for key, value in document.items():
        if key.lower() != "schedules":
            hint = suggest(key, ["schedules"])
            raise _Fault(key, f"unknown key {key[:80]!r}.{hint} Each schedule goes under its own [schedules.NAME].")
        if not isinstance(value, dict):
            raise _Fault(key, "each schedule goes under its own [schedules.NAME], in single brackets.")
        if twice := tables.keys() & value.keys():
            raise _Fault(key, f"the schedule {min(twice)!r} is defined twice. Remove one.")
        tables |= value
    return tables


def _spec(name: str, table: Any) -> ScheduleSpec:
    if not isinstance(table, dict):
        raise _Fault(
            None, "this is not a table. Each schedule goes under its own [schedules.NAME], in single brackets."
        )
    if not _is_name(name):
        raise _Fault(None, f"a name needs 1 to {_LONGEST_NAME} printable characters.")
    values = _known_keys(name, table)
    job = values.get("job")
    if not isinstance(job, str) or not _is_name(job):
        raise _Fault("job", 'it needs the name of its job, as in job = "expire_quotes".')
    overlap = str(values.get("overlap", "skip")).strip().lower()
    if overlap not in _OVERLAPS:
        raise _Fault("overlap", f"overlap is {overlap[:80]!r}, not skip, queue or allow.{suggest(overlap, _OVERLAPS)}")
    enabled = str(values.get("enabled", True)).strip().lower()
    if enabled not in _SWITCHES:
        raise _Fault("enabled", f"enabled is {enabled[:80]!r}, not true or false.")
    try:
        jitter = to_seconds(str(values.get("jitter", 0))[:200], "jitter")
    except InvalidInput as error:
        raise _Fault("jitter", str(error)) from None
    params = values.get("params", {})
    if not isinstance(params, dict):
        raise _Fault("params", 'params must be a table, as in params = { region = "eu" }.')
    every, cron, timezone = (_cadence_text(values.get(key)) for key in ("every", "cron", "timezone"))
    return ScheduleSpec(
        name, job.strip(), every, cron, timezone, _as_json(params), _OVERLAPS[overlap], jitter, _SWITCHES[enabled]
    )


def _is_name(text: str) -> bool:
    return bool(text.strip()) and len(text) <= _LONGEST_NAME and text.isprintable()


def _known_keys(name: str, table: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for written, value in table.items():
        key = written if written in _KEYS else re.sub(r"[\s_-]", "", written.lower())
        if key not in _KEYS:
            hint = suggest(_OTHER_WORDS.get(key, key), _KEYS) or f" The keys are {', '.join(_KEYS)}."
            if isinstance(value, dict) and "job" in value:
                hint = f' A name with a dot needs quotes: [schedules."{name}.{written[:80]}"].'
            raise _Fault(written, f"unknown key {written[:80]!r}.{hint}")
        if key in values:
            raise _Fault(written, f"{key} is given twice. Remove one.")
        values[key] = value
    return values


def _cadence_text(value: Any) -> str | None:
    """Any value becomes text that PostgreSQL can store, so that a wrong one fails only its own schedule."""
    if value is None:
        return None
    return " ".join(str(value).replace("\0", "\ufffd").split()) or None


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {_as_json(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if (isinstance(value, float) and not math.isfinite(value)) or (isinstance(value, str) and "\0" in value):
        raise _Fault("params", "params cannot hold nan, inf or a NUL character. Use another value.")
    if not isinstance(value, str | int | float | None):
        raise _Fault("params", f"params cannot hold a {type(value).__name__}. Use values that JSON has.")
    return value


def _line_of(text: str, name: str | None, key: str | None) -> str:
    """`, line 7`, or nothing. tomllib keeps no positions, so the key is looked for below its schedule's header."""
    start, end = 0, len(text)
    if name is not None:
        header = rf"""^[ \t]*(?:\[+[ \t]*)?(?:(?i:schedules)[ \t]*\.[ \t]*)?["']?{re.escape(name)}["']?[ \t]*[\].=]"""
        if not (found := re.search(header, text, re.MULTILINE)):
            return ""
        start = found.start()
        if key == "job" and (following := text.find("\n[", start)) >= 0:  # It may be missing here.
            end = following
    pattern = rf"""^[^#\n]*?(?<![\w-]){re.escape(key or "")}["']?[ \t]*[\].=]"""
    if key and (found := re.compile(pattern, re.MULTILINE | re.IGNORECASE).search(text, start, end)):
        start = found.start()
    elif name is None:
        return ""
    return f", line {text.count(chr(10), 0, start) + 1}"

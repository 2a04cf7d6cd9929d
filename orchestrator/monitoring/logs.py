"""One handler for every logger in the process, ours and the author's: text on a terminal, JSON lines otherwise."""

import json
import logging
import math
import sys
from datetime import UTC, datetime
from typing import Any

from orchestrator.errors import InvalidInput
from orchestrator.jobs.text import clean, traceback_of
from orchestrator.settings import Settings
from orchestrator.worker.hold import current_hold

_LEVELS = ("debug", "info", "warning", "error", "critical")
_LONGEST = 8000
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_FLOORS = {
    # The bus reports outages itself, once. aiokafka logs every failed attempt, and at debug the records' values.
    "aiokafka": logging.CRITICAL,
    # These log every request, with its URL.
    **dict.fromkeys(("httpx", "httpx2", "httpcore", "httpcore2", "uvicorn"), logging.WARNING),
}


def configure_logs(settings: Settings) -> None:
    """Replaces the root logger's handlers, so that an app which called `basicConfig` does not log twice."""
    level = settings.log_level.lower()
    style = (settings.log_format or ("text" if sys.stderr.isatty() else "json")).lower()
    if level not in _LEVELS:
        raise InvalidInput(f"ORCHESTRATOR_LOG_LEVEL is {settings.log_level!r}. Use one of {', '.join(_LEVELS)}.")
    if style not in ("text", "json"):
        raise InvalidInput(f"ORCHESTRATOR_LOG_FORMAT is {settings.log_format!r}. Use 'text' or 'json'.")
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if style == "text" else JsonFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name, floor in _FLOORS.items():
        logging.getLogger(name).setLevel(max(floor, logging.root.level))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": clean(record.getMessage(), _LONGEST),
        }
        line |= {name: value for name, value in _fields(record).items() if name not in line}
        if traceback := _traceback(record):
            line["traceback"] = traceback
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {clean(record.getMessage(), _LONGEST)}"
        if fields := _fields(record):
            text += f"  [{' '.join(f'{name}={value}' for name, value in fields.items())}]"
        # Indented, so that a line break in a record's text cannot pass for a line of ours.
        return f"{text}\n{_traceback(record)}".rstrip("\n").replace("\n", "\n    ")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """The page that is running in this task or thread, and whatever the caller gave as `extra`."""
    fields: dict[str, Any] = {}
    if (hold := current_hold.get()) is not None:
        at = hold.position
        fields = {"job": hold.station.job.name, "run_id": hold.run_id, "lane": hold.lane}
        fields |= {"page": at.page, "attempt": at.attempt}
    for name, value in vars(record).items():
        if name not in _BUILT_IN:
            is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
            fields.setdefault(name, value if is_plain else clean(str(value)))
    return fields


def _traceback(record: logging.LogRecord) -> str:
    return traceback_of(record.exc_info[1]) if record.exc_info and record.exc_info[1] else ""

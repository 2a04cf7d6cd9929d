"""Durations as people type them: `500ms`, `6h`, `1h30m`, `2 Days`."""

import math
import re
from datetime import timedelta

from orchestrator.errors import InvalidInput

Duration = str | float | timedelta

_SPELLINGS = {
    0.001: "ms millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w wk wks week weeks",
}
UNIT_SECONDS = {name: float(size) for size, names in _SPELLINGS.items() for name in names.split()}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)[\s,]*(?:and\s+)?")
_LONGEST = 100 * 366 * 86400


def to_seconds(duration: Duration, what: str = "duration") -> float:
    """A bare number counts as seconds. `what` names the option in the error."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    else:
        seconds = _parse(duration.strip().lower()) if isinstance(duration, str) else float(duration)
    if not 0 <= seconds <= _LONGEST:
        raise InvalidInput(f"{what} is {duration!r}, which is not a duration. Write it like '500ms', '30s' or '1h30m'.")
    return seconds


def _parse(text: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not text or len(text) > 100 or _PART.sub("", text):
        return math.nan
    return sum(float(number) * UNIT_SECONDS.get(unit, math.nan) for number, unit in _PART.findall(text))


def in_words(seconds: float) -> str:
    """The two largest units, for people: `3m 20s`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.3g}s"
    parts: list[str] = []
    rest = round(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}")
    return " ".join(part for part in parts[:2] if part[0] != "0")

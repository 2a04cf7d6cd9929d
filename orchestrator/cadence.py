"""When a schedule is due: an interval counted from an anchor, or a cron expression in a time zone.

Moments passed in must be aware. Moments returned are in UTC.
"""

import calendar
import functools
import itertools
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from orchestrator.durations import to_seconds
from orchestrator.errors import InvalidInput, suggest

_DAY = 86400
_EPOCH = date(1970, 1, 1).toordinal()


class Overdue(NamedTuple):
    slot: datetime
    """The latest due time that is not after now: the one to run."""
    missed: int
    """How many earlier due times will not run."""


class Cadence(ABC):
    canonical: str
    """The same for every spelling of one cadence, so it can be stored and compared."""

    @property
    @abstractmethod
    def words(self) -> str:
        """For people: `every 6 hours`."""

    @property
    @abstractmethod
    def shortest_gap(self) -> float:
        """The fewest seconds between two due times, leaving clock changes aside."""

    @abstractmethod
    def next_after(self, moment: datetime, anchor: datetime) -> datetime:
        """The first due time later than both. The anchor is when the schedule got this cadence."""

    @abstractmethod
    def catch_up(self, due: datetime, now: datetime, anchor: datetime) -> Overdue:
        """What to run for a schedule whose next run was `due`. Its next run is then `next_after(slot, anchor)`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cadence) and self.canonical == other.canonical

    def __hash__(self) -> int:
        return hash(self.canonical)

    def __repr__(self) -> str:
        return f"<Cadence {self.canonical}>"


@functools.lru_cache(maxsize=4096)
def parse_cadence(every: str | None = None, cron: str | None = None, timezone: str | None = None) -> Cadence:
    """Raises InvalidInput. The zone defaults to UTC; with `every` it matters for whole days and months only."""
    if every is not None and cron is not None:
        raise InvalidInput("A schedule has either every or cron, and this one has both. Remove one.")
    zone = _zone(timezone or "UTC")
    if every is not None:
        return _Cron(every, zone) if every.strip().lower() in _NICKNAMES else _parse_every(every, zone)
    if cron is not None:
        return _parse_every(cron, zone) if cron.lower().startswith("@every ") else _Cron(cron, zone)
    raise InvalidInput("The schedule does not say when to run. Add every = '6 hours' or cron = '0 7 * * *'.")


@functools.cache
def _zone_names() -> dict[str, str]:
    # `localtime` would differ from one replica to the next.
    names = {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}
    return names | dict.fromkeys(("utc", "etc/utc", "gmt", "z"), "UTC")


def _zone(text: str) -> ZoneInfo:
    names, wanted = _zone_names(), text.strip().lower().replace(" ", "_")
    if wanted in names:
        return ZoneInfo(names[wanted])
    cities = [names[name] for name in sorted(names) if name.endswith(f"/{wanted}")]
    hint = f" Did you mean {cities[0]!r}?" if cities else suggest(wanted, sorted(names.values()))
    raise InvalidInput(f"timezone is {text[:100]!r}, which is unknown.{hint or ' Use a name like Europe/Berlin.'}")


_ADVERBS = {"hourly": "hour", "daily": "day", "weekly": "week", "monthly": "month", "yearly": "year"}
_MONTHS = re.compile(r"([0-9]{1,4}) ?(?:(mo|mos|mons?|mths?|months?)|y|yrs?|years?)")
_UNITS = (("day", 86_400_000), ("hour", 3_600_000), ("minute", 60_000), ("second", 1000), ("millisecond", 1))


def _parse_every(every: str, zone: ZoneInfo) -> Cadence:
    if match := re.fullmatch(r"([1-9]|1[0-2]) ?M", every.strip()):  # Other tools read a capital M as months.
        raise InvalidInput(
            f"every is {every!r}, which is ambiguous. Write '{match[1]} minutes' or '{match[1]} months'."
        )
    text = " ".join(every.lower().split()).removeprefix("@every ").removeprefix("every ")
    text = re.sub(r"^(?:an? |one )?(?=[a-z]+$)", "1 ", _ADVERBS.get(text, text))
    if match := _MONTHS.fullmatch(text):
        months = int(match[1]) * (1 if match[2] else 12)
        if 0 < months <= 1200:
            return _Interval(0, months, zone)
    try:
        milliseconds = round(to_seconds(text) * 1000)
    except InvalidInput:
        milliseconds = 0
    if milliseconds:
        return _Interval(milliseconds, 0, zone)
    hint = " For fixed times or weekdays, use cron." if re.search(r"[*@:]|[a-z]day|\bat\b", text) else ""
    raise InvalidInput(
        f"every is {every[:100]!r}, which is not an interval. Write it like '30s', '6 hours' or '3 months'.{hint}"
    )


def _counted(count: int, unit: str) -> str:
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"


class _Interval(Cadence):
    def __init__(self, milliseconds: int, months: int, zone: ZoneInfo) -> None:
        self._step = timedelta(milliseconds=milliseconds)
        self._months = months
        # Whole days and months keep their time of day in the zone. Anything else is elapsed time.
        self._zone = zone if milliseconds % (_DAY * 1000) == 0 else ZoneInfo("UTC")
        if months:
            parts = [_counted(months, "month")]
        elif milliseconds % (7 * _DAY * 1000) == 0:
            parts = [_counted(self._step.days // 7, "week")]
        else:
            parts = []
            for unit, size in _UNITS:
                count, milliseconds = divmod(milliseconds, size)
                if count:
                    parts.append(_counted(count, unit))
        self.canonical = f"every {' '.join(parts)}" + ("" if self._zone.key == "UTC" else f" ({self._zone.key})")

    @functools.cached_property
    def words(self) -> str:
        return re.sub(r"^every 1 (?=\w+(?: \(|$))", "every ", self.canonical)

    @functools.cached_property
    def shortest_gap(self) -> float:
        if not self._months:
            return self._step.total_seconds()
        starts = [datetime(2001, month, 1) for month in range(1, 13)]
        return min(_add_months(start, self._months) - start for start in starts).total_seconds()

    def next_after(self, moment: datetime, anchor: datetime) -> datetime:
        return self._slot(anchor, self._passed(anchor, moment) + 1)

    def catch_up(self, due: datetime, now: datetime, anchor: datetime) -> Overdue:
        latest = self._passed(anchor, now)
        missed = latest - self._passed(anchor, due)
        return Overdue(self._slot(anchor, latest), missed) if missed > 0 else Overdue(due.astimezone(UTC), 0)

    def _slot(self, anchor: datetime, number: int) -> datetime:
        # Always from the anchor, or a short month would shorten all that follow.
        local = anchor.astimezone(self._zone)
        slot = _add_months(local, number * self._months) if self._months else local + number * self._step
        return slot.astimezone(UTC)

    def _passed(self, anchor: datetime, moment: datetime) -> int:
        """How many due times are not after the moment."""
        moment = moment.astimezone(UTC)
        average = self._step or self._months * timedelta(days=365.2425 / 12)
        number = max((moment - anchor) // average + 1, 0)  # The estimate is off by one at most.
        while number and self._slot(anchor, number) > moment:
            number -= 1
        return number


def _add_months(moment: datetime, months: int) -> datetime:
    year, month = divmod(moment.year * 12 + moment.month - 1 + months, 12)
    day = min(moment.day, calendar.monthrange(year, month + 1)[1])
    return moment.replace(year=year, month=month + 1, day=day, fold=0)


_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONG_NAMES = re.compile(
    r"\b(MONDAY|TUES(DAY)?|WEDNESDAY|THURS?(DAY)?|FRIDAY|SATURDAY|SUNDAY"
    r"|JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY|AUGUST|SEPT(EMBER)?|OCTOBER|NOVEMBER|DECEMBER)\b"
)
_WEEK = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")


def _over_the_weekend(span: re.Match[str]) -> str:
    """cronsim knows no range that wraps, such as FRI-MON."""
    first, last = span.groups()
    if first in _WEEK and last in _WEEK and _WEEK.index(first) > _WEEK.index(last):
        return ",".join(_WEEK[_WEEK.index(first) :] + _WEEK[: _WEEK.index(last) + 1])
    return span[0]


def _parse_cron(cron: str) -> CronSim:
    text = cron.strip().lower()
    problem = f"cron is {cron[:100]!r}"
    if text.startswith("@") and text not in _NICKNAMES:
        raise InvalidInput(f"{problem}, which is unknown.{suggest(text, _NICKNAMES) or ' Try @hourly or @daily.'}")
    text = _LONG_NAMES.sub(lambda match: match[0][:3], _NICKNAMES.get(text, text).upper())
    text = re.sub(r" ?([,-]) ?", r"\1", " ".join(text.split()).replace("\u2013", "-")).replace("?", "*")
    text = re.sub(r"\b([A-Z]{3})-([A-Z]{3})(?![\w/#])", _over_the_weekend, text)
    text = re.sub(r"(?<!SUN)(?<!0)-SUN", "-7", text)  # Sunday is 0, but it ends MON-SUN.
    try:
        return CronSim(text, datetime(2001, 1, 1))
    except (CronSimError, TypeError, AssertionError, ValueError) as error:  # cronsim trips over steps like 5L/2.
        reason = str(error).lower() if isinstance(error, CronSimError) else "bad step"
    if reason == "bad day-of-month" and re.fullmatch(r"3[01](?:[,-]31)?", text.split()[-3]):
        raise InvalidInput(f"{problem}, a date that never comes. For the last day of a month, write L as the day.")
    raise InvalidInput(
        f"{problem}: {reason}. Write minute, hour, day of month, month and day of week, like '0 7 * * MON-FRI'."
    )


def _matches(fields: CronSim, day: date) -> bool:
    return day.month in fields.months and fields.match_day(day)


@functools.lru_cache(maxsize=1024)
def _fewest_days_apart(day_fields: str) -> int | None:
    """None if no date matches. Weekdays and leap years repeat every 28 years, so two rounds show every gap."""
    fields = CronSim(f"0 0 {day_fields}", datetime(2001, 1, 1))
    span = range(date(2001, 1, 1).toordinal(), date(2057, 1, 1).toordinal())
    fewest = None
    for earlier, later in itertools.pairwise(day for day in span if _matches(fields, date.fromordinal(day))):
        fewest = min(later - earlier, fewest or len(span))
        if fewest == 1:
            break
    return fewest


def _listed(values: Sequence[object], full: int) -> str:
    return "*" if len(values) == full else ",".join(map(str, values))


def _canonical_cron(fields: CronSim) -> str:
    weekdays = {str(day % 7) if isinstance(day, int) else f"{day[0] % 7}#{day[1]}" for day in fields.weekdays}
    any_day, any_weekday = fields.days >= set(range(1, 32)), weekdays >= set("0123456")
    if not fields.day_and and (any_day or any_weekday):
        any_day = any_weekday = True
    parts = [
        _listed(sorted(fields.seconds), 60),
        _listed(sorted(fields.minutes), 60),
        _listed(sorted(fields.hours), 24),
        "*" if any_day else ",".join(map(str, sorted(fields.days))),
        _listed(sorted(fields.months), 12),
        "*" if any_weekday else ",".join(sorted(weekdays)),
    ]
    if fields.day_and and not any_day and not any_weekday:
        parts.append("both")
    return " ".join(parts)


class _Stretch(NamedTuple):
    """Due times under one UTC offset: `base + seconds[i]` as Unix time, for i in `range(first, end)`."""

    base: int
    seconds: Sequence[int]
    first: int
    end: int


class _Cron(Cadence):
    """cronsim parses the fields and matches dates. Times are placed here, a day at a time, so they can be counted.

    On a clock change, a cron that runs in every hour, or more than twice in an hour, follows elapsed time.
    Any other runs each of its times once: a repeated time on its first pass, a skipped one when the gap ends.
    """

    def __init__(self, cron: str, zone: ZoneInfo) -> None:
        self._fields = fields = _parse_cron(cron)
        self._zone = zone
        days_apart = _fewest_days_apart(" ".join(fields.parts[3:]))
        if days_apart is None:
            raise InvalidInput(f"cron is {cron[:100]!r}, a date that never comes. Check the day, month and weekday.")
        self._days_apart = days_apart
        self._seconds = sorted(
            hour * 3600 + minute * 60 + second
            for hour, minute, second in itertools.product(fields.hours, fields.minutes, fields.seconds)
        )
        self.canonical = f"cron {_canonical_cron(fields)} ({zone.key})"

    @functools.cached_property
    def words(self) -> str:
        text = self._fields.explain()
        return f"{text[0].lower()}{text[1:]} ({self._zone.key})"

    @functools.cached_property
    def shortest_gap(self) -> float:
        times = [*self._seconds, self._days_apart * _DAY + self._seconds[0]]
        return float(min(later - earlier for earlier, later in itertools.pairwise(times)))

    def next_after(self, moment: datetime, anchor: datetime) -> datetime:
        after = _unix(max(moment.astimezone(UTC), anchor))
        for base, seconds, first, end in self._stretches(after):
            if (index := bisect_right(seconds, after - base, first, end)) < end:
                return datetime.fromtimestamp(base + seconds[index], UTC)
        raise InvalidInput(f"The cadence {self.words} has no due time after {moment}.")

    def catch_up(self, due: datetime, now: datetime, anchor: datetime) -> Overdue:
        latest, until, missed = _unix(due), _unix(now), 0
        for base, seconds, first, end in self._stretches(latest, until):
            first = bisect_right(seconds, latest - base, first, end)
            end = bisect_right(seconds, until - base, first, end)
            if first < end:
                missed += end - first
                latest = base + seconds[end - 1]
        return Overdue(datetime.fromtimestamp(latest, UTC) if missed else due.astimezone(UTC), missed)

    def _stretches(self, start: int, stop: int | None = None) -> Iterator[_Stretch]:
        # From the day before, whose last time may have been moved past midnight.
        first = datetime.fromtimestamp(start, self._zone).toordinal() - 1
        last = date.max if stop is None else datetime.fromtimestamp(stop, self._zone)
        for ordinal in range(first, last.toordinal() + 1):
            if _matches(self._fields, day := date.fromordinal(ordinal)):
                yield from self._stretches_of(day)

    def _stretches_of(self, day: date) -> Iterator[_Stretch]:
        seconds, zone = self._seconds, self._zone
        midnight = (day.toordinal() - _EPOCH) * _DAY
        before = _offset(datetime(day.year, day.month, day.day, tzinfo=zone))
        after = _offset(datetime(day.year, day.month, day.day, 23, 59, 59, tzinfo=zone, fold=1))
        if before == after:
            yield _Stretch(midnight - before, seconds, 0, len(seconds))
            return
        span = range(midnight - max(before, after), midnight + _DAY - min(before, after))
        change = span.start + bisect_left(span, True, key=lambda at: _offset(datetime.fromtimestamp(at, zone)) == after)
        stopped = bisect_left(seconds, change + before - midnight)
        resumed = bisect_left(seconds, change + after - midnight)
        per_hour = len(seconds) // len(self._fields.hours)
        # A change of half an hour neither removes nor adds an hour, so an hourly cron keeps one run in each.
        elapsed = per_hour > 2 or (len(self._fields.hours) == 24 and abs(after - before) * per_hour >= 3600)
        yield _Stretch(midnight - before, seconds, 0, stopped)
        if stopped < resumed and not elapsed:
            yield _Stretch(change, (0,), 0, 1)
        yield _Stretch(midnight - after, seconds, resumed if elapsed else max(stopped, resumed), len(seconds))


def _unix(moment: datetime) -> int:
    return int(moment.replace(microsecond=0).timestamp())


def _offset(moment: datetime) -> int:
    return int((moment.utcoffset() or timedelta()).total_seconds())

import itertools
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim

from orchestrator.cadence import Cadence, parse_cadence
from orchestrator.errors import InvalidInput

ZONES = ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "America/Santiago", "America/Havana", "UTC"]
NEW_YEAR = datetime(2025, 1, 1, tzinfo=UTC)


def slots(cadence: Cadence, anchor: datetime, days: float) -> list[datetime]:
    found = [anchor]
    while (slot := cadence.next_after(found[-1], anchor)) <= anchor + timedelta(days=days):
        assert slot > found[-1]
        found.append(slot)
    return found[1:]


def changes(zone: str) -> list[datetime]:
    days = [(NEW_YEAR + timedelta(days=day)).astimezone(ZoneInfo(zone)) for day in range(365)]
    return [a.astimezone(UTC) for a, b in itertools.pairwise(days) if a.utcoffset() != b.utcoffset()] or [NEW_YEAR]


@pytest.mark.parametrize(
    ("spellings", "words", "gap"),
    [
        (["6h", "6 hours", " 6 HRS ", "360m", "21600"], "every 6 hours", 21600),
        (["1 Day", "day", "daily", "24h", "every day", "a day"], "every day", 86400),
        (["1h30m", "90 minutes", "90M", "1.5h", "1 hour and 30 min"], "every 1 hour 30 minutes", 5400),
        (["every 2 weeks", "14d"], "every 2 weeks", 14 * 86400),
        (["month", "1mo", "Monthly"], "every month", 28 * 86400),
        (["3 months"], "every 3 months", 89 * 86400),
    ],
)
def test_intervals(spellings: list[str], words: str, gap: int) -> None:
    [cadence] = {parse_cadence(every) for every in spellings}
    assert (cadence.words, cadence.shortest_gap) == (words, gap)


@pytest.mark.parametrize(
    ("spellings", "gap"),
    [
        (["@daily", "@Midnight", "0 0 * * *", "0 0 0 ? * mon-sun", "0 0 1 * 0-6"], 86400),
        (["0 7 * * mon-fri", "00  07 * * 1,2, 3-5", "0 7 * * Monday-Friday", "0 7 * * mon - fri"], 86400),
        (["0 7 * * fri-mon", "0 7 * * 5,6,0,1"], 86400),
        (["0 7 * * sat-sun", "0 7 * * 6,0"], 86400),
        (["@weekly", "0 0 * * 7"], 7 * 86400),
        (["@monthly"], 28 * 86400),
        (["*/7 * * * *"], 240),
        (["0 1,23 * * *"], 7200),
        (["0 1,23 * * mon"], 22 * 3600),
        (["0 0 29 2 *"], 1461 * 86400),
    ],
)
def test_crons(spellings: list[str], gap: int) -> None:
    [cadence] = {parse_cadence(cron=cron) for cron in spellings}
    assert cadence.shortest_gap == gap


def test_a_nickname_means_the_same_under_either_key() -> None:
    assert parse_cadence("@Daily", timezone="Asia/Tokyo") == parse_cadence(cron="@daily", timezone="Asia/Tokyo")
    assert parse_cadence(cron="@every 5m") == parse_cadence("@every 5m") == parse_cadence("5m")


def test_crons_that_differ() -> None:
    assert parse_cadence(cron="0 0 */2 * mon") != parse_cadence(cron="0 0 1-31/2 * mon")
    berlin = parse_cadence(cron="0 7 * * mon-fri", timezone="europe/berlin")
    assert berlin != parse_cadence(cron="0 7 * * mon-fri")
    assert berlin.words == "at 07:00 on Monday through Friday (Europe/Berlin)"


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "does not say when"),
        ({"every": "1h", "cron": "@daily"}, "has both"),
        *(({"every": every}, "not an interval") for every in ("0s", "-1h", "0 months", "1.5 months", "soon", "")),
        ({"every": "3M"}, "'3 minutes' or '3 months'"),
        ({"every": "monday"}, "use cron"),
        ({"cron": "0 0 30 2 *"}, "never comes"),
        ({"cron": "0 0 */31 * mon#2"}, "never comes"),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 7 * *"}, "wrong number of fields"),
        ({"cron": "@dayly"}, "Did you mean '@daily'"),
        ({"cron": "@daily", "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "timezone": "new york"}, "Did you mean 'America/New_York'"),
        ({"cron": "@daily", "timezone": "localtime"}, "unknown"),
    ],
)
def test_refusals(given: dict[str, str], problem: str) -> None:
    with pytest.raises(InvalidInput, match=problem):
        parse_cadence(**given)


def test_months_count_from_the_anchor() -> None:
    found = slots(parse_cadence("month"), datetime(2025, 1, 31, 9, 5, tzinfo=UTC), 95)
    assert [f"{slot:%m-%d %H:%M}" for slot in found] == ["02-28 09:05", "03-31 09:05", "04-30 09:05"]


def test_a_late_start_causes_no_drift() -> None:
    cadence, anchor, hour = parse_cadence("6h"), NEW_YEAR + timedelta(seconds=12.5), timedelta(hours=1)
    assert cadence.next_after(anchor - 99 * hour, anchor) == anchor + 6 * hour
    assert cadence.next_after(anchor + 7 * hour, anchor) == anchor + 12 * hour


def test_days_in_a_zone_keep_their_time_of_day() -> None:
    found = slots(parse_cadence("day", timezone="Europe/Berlin"), NEW_YEAR + timedelta(hours=8), 365)
    assert {slot.astimezone(ZoneInfo("Europe/Berlin")).hour for slot in found} == {9}


@pytest.mark.parametrize(
    ("given", "step"), [({"every": "1s"}, 1), ({"cron": "* * * * *"}, 60), ({"cron": "* * * * * *"}, 1)]
)
def test_ten_years_of_outage(given: dict[str, str], step: int) -> None:
    cadence = parse_cadence(**given, timezone="Australia/Lord_Howe")
    due, now = NEW_YEAR + timedelta(seconds=step), NEW_YEAR + timedelta(days=3650)
    assert cadence.catch_up(due, now + timedelta(seconds=0.5), NEW_YEAR) == (now, 3650 * 86400 // step - 1)


@pytest.mark.parametrize("zone", ZONES)
def test_a_daily_cron_fires_once_per_local_day(zone: str) -> None:
    for hour, minute in itertools.product((0, 1, 2, 3, 23), (0, 15, 30, 59)):
        found = slots(parse_cadence(cron=f"{minute} {hour} * * *", timezone=zone), NEW_YEAR, 365)
        local = [slot.astimezone(ZoneInfo(zone)) for slot in found]
        assert {b.toordinal() - a.toordinal() for a, b in itertools.pairwise(local)} == {1}
        assert sum((slot.hour, slot.minute) == (hour, minute) for slot in local) >= 364


@pytest.mark.parametrize("zone", ZONES)
def test_an_hourly_cron_fires_once_per_hour(zone: str) -> None:
    for change, minute in itertools.product(changes(zone), range(60)):
        found = slots(parse_cadence(cron=f"{minute} * * * *", timezone=zone), change - timedelta(days=1), 3)
        if zone == "Australia/Lord_Howe":  # Its clocks move by half an hour, so count local hours.
            hours = [local.toordinal() * 24 + local.hour for local in (s.astimezone(ZoneInfo(zone)) for s in found)]
            assert {b - a for a, b in itertools.pairwise(hours)} == {1}
        else:
            assert Counter(b - a for a, b in itertools.pairwise(found)) == {timedelta(hours=1): 71}


def random_cron(rng: random.Random) -> str:
    fields = (["0", "30", "*/15", "10,40"], ["*", "2", "0-3", "*/2", "0,23"], ["*", "*", "1-20", "L"], ["*"])
    return " ".join(rng.choice(field) for field in (*fields, ["*", "*", "sat,sun", "1-5"]))


@pytest.mark.parametrize("zone", [*ZONES, "America/Nuuk"])
def test_catching_up_agrees_with_stepping(zone: str) -> None:
    rng = random.Random(zone)
    for _ in range(60):
        every = rng.choice([None, None, "47m", "1d", "month"])
        cadence = parse_cadence(every, None if every else random_cron(rng), zone)
        anchor = rng.choice(changes(zone)) - timedelta(days=rng.uniform(0, 2))
        found = slots(cadence, anchor, 900 if every == "month" else 4)
        for index, (slot, following) in enumerate(itertools.pairwise(found)):
            now = (slot + (following - slot) * rng.choice([0, rng.random()])).astimezone(ZoneInfo(zone))
            assert cadence.catch_up(found[0], now, anchor) == (slot, index)
            assert cadence.next_after(now, anchor) == following


def test_without_clock_changes_cron_agrees_with_cronsim() -> None:
    rng = random.Random(1)
    for _ in range(100):
        cron, anchor = random_cron(rng), NEW_YEAR + timedelta(days=rng.uniform(0, 900))
        cadence = parse_cadence(cron=cron, timezone="Asia/Kathmandu")
        found = slots(cadence, anchor, 32)
        assert found == list(itertools.islice(CronSim(cron, anchor.astimezone(ZoneInfo("Asia/Kathmandu"))), len(found)))
        assert all((b - a).total_seconds() >= cadence.shortest_gap for a, b in itertools.pairwise(found))

import pytest

from orchestrator.errors import InvalidInput
from orchestrator.schedule_file import MAX_BYTES, ScheduleSpec, content_hash, read_schedules

FILE = """\
[schedules.quotes]
job = "expire"
every = "6 hours"

[schedules.digest]
job = "send"
cron = "0 7 * * MON-FRI"
timezone = "Europe/Berlin"
overlap = "queue"
jitter = "1m"
enabled = false
params = { Since = 2025-01-31, at = [07:00:00] }
"""
PARAMS = {"Since": "2025-01-31", "at": ["07:00:00"]}
SPECS = [
    ScheduleSpec("quotes", "expire", every="6 hours"),
    ScheduleSpec("digest", "send", None, "0 7 * * MON-FRI", "Europe/Berlin", PARAMS, "queue", 60, False),
]


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff# ours\r\n" + FILE.replace("\n", "  \r\n"),
        FILE.replace("schedules.q", "Schedules.q").replace("job", "JOB").replace("timezone", "Time_Zone"),
        FILE.replace("queue", "Queue").replace("false", '"No"').replace('"1m"', "60"),
    ],
)
def test_the_same_file_saved_in_other_ways(text: str) -> None:
    specs = read_schedules(text.encode())
    assert specs == SPECS
    assert content_hash(specs) == content_hash(reversed(SPECS))


def test_an_edit_changes_the_hash() -> None:
    edits = [("6 h", "7 h"), ("queue", "allow"), ("01-31", "01-30"), ("false", "true"), ("digest", "mail"), ("", "")]
    assert len({content_hash(read_schedules(FILE.replace(*edit).encode())) for edit in edits}) == len(edits)


def test_an_empty_table_means_no_schedules() -> None:
    assert read_schedules(b"[schedules]\n") == []


@pytest.mark.parametrize("line", ['every = "soon"', "every = true", "cron = [1]", 'cron = "0 0 31 2 *"', ""])
def test_a_bad_cadence_is_its_own_schedules_error(line: str) -> None:
    bad, good = read_schedules(FILE.replace('every = "6 hours"', line).encode())
    assert good.cadence().shortest_gap == 86400
    with pytest.raises(InvalidInput):
        bad.cadence()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (FILE, "", "half-written"),
        (FILE, "# soon\n", "half-written"),
        ('"6 hours"', "6 hours", "not valid TOML.*line 3"),
        (FILE, FILE[:27], "line 2, the end of the file"),
        ("every", "evry", "line 3, schedule 'quotes': unknown key 'evry'. Did you mean 'every'"),
        ("timezone", "tz", "line 8, schedule 'digest'.*Did you mean 'timezone'"),
        ("schedules.digest", "schedule.digest", "line 5: unknown key 'schedule'. Did you mean 'schedules'"),
        ("schedules.digest", "schedules.daily.digest", "needs quotes"),
        ("[schedules.digest]", "[[schedules.digest]]", "single brackets"),
        ('job = "expire"', "", "line 1, .*needs the name of its job"),
        ('job = "send"', 'job = "send"\nJob = "x"', "job is given twice"),
        ('"queue"', '"que"', "line 9, .*Did you mean 'queue'"),
        ('"1m"', '"-1"', "line 10, .*not a duration"),
        ("false", '"maybe"', "line 11, .*not true or false"),
        ("2025-01-31", "nan", "line 12, .*cannot hold nan"),
    ],
)
def test_faults_say_where(old: str, new: str, problem: str) -> None:
    with pytest.raises(InvalidInput, match=problem):
        read_schedules(FILE.replace(old, new).encode())


def test_files_that_are_not_ours() -> None:
    with pytest.raises(InvalidInput, match="Save the file as UTF-8"):
        read_schedules(FILE.encode("utf-16"))
    with pytest.raises(InvalidInput, match="larger than"):
        read_schedules(b" " * (MAX_BYTES + 1))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[schedules.a]\rjob = 'j'\r", "CR alone"), ("[schedules.a]\njob =\xa0'j'", "Line 2 has a non-b")],
)
def test_invisible_faults_are_named(text: str, cause: str) -> None:
    with pytest.raises(InvalidInput, match=cause):
        read_schedules(text.encode())

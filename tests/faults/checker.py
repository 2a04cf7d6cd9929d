"""Judges a deployment from outside: by its tables, its topics, its handlers' calls and its processes' exits.

It knows nothing of the faults. Each violation begins with the promise that it breaks.
"""

import asyncio
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from orchestrator_events import FINAL_PHASES

from tests.faults.app import is_bad, is_skipped
from tests.faults.deployment import Deployment, Request
from tests.faults.nodes import PATIENCE

_COUNTERS = ("success", "failed", "skipped")
_CRASHES_TO_GIVE_UP = 4  # Two among its neighbours, and two alone.


@dataclass
class Evidence:
    """All that is known of one run."""

    run: dict
    request: Request
    statuses: list[dict]
    calls: list[dict]
    written: list[int]
    finished: list[int]
    errors: list[dict]
    crashes: Counter
    children: int

    @property
    def completed(self) -> bool:
        return self.run["phase"] == "Completed"


async def check(deployment: Deployment) -> None:
    found = await violations(deployment)
    assert not found, "\n".join([f"{len(found)} violations (logs in {deployment.folder}):", *found[:20]])


async def violations(deployment: Deployment, patience: float = PATIENCE) -> list[str]:
    """Waits for the runs to end and their events to be published. Core and a worker must be running."""
    if deployment.scheduled:
        await deployment.patiently(lambda: deployment.client.disable_schedule("tick"))
    busy = "SELECT FROM ns.runs WHERE finished_at IS NULL UNION ALL SELECT FROM ns.outbox LIMIT 1"
    deadline = time.monotonic() + patience
    while (await deployment.unfinished() or await deployment.sql(busy)) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)

    runs = [dict(row) for row in await deployment.sql("SELECT *, id::text AS run_id FROM ns.runs")]
    stored_letters = {row[0] for row in await deployment.sql("SELECT id::text FROM ns.dead_letters")}
    letters = await asyncio.to_thread(deployment.topics.read, "dead-letter")
    found = [*_starts(deployment, runs), *_slots(runs), *_processes(deployment)]
    if unpublished := stored_letters - {letter["id"] for letter in letters}:
        found.append(f"A page commits once: the dead letters {sorted(unpublished)} were never published")
    for evidence in await _gather(deployment, runs):
        name = f"{evidence.run['command_id'] or evidence.run['job']} {evidence.run['run_id']}"
        for rule in (_ends, _statuses, _commits_once, _accounts, _attempts):
            found += [f"{violation} [{name}]" for violation in rule(evidence)]
    return found


async def _gather(deployment: Deployment, runs: list[dict]) -> list[Evidence]:
    async def table(columns: str, source: str) -> dict[str, list]:
        return _by_run(await deployment.sql(f"SELECT run_id::text, {columns} FROM {source}"))

    statuses = _by_run(await asyncio.to_thread(deployment.topics.read, "status"))
    calls = _by_run(deployment.calls())
    written, finished = await table("id", "written"), await table("records", "finished")
    errors = await table("key::int, lane, page, message", "ns.record_errors")
    crashes = await table("lane, page", "ns.timeline WHERE event = 'Crashed'")
    children = Counter(str(run["parent_id"]) for run in runs)
    return [
        Evidence(
            run,
            deployment.requests.get(run["command_id"]) or Request("tick", {}),
            statuses[(id := run["run_id"])],
            calls[id],
            [row["id"] for row in written[id]],
            [row["records"] for row in finished[id]],
            errors[id],
            Counter((row["lane"], row["page"]) for row in crashes[id]),
            children[id],
        )
        for run in runs
    ]


def _by_run(rows: Iterable) -> dict[str, list]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["run_id"]].append(row)
    return grouped


def _repeated(values: Iterable) -> list:
    return sorted(value for value, times in Counter(values).items() if times > 1)


def _starts(deployment: Deployment, runs: list[dict]) -> Iterator[str]:
    started = Counter(
        run["command_id"] for run in runs if run["job"] != "tick" or run["command_id"] in deployment.requests
    )
    for id in deployment.requests.keys() | started.keys():
        if started[id] != (id in deployment.requests):
            yield f"A run ends: the start {id} has {started[id]} runs"


def _slots(runs: list[dict]) -> Iterator[str]:
    for schedule, slot in _repeated((run["schedule"], run["scheduled_for"]) for run in runs if run["schedule"]):
        yield f"One firing per slot: {schedule} fired more than once for {slot}"


def _processes(deployment: Deployment) -> Iterator[str]:
    for node in deployment.nodes:
        # SIGTERM itself ends a process that has not yet set up its handler.
        if node.exit_code not in (None, 0, -signal.SIGKILL, -signal.SIGTERM) or node.says("Traceback (most recent"):
            yield f"Services outlast faults: {node.log} has a traceback or the exit code {node.exit_code}"


def _ends(e: Evidence) -> Iterator[str]:
    phase = e.run["phase"]
    if phase == "Failed":  # Only when crashes took every page, or the only one.
        expected = "killed its worker" in e.run["message"] and max(e.crashes.values(), default=0) >= _CRASHES_TO_GIVE_UP
        expected |= e.run["message"].startswith("No record succeeded") and e.run["failed"] > 0 and bool(e.crashes)
    else:
        expected = e.completed or (phase == "Cancelled" and e.request.cancelled)
    if not expected:
        yield f"A run ends: it is at {phase}: {e.run['message']}"


def _statuses(e: Evidence) -> Iterator[str]:
    first: dict[int, dict] = {}
    for status in e.statuses:
        original = first.setdefault(status["sequence"], status)
        if original != status and not _answers_a_duplicate(status, original):
            yield f"Status events: two differ under one sequence: {first[status['sequence']]} and {status}"
    if e.run["finished_at"] is None:
        return
    if list(first) != list(range(1, e.run["sequence"] + 1)):
        yield f"Status events: of {e.run['sequence']}, first deliveries were {list(first)}"
        return
    events = list(first.values())
    if [event for event in events if event["phase"] in FINAL_PHASES] != events[-1:]:
        yield f"A run ends: its phases were {[event['phase'] for event in events]}"
    if any(events[-1][name] != e.run[name] for name in ("phase", "total", *_COUNTERS)):
        yield f"A run ends: it changed after its final event {events[-1]}"
    for name in _COUNTERS:
        if (counts := [event[name] for event in events]) != sorted(counts):
            yield f"Status events: {name} went backwards: {counts}"


def _answers_a_duplicate(repeat: dict, original: dict) -> bool:
    """It has the run's numbers of that moment, which a commit without an event may have advanced."""
    advanced = {name: max(repeat[name], original[name]) for name in _COUNTERS}
    if original["total"] is None:
        advanced["total"] = repeat["total"]
    may_advance = original["command_id"] is not None and original["phase"] not in FINAL_PHASES
    return may_advance and repeat == original | advanced


def _commits_once(e: Evidence) -> Iterator[str]:
    job = e.run["job"]
    if twice := _repeated(e.written):
        yield f"A page commits once: rows {twice} were written more than once"
    if job != "count" and len(e.written) != e.run["success"]:
        yield f"A page commits once: {len(e.written)} rows for {e.run['success']} successes"
    if job in ("table", "count", "tick") and len(e.finished) != e.completed:
        yield f"A page commits once: its last step committed {len(e.finished)} times"
    if e.children != (e.completed and e.request.params.get("child", False)):
        yield f"A page commits once: it started {e.children} runs"
    given_up = sum(not (is_bad(error["key"]) and error["message"] == "planned") for error in e.errors)
    if job in ("table", "count") and e.finished and not given_up and e.finished[0] != e.request.params["size"]:
        yield f"A page commits once: the lanes' states counted {e.finished[0]} records"
    if job == "once" and (twice := _repeated(key for call in e.calls for key in call["keys"])):
        yield f"A page commits once: at_most_once records {twice} reached the handler again"
    pairs = {(tuple(sorted(call["keys"])), call["idempotency_key"]) for call in e.calls}
    if _repeated(keys for keys, _ in pairs) or _repeated(key for _, key in pairs):
        yield "A page commits once: idempotency keys and sets of records do not match one to one"


def _accounts(e: Evidence) -> Iterator[str]:
    failed = [error["key"] for error in e.errors]
    if len(failed) != e.run["failed"] or _repeated(failed) or set(failed) & set(e.written):
        yield f"Every record is accounted for: {e.run['failed']} failed, with errors for {failed} and rows {e.written}"
    if not e.completed or e.run["job"] == "tick":
        return
    keys = set(range(1, e.request.params["size"] + 1))
    skipped = set(filter(is_skipped, keys - set(failed)))
    succeeded = keys - skipped - set(failed)
    counts = [e.run[name] for name in ("total", *_COUNTERS)]
    if counts != [len(keys), len(succeeded), len(failed), len(skipped)] or any(map(is_bad, succeeded)):
        yield f"Every record is accounted for: of {len(keys)} records, total, success, failed and skipped are {counts}"
    if e.run["job"] != "count" and set(e.written) != succeeded:
        yield f"Every record is accounted for: rows {sorted(succeeded ^ set(e.written))} are missing or extra"


def _attempts(e: Evidence) -> Iterator[str]:
    """An attempt is spent, and a record fails, only through the handler's doing or that of repeated crashes."""
    own_faults = {(call["lane"], call["page"], call["attempt"]) for call in e.calls if call["fails"]}
    for call in e.calls:
        if call["attempt"] > 1 and (call["lane"], call["page"], call["attempt"] - 1) not in own_faults:
            waits = [status["message"] for status in e.statuses if status["phase"] == "Retrying"]
            yield f"Waiting is not failing: page {call['page']} was at attempt {call['attempt']} after {waits}"
    script = e.request.params.get("script", {})
    for lane, page, message in {(error["lane"], error["page"], error["message"]) for error in e.errors}:
        excused = (
            message == "planned"
            or (script.get(str(page)) == "hang" and "timeout" in message)
            or ("killed its worker" in message and e.crashes[lane, page] >= _CRASHES_TO_GIVE_UP)
            or (e.run["job"] == "once" and "at_most_once" in message)
        )
        if not excused:
            yield f"Waiting is not failing: page {page} of lane {lane} failed: {message}"

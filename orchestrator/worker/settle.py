"""Decides what a call's result means for its records, its page and its run. Nothing here does I/O."""

import copy
import pickle
import random
from dataclasses import replace
from typing import Any

from orchestrator.durations import in_words
from orchestrator.jobs import exact
from orchestrator.jobs.job import Job
from orchestrator.jobs.keys import key_of, spell
from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.result import Result
from orchestrator.store.record_errors import Failure
from orchestrator.worker.position import Chunk, Ledger, Part, Pending, Position, Settlement

DEAD_PAGES_IN_A_ROW = 5
PROBES = 8
_REFUSALS_BEFORE_PROBING = 3  # The page and both its halves.


def settle(job: Job[..., Any], at: Position, chunk: Chunk | None, result: Result) -> Settlement:
    """`chunk` is None for a step that has no records: a plan, a finish, a failed read, or a job with no source."""
    if chunk is None:
        return _settle_step(job, at, result)
    if at.pending is None and result.error is None and not result.outcomes:
        memo = chunk.memo
        if "dead" in memo:
            memo = {name: value for name, value in memo.items() if name != "dead"}
        settlement = _next_page(at, chunk.cursor, chunk.last, memo)
        settlement.success, settlement.skipped, settlement.page_state = len(chunk.keys), chunk.skipped, result.state
        if chunk.keys or chunk.skipped or not chunk.last:
            settlement.phase, settlement.message = "Progress", f"Page {at.page} done"
        else:
            settlement.pages = 0  # There was nothing to read.
        return settlement
    return _PageSettler(job, at, chunk, result).settlement()


def pin(at: Position, chunk: Chunk) -> Settlement:
    """Stores which records an `at_most_once` handler is about to get."""
    pending = copy.deepcopy(at.pending) or Pending([Part([])], chunk.cursor, chunk.last)
    pending.parts[0].items, pending.begun_at_crash = _items(chunk, range(len(chunk.keys))), at.crashes
    return Settlement(replace(at, memo=chunk.memo, pending=pending), skipped=chunk.skipped)


def _next_page(at: Position, cursor: str | None, last: bool, memo: dict[str, Any]) -> Settlement:
    return Settlement(Position("page", at.page + (not last), 1, cursor, memo), "done" if last else "ready", pages=1)


def _items(chunk: Chunk, positions: Any) -> list[str]:
    originals = chunk.keys if chunk.pickled is None else pickle.loads(chunk.pickled)
    return [exact.encode(originals[position]) for position in positions]


def _wait(settlement: Settlement, job: Job[..., Any], at: Position, outcome: Outcome, what: str) -> None:
    delay = outcome.after or 0
    if outcome.kind == "retry" or outcome.announce:
        delay = job.retry.backoff(at.attempt) if outcome.after is None else outcome.after
        spent = f"attempt {at.attempt} of {job.retry.attempts} failed" if outcome.kind == "retry" else "waiting"
        settlement.phase = "Retrying"
        settlement.message = f"{what} {spent}, next try in {in_words(delay)}: {outcome.message}"
        settlement.ledger = settlement.ledger or Ledger()
        settlement.ledger.trouble = outcome
    if delay > 0:
        settlement.state, settlement.delay = "waiting", max(delay, settlement.delay)
        settlement.reason = outcome.message


def _cleared(at: Position, keeps_records: bool) -> Position:
    pending = replace(at.pending, begun_at_crash=None) if at.pending and keeps_records else None
    return Position(at.step, at.page, at.attempt, at.cursor, at.memo, pending)


def _settle_step(job: Job[..., Any], at: Position, result: Result) -> Settlement:
    error = result.error
    if error is None:
        done = Settlement(_cleared(at, False), "done", page_state=result.state)
        if at.step != "finish":
            done.phase, done.message, done.pages = "Progress", f"Page {at.page} done", 1
        return done
    reads = at.step != "finish" and job.source is not None
    what = "Reading the source" if reads else "The finish step" if at.step == "finish" else "The page"
    # The crashes are the evidence of an interruption, so they stay until its page is given up on.
    settlement = Settlement(replace(at) if at.interrupted and error.kind != "dead" else _cleared(at, reads))
    if error.kind == "snooze" or (error.kind == "retry" and at.attempt < job.retry.attempts):
        settlement.position.attempt += error.kind == "retry"
        _wait(settlement, job, at, error, f"{what}:")
        return settlement
    settlement.fatal, settlement.ledger = f"{what} failed: {error.message}", Ledger(trouble=error)
    if not reads:
        settlement.phase, settlement.message, settlement.ledger.dead_records = "PageFailed", settlement.fatal, 0
    return settlement


class _PageSettler:
    """Settles the first part of a page on which something went other than well."""

    def __init__(self, job: Job[..., Any], at: Position, chunk: Chunk, result: Result) -> None:
        self._job, self._at, self._chunk, self._result = job, at, chunk, result
        self._pending = copy.deepcopy(at.pending) or Pending([Part([])], chunk.cursor, chunk.last)
        self._pending.begun_at_crash = None
        self._timeouts = self._pending.parts.pop(0).timeouts
        self._ledger = Ledger()
        self._settlement = Settlement(at, skipped=chunk.skipped, page_state=result.state, ledger=self._ledger)

    def settlement(self) -> Settlement:
        unsettled = self._count()
        self._pending.proven |= self._settlement.success > 0
        # Snoozed records are placed first, so that they end up behind those that have a backoff to wait for.
        for kind in ("snooze", "outage", "retry", "terminal", "dead", "fatal"):
            if kind in unsettled:
                outcomes = [outcome for _, outcome in unsettled[kind]]
                gravest = max(outcomes, key=lambda outcome: (outcome.announce, outcome.after or 0))
                self._place(
                    _items(self._chunk, [position for position, _ in unsettled[kind]]), unsettled[kind], gravest
                )
        if (error := self._result.error) and error.kind != "snooze" and not unsettled:
            self._ledger.trouble = error  # Every record was done with before it, but somebody should hear of it.
        return self._conclude()

    def _count(self) -> dict[str, list[tuple[int, Outcome]]]:
        """Counts the records that are settled, and returns the others by kind."""
        result, unsettled, failed = self._result, dict[str, list[tuple[int, Outcome]]](), []
        for position, key in enumerate(self._chunk.keys):
            own = result.outcomes.get(key)
            outcome = own or (None if key in result.kept else result.error)
            if outcome is None:
                self._settlement.success += 1
            elif outcome.kind == "skip":
                self._settlement.skipped += 1
            elif own and own.kind == "terminal":
                failed.append((position, own))
            else:
                kind = "outage" if outcome.announce else outcome.kind
                unsettled.setdefault(kind, []).append((position, outcome))
        self._fail(_items(self._chunk, [position for position, _ in failed]), failed)
        return unsettled

    def _place(self, items: list[str], records: list[tuple[int, Outcome]], outcome: Outcome) -> None:
        job, attempt, parts = self._job, self._at.attempt, self._pending.parts
        may_split = job.split and self._result.error is not None
        timeouts = self._timeouts + outcome.oversized
        exhausted = outcome.kind == "retry" and attempt >= job.retry.attempts
        if outcome.kind == "fatal":
            parts.insert(0, Part(items, attempt))
            self._settlement.fatal, self._ledger.trouble = outcome.message, outcome
        elif (
            may_split
            and outcome.oversized
            and len(items) > 1
            and (timeouts > 1 or exhausted or outcome.kind == "terminal")
        ):
            self._halve(items)
        elif may_split and outcome.kind == "terminal":
            self._narrow_down(items, records, outcome)
        elif exhausted or outcome.kind in ("terminal", "dead"):
            self._give_up(items, records, outcome)
        else:
            # What met an outage goes last. If the records themselves were the cause, the next probe then shows it.
            place = len(parts) if outcome.announce else 0
            parts.insert(place, Part(items, attempt + (outcome.kind == "retry"), timeouts))
            _wait(self._settlement, job, self._at, outcome, f"Page {self._at.page}:")

    def _halve(self, items: list[str]) -> None:
        middle = len(items) // 2
        self._pending.parts += [Part(items[:middle], self._at.attempt), Part(items[middle:], self._at.attempt)]

    def _narrow_down(self, items: list[str], records: list[tuple[int, Outcome]], outcome: Outcome) -> None:
        """Two failing halves prove nothing, so lone records from across the page are tried before it is blamed."""
        pending = self._pending
        pending.refusals += not pending.proven
        if not pending.proven and pending.refusals >= _REFUSALS_BEFORE_PROBING + PROBES:
            rest = [item for part in pending.parts for item in part.items]
            pending.parts = []
            self._ledger.failures += [Failure(self._key_of(item), item, outcome) for item in rest]
            self._give_up(items, records, outcome, also=len(rest) + PROBES - 1)
        elif len(items) == 1:
            self._fail(items, records)
        else:
            self._halve(items)
        if not pending.proven and pending.refusals == _REFUSALS_BEFORE_PROBING:
            self._pick_probes()

    def _pick_probes(self) -> None:
        parts = self._pending.parts
        places = [(part, index) for part in parts for index in range(len(part.items))]
        if len(places) >= PROBES:
            chance = random.Random(len(places))  # One from each stretch, but not at a stride that bad records share.
            picks = [
                chance.choice(places[len(places) * i // PROBES : len(places) * (i + 1) // PROBES])
                for i in range(PROBES)
            ]
            probes = [Part([part.items.pop(index)], part.attempt) for part, index in reversed(picks)]
            self._pending.parts = probes[::-1] + [part for part in parts if part.items]
        else:
            self._pending.parts = [Part([item], part.attempt) for part in parts for item in part.items]

    def _key_of(self, item: str) -> str:
        value = exact.decode(item)
        return spell(value if self._chunk.pickled is None else key_of(value, self._job.key))

    def _fail(self, items: list[str], records: list[tuple[int, Outcome]]) -> None:
        for item, (position, outcome) in zip(items, records, strict=True):
            self._ledger.failures.append(Failure(spell(self._chunk.keys[position]), item, outcome))

    def _give_up(self, items: list[str], records: list[tuple[int, Outcome]], outcome: Outcome, also: int = 0) -> None:
        self._fail(items, records)
        self._pending.dead, self._ledger.trouble = True, outcome
        self._ledger.dead_records = (self._ledger.dead_records or 0) + len(items) + also
        self._settlement.phase = "PageFailed"
        self._settlement.message = f"Page {self._at.page} was given up on: {outcome.message}"

    def _conclude(self) -> Settlement:
        at, pending, settlement, memo = self._at, self._pending, self._settlement, dict(self._chunk.memo)
        if pending.parts:
            settlement.position = Position("page", at.page, pending.parts[0].attempt, at.cursor, memo, pending)
        else:
            in_a_row = memo.pop("dead", 0) + 1
            if pending.dead and not pending.proven:
                memo["dead"] = in_a_row
                if in_a_row >= DEAD_PAGES_IN_A_ROW:
                    settlement.fatal = f"{in_a_row} pages in a row were given up on. {settlement.message or ''}".strip()
            moved = _next_page(at, pending.cursor, pending.last, memo)
            settlement.position, settlement.state, settlement.pages = moved.position, moved.state, 1
        if settlement.phase is None and (
            settlement.pages or settlement.success or settlement.skipped or self._ledger.failures
        ):
            settlement.phase = "Progress"
            settlement.message = f"Page {at.page} {'done' if settlement.pages else 'partly done'}"
        if self._ledger == Ledger():
            settlement.ledger = None
        return settlement

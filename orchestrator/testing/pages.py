"""Runs one page or one finish step through the worker's own rules, with no database and no resource limits."""

import inspect
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, cast

from orchestrator.errors import InvalidInput
from orchestrator.jobs import exact
from orchestrator.jobs.job import Job, Types
from orchestrator.jobs.keys import key_of, spell
from orchestrator.jobs.outcomes import Outcome
from orchestrator.jobs.page import Finish, Page
from orchestrator.jobs.params import ParamsCheck, encode_params
from orchestrator.jobs.result import Result, result_of, salvage, validated
from orchestrator.testing.results import PageResult
from orchestrator.worker.execution import Execution
from orchestrator.worker.position import Chunk, Position
from orchestrator.worker.settle import settle
from orchestrator.worker.station import Station

Fetcher = Callable[..., Any]
_ABSENT = cast(Any, None)


class _Host(Execution):
    def __init__(
        self,
        job: Job[..., Any],
        params: Any,
        context: Any,
        fetch: Fetcher | None,
        run_id: str | None,
        lane: int,
        scheduled_for: datetime | None,
    ) -> None:
        if not isinstance(job, Job):
            raise InvalidInput(f"{job!r} is not a job. Pass the function that @app.job decorates.")
        self.station = Station(job, Types(job), database=_ABSENT, foreign=False, reader=_ABSENT, gate=None)
        run_id = run_id or str(uuid.uuid4())
        super().__init__(self.station, run_id, run_id, lane, scheduled_for)
        text, types = encode_params(params), self.station.types
        if schema := types.definition(None)["params_schema"]:
            ParamsCheck(job.name, schema)(text)
        self.params = types.params.validate_json(text) if types.params else json.loads(text)
        self.context, self._fetcher = context, fetch

    async def fetch(self, sql: str, args: tuple[Any, ...]) -> list[dict[str, Any]]:
        if self._fetcher is None:
            raise InvalidInput("There is no database here. Pass fetch=lambda sql, *args: [rows], or use the engine.")
        rows = self._fetcher(sql, *args)
        return [dict(row) for row in (await rows if inspect.isawaitable(rows) else rows)]

    async def attempt(self, fn: Callable[[Any], Any], step: Page | Finish, catch: bool) -> Outcome | None:
        self.raised: Exception | None = None

        async def work() -> None:
            self.handler_began = True
            self.start_timeout(lambda: None)
            try:
                await fn(step)
            except Exception as error:
                self.raised = error
                raise

        outcome = await self.guarded(work)
        if outcome is not None and not catch:
            raise self.raised or TimeoutError(outcome.message)
        return outcome


async def run_page(
    job: Job[..., Any],
    records: Iterable[Any] = (),
    *,
    params: Any = None,
    context: Any = None,
    state: Mapping[str, Any] | None = None,
    fetch: Fetcher | None = None,
    attempt: int = 1,
    number: int = 1,
    lane: int = 0,
    run_id: str | None = None,
    scheduled_for: datetime | None = None,
    catch: bool = False,
) -> PageResult:
    """Calls the handler once. What it raises is raised here, unless `catch` asks what the engine would make of it."""
    host, given = _Host(job, params, context, fetch, run_id, lane, scheduled_for), list(records)
    if job.source is None and given:
        raise InvalidInput(f"The job {job.name} has no source, so its page has no records.")
    try:
        all_keys = [key_of(record, job.key) for record in given]
    except KeyError, AttributeError:
        raise InvalidInput(f"Each record of {job.name} needs its key: {', '.join(job.key)}.") from None
    if len(set(all_keys)) < len(all_keys):
        raise InvalidInput("Two records have the same key. Give each its own.")
    typed, keys, invalid = validated(host.station.types.records, given, all_keys)
    stored_state = exact.encode(state or {})
    page: Page = Page(host, attempt, number, typed, keys, job.key, stored_state)
    error = await host.attempt(host.station.handler, page, catch) if keys or job.source is None else None
    if error is None:
        result = result_of(page, invalid)
    else:
        interrupted = host.interruption is not None
        result = salvage(page, invalid, error, interrupted=interrupted, at_most_once=job.at_most_once)
    chunk = None if job.source is None else Chunk(given, all_keys, None, False, {})
    shown = _show(job, Position("page", number, attempt, None, {}), chunk, result)
    shown.state = exact.decode(result.state or stored_state)
    return shown


async def run_finish(
    job: Job[..., Any],
    *,
    success: int = 0,
    failed: int = 0,
    skipped: int = 0,
    states: Iterable[Mapping[str, Any]] = ({},),
    params: Any = None,
    context: Any = None,
    fetch: Fetcher | None = None,
    attempt: int = 1,
    run_id: str | None = None,
    scheduled_for: datetime | None = None,
    catch: bool = False,
) -> PageResult:
    """Calls the job's finish step once, as if the run had these totals and its lanes these states."""
    host = _Host(job, params, context, fetch, run_id, 0, scheduled_for)
    if host.station.finisher is None:
        raise InvalidInput(f"The job {job.name} has no finish step. Add one with @{job.name}.finish.")
    counts = {"success": success, "failed": failed, "skipped": skipped}
    step: Finish = Finish(host, attempt, counts, [exact.decode(exact.encode(state)) for state in states])
    error = await host.attempt(host.station.finisher, step, catch)
    result = Result(step._writes) if error is None else Result(error=error)
    return _show(job, Position("finish", 1, attempt, None, {}), None, result)


def _show(job: Job[..., Any], at: Position, chunk: Chunk | None, result: Result) -> PageResult:
    settlement = settle(job, at, chunk, result)
    error = result.error.error if result.error else None
    shown = PageResult(writes=result.writes, error=error, ends_run=settlement.fatal)
    comes_back = settlement.state != "done" and (chunk is None or settlement.position.pending is not None)
    if comes_back and settlement.fatal is None:
        shown.retry_in = settlement.delay
    failures = {failure.key: failure.outcome for failure in settlement.ledger.failures} if settlement.ledger else {}
    for key in chunk.keys if chunk else ():
        if spell(key) in failures:
            shown.failed[key] = failures[spell(key)].message
        elif result.keeps_rows_of(key):
            (shown.skipped if key in result.outcomes else shown.succeeded).append(key)
        elif outcome := result.outcomes.get(key, result.error):
            shown.retried[key] = outcome.message
    return shown

"""What a handler is given."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from datetime import date, datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any, Protocol, overload
from uuid import UUID

from orchestrator.durations import Duration, to_seconds
from orchestrator.errors import InvalidInput
from orchestrator.jobs import exact
from orchestrator.jobs.calls import as_async
from orchestrator.jobs.keys import digest, key_of, spell, with_times
from orchestrator.jobs.outcomes import NOT_REACHED, SKIP, Outcome
from orchestrator.jobs.sources import Columns, column_names
from orchestrator.jobs.staging import NOBODY, Staging, Write
from orchestrator.jobs.text import clean

Key = int | str | UUID | date | Decimal | tuple[Any, ...]

_LOOK_BACK = 16
_each_record: ContextVar[Any] = ContextVar("each_record", default=NOBODY)


class Host(Protocol):
    """The side of a page that the worker, or the test kit, supplies."""

    run_id: str
    original_id: str
    lane: int
    params: Any
    context: Any
    scheduled_for: datetime | None

    async def fetch(self, sql: str, args: tuple[Any, ...]) -> list[dict[str, Any]]: ...

    async def call[T](self, fn: Callable[[Any], Awaitable[T]], record: Any) -> T | Outcome:
        """One call of `each`: takes a permit, and turns an error or an interruption into an outcome."""

    def each_began(self, callers: list[asyncio.Task[None]]) -> None:
        """Until `each_ended`, an interruption cancels these tasks and lets the handler go on."""

    def each_ended(self) -> None: ...

    def half_done(self, outcome: Outcome) -> Outcome:
        """The outcome of a record for which an earlier `each` has had its effect."""
        return outcome


class Step[Params = Any](Staging):
    """What a page and a finish step share."""

    def __init__(self, host: Host, attempt: int) -> None:
        self._host = host
        self._writes = []
        self.attempt = attempt
        self.params: Params = host.params
        self.context: Any = host.context
        self.run_id = host.run_id
        self.scheduled_for = host.scheduled_for

    async def fetch(self, sql: str, *args: Any) -> list[dict[str, Any]]:
        """Reads now, outside the commit, so it does not see staged writes."""
        return await self._host.fetch(sql, args)


class Finish[Params = Any](Step[Params]):
    """The last step of a run. `states` has each lane's `page.state`, in lane order."""

    def __init__(self, host: Host, attempt: int, counts: Mapping[str, int], states: list[dict[str, Any]]) -> None:
        super().__init__(host, attempt)
        self.success, self.failed, self.skipped = counts["success"], counts["failed"], counts["skipped"]
        self.total = self.success + self.failed + self.skipped
        self.states = states

    @property
    def idempotency_key(self) -> str:
        return digest(self._host.original_id, "finish")


class Page[Record = Any, Params = Any](Step[Params]):
    """Some records, one handler call, one commit. A record that the handler does not mark is a success."""

    def __init__(
        self,
        host: Host,
        attempt: int,
        number: int,
        records: list[Record],
        keys: list[Any],
        key: tuple[str, ...],
        stored_state: str | None,
    ) -> None:
        super().__init__(host, attempt)
        self.number = number
        self.lane = host.lane
        self.records = list(records)  # The handler may sort or filter its own list.
        self._records, self._keys, self._key = records, keys, key
        self._stored_state = stored_state
        self._state: dict[str, Any] | None = None
        self._outcomes: dict[Any, Outcome] = {}
        self._each_results: dict[Any, Any] = {}
        self._staged_outside_each = False
        self._first_joinable = self._unawaited = 0
        self._last_place: dict[Any, int] = {}
        self._by_identity: dict[int, Any] | None = None

    @property
    def state(self) -> dict[str, Any]:
        """The lane's own memory, saved with each commit."""
        if self._state is None:
            self._state = exact.decode(self._stored_state) if self._stored_state else {}
        return self._state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self._state = value

    @property
    def idempotency_key(self) -> str:
        """The same for the same records, through retries and replays. New in the next run."""
        return digest(self._host.original_id, "page", sorted(map(spell, self._keys)))

    def key_for(self, record: Record | Key) -> str:
        """An idempotency key for one record, whichever page it is on."""
        return digest(self._host.original_id, "record", spell(self._find(record)))

    def fail(self, record: Record | Key, reason: object) -> None:
        """Gives up on the record. Its staged rows are dropped, and it gets a record error."""
        error = reason if isinstance(reason, BaseException) else None
        message = Outcome.of(error).message if error else clean(str(reason))
        self._outcomes[self._find(record)] = Outcome("terminal", message, error=error)

    def skip(self, record: Record | Key) -> None:
        """Counts the record as skipped. Its staged rows are kept."""
        self._outcomes[self._find(record)] = SKIP

    def retry(
        self, record: Record | Key, reason: object = "Marked for retry", *, after: Duration | None = None
    ) -> None:
        """Drops the record's staged rows and brings it back after the backoff. The rest of the page commits."""
        seconds = None if after is None else to_seconds(after, "after")
        self._outcomes[self._find(record)] = Outcome("retry", clean(str(reason)), seconds)

    @overload
    def each[T](
        self, fn: Callable[[Record], Awaitable[T | None]], *, concurrency: int = 10
    ) -> Coroutine[Any, Any, list[T]]: ...
    @overload
    def each[T](self, fn: Callable[[Record], T | None], *, concurrency: int = 10) -> Coroutine[Any, Any, list[T]]: ...
    def each(self, fn: Callable[[Record], Any], *, concurrency: int = 10) -> Coroutine[Any, Any, list[Any]]:
        """Calls `fn` for each unmarked record, and returns the results that are not None, in record order.

        An error fails or retries its own record. On a timeout or a shutdown this returns early, and the records
        that it did not finish come back later.
        """
        if concurrency < 1:
            raise InvalidInput("each needs a concurrency of at least 1.")
        self._unawaited += 1
        return self._each(fn, concurrency)

    async def _each(self, fn: Callable[[Record], Any], concurrency: int) -> list[Any]:
        call, host, outcomes = as_async(fn), self._host, self._outcomes
        todo = [(key, record) for record in self.records if (key := self._find(record)) not in outcomes]
        waiting = iter(enumerate(todo))
        results: list[Any] = [NOT_REACHED] * len(todo)

        async def caller() -> None:
            for position, (key, record) in waiting:
                _each_record.set(key)
                results[position] = await host.call(call, record)

        self._first_joinable = len(self._writes)
        callers = [asyncio.create_task(caller()) for _ in range(min(concurrency, len(todo)))]
        host.each_began(callers)
        try:
            await asyncio.gather(*callers, return_exceptions=True)
        finally:
            self._unawaited -= 1
            host.each_ended()
            earlier = self._each_results
            self._each_results = {key: result for (key, _), result in zip(todo, results, strict=True)}
            for (key, _), result in zip(todo, results, strict=True):
                if isinstance(result, Outcome):
                    outcomes[key] = host.half_done(result) if key in earlier else result
        return [
            result for (key, _), result in zip(todo, results, strict=True) if result is not None and key not in outcomes
        ]

    def _find(self, record: Any) -> Any:
        """The key of a record of this page, given the record, a copy of it or its key."""
        if self._by_identity is None:
            self._by_identity = dict(zip(map(id, self._records), self._keys, strict=True))
        key = self._by_identity.get(id(record), NOBODY)
        if key is NOBODY and (key := self._all_carried([record], self._key)[0]) is NOBODY:
            raise InvalidInput("That is not a record of this page. Pass one of page.records, or its key.")
        return key

    def _all_carried(self, rows: list[Any], columns: tuple[str, ...]) -> list[Any]:
        try:
            carried = list(map(itemgetter(*columns), rows))
            return self._keys.copy() if carried == self._keys else list(map(self._own_keys.__getitem__, carried))
        except LookupError, TypeError:
            return [self._carried(row, columns) for row in rows]

    @functools.cached_property
    def _own_keys(self) -> dict[Any, Any]:
        return dict(zip(self._keys, self._keys, strict=True))

    def _carried(self, row: Any, columns: tuple[str, ...]) -> Any:
        known = self._own_keys
        try:
            key = key_of(row, columns)
            if key in known:
                return known[key]
        except LookupError, AttributeError, TypeError:
            return NOBODY
        if NOBODY not in known:  # A vendor's JSON spells a UUID or a number as text.
            known.update({NOBODY: NOBODY} | {spell(own): own for own in self._keys} | known)
        return known.get(spell(key), known.get(spell(with_times(key)), NOBODY))

    def _add(self, write: Write) -> None:
        """The calls of `each` interleave anyway, so a write may join an earlier one if its record's order is kept."""
        current = _each_record.get()
        if current is NOBODY:
            super()._add(write)
            return
        for place in range(max(self._last_place.get(current, 0), self._first_joinable), len(self._writes))[:_LOOK_BACK]:
            if self._writes[place].absorb(write):
                break
        else:
            place = len(self._writes)
            self._writes.append(write)
        self._last_place[current] = place

    def _owners(self, write: Write, owner: Columns | None) -> list[Any]:
        rows, current = write.rows, _each_record.get()
        self._staged_outside_each |= current is NOBODY
        if current is not NOBODY or not self._keys or write.kind in ("execute", "start"):
            return [current] * len(rows)
        if owner is not None:
            return self._all_carried(rows, column_names(owner))
        owners = self._all_carried(rows, self._key)
        if len(write.key) == len(self._key) and write.key != self._key and NOBODY in owners:
            # Under another name, the values are taken for keys only if every one of them is.
            renamed = self._all_carried(rows, write.key)
            if NOBODY not in renamed:
                return renamed
        return owners

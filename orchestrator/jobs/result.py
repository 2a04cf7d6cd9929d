"""What one call of a handler leaves to commit."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.errors import InvalidInput
from orchestrator.jobs import exact
from orchestrator.jobs.outcomes import NOT_REACHED, Outcome
from orchestrator.jobs.page import Page
from orchestrator.jobs.staging import Write

_TRIPS = (ValidationError, ArithmeticError, AttributeError, LookupError, TypeError)


@dataclass(slots=True)
class Result:
    """With an `error`, only the records in `kept` succeeded. Without one, all did that have no outcome."""

    writes: list[Write] = field(default_factory=list)
    outcomes: dict[Any, Outcome] = field(default_factory=dict)
    error: Outcome | None = None
    kept: frozenset[Any] = frozenset()
    state: str | None = None

    def keeps_rows_of(self, owner: Any) -> bool:
        outcome = self.outcomes.get(owner)
        return outcome.kind == "skip" if outcome else self.error is None or owner in self.kept

    def is_void(self, keys: list[Any]) -> bool:
        """Whether every record comes back as if it had not been reached."""
        return not self.kept and all(self.outcomes.get(key, self.error) is NOT_REACHED for key in keys)

    def without(self, owner: Any, outcome: Outcome) -> Result:
        """With one more record failed."""
        return _pruned(replace(self, outcomes=self.outcomes | {owner: outcome}))


def result_of(page: Page, invalid: dict[Any, Outcome]) -> Result:
    """For a handler that returned."""
    if page._unawaited:
        raise InvalidInput("page.each(...) was not awaited. Write `await page.each(...)` in an `async def` handler.")
    outcomes = page._outcomes
    if outcomes and all(key in outcomes and outcomes[key].kind not in ("skip", "terminal") for key in page._keys):
        return Result([], invalid | outcomes)  # Every record comes back, so the call counts for nothing.
    state = None if page._state is None else exact.encode(page._state)
    return _pruned(Result(page._writes, invalid | outcomes if invalid else outcomes, state=state))


def salvage(
    page: Page, invalid: dict[Any, Outcome], error: Outcome, *, interrupted: bool, at_most_once: bool
) -> Result:
    """For a handler that did not return. Only what `each` finished is kept, and only if no row can be missing."""
    called = page._each_results
    outcomes = {key: outcome for key, outcome in page._outcomes.items() if key in called}
    if page._staged_outside_each:
        return Result([], invalid | {key: mark for key, mark in outcomes.items() if mark.kind != "skip"}, error)
    kept = frozenset(
        key
        for key, returned in called.items()
        if key not in outcomes and (at_most_once or (returned is None and interrupted))
    )
    return _pruned(Result(page._writes, invalid | outcomes, error, kept))


def _pruned(result: Result) -> Result:
    if result.writes and (result.outcomes or result.error):
        result.writes = [kept for write in result.writes if (kept := write.only(result.keeps_rows_of)).rows]
    return result


def validated(
    adapter: TypeAdapter[list[Any]] | None, records: list[Any], keys: list[Any]
) -> tuple[list[Any], list[Any], dict[Any, Outcome]]:
    """The typed records, their keys, and an outcome for each record that its model refuses."""
    if adapter is None:
        return records, keys, {}
    try:
        return adapter.validate_python(records, by_name=True), keys, {}
    except ValidationError as error:
        suspects: Iterable[Any] = {
            problem["loc"][0] for problem in error.errors(include_url=False, include_input=False)
        }
    except _TRIPS:  # A validator tripped over some record.
        suspects = range(len(records))
    invalid = {}
    for position in suspects:
        try:
            adapter.validate_python([records[position]], by_name=True)
        except _TRIPS as error:
            invalid[keys[position]] = Outcome("terminal", Outcome.of(error).message.replace(" 0.", " "))
    valid = [record for key, record in zip(keys, records, strict=True) if key not in invalid]
    return adapter.validate_python(valid, by_name=True), [key for key in keys if key not in invalid], invalid

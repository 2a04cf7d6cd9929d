"""Brings the stored schedules in line with a configuration."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.durations import in_words
from orchestrator.schedule_file import ScheduleSpec
from orchestrator.store import schedules
from orchestrator.store.database import Queries
from orchestrator.store.schedules import ScheduleRow
from orchestrator.store.schedules_rules import Rules
from orchestrator.store.schedules_view import shown_params

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


@dataclass(slots=True)
class Change:
    """`action` is added, changed, restored or removed. `detail` is for people, and holds no secret."""

    name: str
    action: str
    detail: str


@dataclass(slots=True)
class Applied:
    """`errors` has the reason for each schedule of the configuration that cannot run, whether it changed or not."""

    dry_run: bool
    changes: list[Change] = field(default_factory=list)
    unchanged: int = 0
    errors: dict[str, str] = field(default_factory=dict)


def configure(old: ScheduleRow | None, spec: ScheduleSpec, source: str, rules: Rules) -> ScheduleRow:
    """The row that `spec` asks for. It keeps the old one's counts, anchor and operator's `disable`."""
    new = ScheduleRow(
        spec.name, spec.job, spec.every, spec.cron, spec.timezone, _encode(dict(spec.params)), spec.overlap,
        spec.jitter, spec.enabled, source,
    )  # fmt: skip
    if old is None:
        return rules.settle(new)
    new = new._replace(
        switched=None if old.switched and spec.enabled else old.switched,  # An `enable` ends once the file agrees.
        cadence=old.cadence,
        anchor=old.anchor,
        due_at=old.due_at,
        missed=old.missed,
        skipped=old.skipped,
        last_skipped_at=old.last_skipped_at,
    )
    return rules.settle(new, was_enabled=old.enabled)


def without(row: ScheduleRow) -> ScheduleRow:
    return row._replace(removed=True, fire_at=None, error=None)


async def apply_file(queries: Queries, specs: Sequence[ScheduleSpec], rules: Rules, *, dry_run: bool) -> Applied:
    """Unless it is a dry run, the caller holds the lock. Working in batches keeps the transaction from idling."""
    applied = Applied(dry_run)
    for batch in _batches(specs):
        stored = {row.name: row for row in await schedules.named(queries, [spec.name for spec in batch])}
        rows = []
        for spec in batch:
            old = stored.get(spec.name)
            if (new := configure(old, spec, "file", rules)) != old:
                rows.append(new)
            if new != old and (change := _change(old, new, rules)):
                applied.changes.append(change)
            else:
                applied.unchanged += 1
            if new.error:
                applied.errors[new.name] = new.error
        if not dry_run:
            await schedules.save(queries, rows)
    kept = {spec.name for spec in specs}
    gone = [name for name in await schedules.names_from_file(queries) if name not in kept]
    applied.changes += [Change(name, "removed", "disabled, and its history is kept") for name in gone]
    if not dry_run:
        for names in _batches(gone):
            await schedules.save(queries, [without(row) for row in await schedules.named(queries, names)])
    return applied


def _batches[T](items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[first : first + schedules.BATCH] for first in range(0, len(items), schedules.BATCH))


def _change(old: ScheduleRow | None, new: ScheduleRow, rules: Rules) -> Change | None:
    if old is None or old.removed:
        detail = f"{new.job}, {new.words}" + ("" if new.enabled else ", disabled")
        return Change(new.name, "added" if old is None else "restored", detail)
    before, after = _shown(old), _shown(new)
    parts = [f"{key}: {before[key]} -> {after[key]}" for key in before if before[key] != after[key]]
    if old.params != new.params:
        was, now = _shown_params(old, rules), _shown_params(new, rules)
        parts.append("params: a secret value" if was == now else f"params: {was} -> {now}")
    return Change(new.name, "changed", "; ".join(parts)) if parts else None


def _shown_params(row: ScheduleRow, rules: Rules) -> str:
    secrets = rules.jobs[row.job].definition.get("secret_params") if row.job in rules.jobs else None
    return json.dumps(shown_params(row.params, secrets or (), accepted=row.error is None), ensure_ascii=False)


def _shown(row: ScheduleRow) -> dict[str, Any]:
    return {
        "job": row.job,
        "cadence": row.words,
        "overlap": row.overlap,
        "jitter": in_words(row.jitter) if row.jitter else "none",
        "enabled": str(row.configured).lower(),
        "source": row.source,
    }

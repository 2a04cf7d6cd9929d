"""A command as core carries it: what was asked, and where that was read."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from orchestrator_events import Command, StartRun
from pydantic import TypeAdapter

from orchestrator.bus.base import Record
from orchestrator.bus.commands import BadCommand, derived_id, read_command
from orchestrator.store.commands import Held
from orchestrator.store.starts import BATCH

BATCH_BYTES = 2_000_000
"""Checking long lists of ids takes time, and the server ends a transaction that is silent for a lease."""

_COMMAND: TypeAdapter[Command] = TypeAdapter(Command)


class Origin(NamedTuple):
    """`key` is the same each time the record is delivered."""

    key: str
    partition: int
    offset: int


@dataclass(slots=True)
class Order:
    command: Command | BadCommand
    origin: Origin
    traceparent: str | None = None
    was_held: bool = False

    @classmethod
    def read(cls, record: Record) -> Self:
        origin = Origin(derived_id(record), record.partition.number, record.offset)
        try:
            received = read_command(record)
        except BadCommand as bad:
            return cls(bad, origin)
        except Exception as error:  # It would come back after every restart, ahead of all the others.
            return cls(BadCommand(f"The command cannot be read: {type(error).__name__}."), origin)
        return cls(received.command, origin, received.traceparent)

    @classmethod
    def released(cls, text: str) -> Self:
        command, origin, traceparent = json.loads(text)
        return cls(_COMMAND.validate_python(command), Origin(*origin), traceparent, was_held=True)

    def held(self) -> Held:
        command = self.command
        assert not isinstance(command, BadCommand)
        text = json.dumps([command.model_dump(mode="json"), self.origin, self.traceparent])
        if isinstance(command, StartRun):
            return Held(self.origin.key, text, command.job, None, command.id)
        return Held(self.origin.key, text, None, command.run_id, command.command_id)


def in_batches(records: Sequence[Record]) -> Iterator[list[Order]]:
    """A pause, resume or cancel ends its batch: a transaction that locks several runs can deadlock with workers."""
    batch: list[Order] = []
    size = 0
    for record in records:
        batch.append(order := Order.read(record))
        size += len(record.value or b"")
        if len(batch) == BATCH or size >= BATCH_BYTES or not isinstance(order.command, StartRun | BadCommand):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

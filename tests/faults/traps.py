"""Faults at exact points in a service's process. The product has no hooks, so its functions are wrapped."""

import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

import asyncpg

from orchestrator.bus.kafka import KafkaBus
from orchestrator.bus.kafka.consumer import KafkaConsumer
from orchestrator.store import lanes, outbox, timers, workers
from orchestrator.worker.reading import Reader

WORKER_POINTS = ("claim", "checkpoint", "commit", "publish work")
REPLICA_POINTS = ("commit commands", "offsets", "commit firing", "timers")
LEADER_POINTS = ("publish work", "publish status", "publish dead-letter", "publish heartbeat", "delete outbox")
CORE_POINTS = (*REPLICA_POINTS, *LEADER_POINTS)
_COMMITS_OF_CORE = {"Commands.obey": "commit commands", "Scheduler.run_once": "commit firing"}


class Trap(NamedTuple):
    """Springs once. A `checkpoint` is inside the transaction of a page that has one, and is any other's commit."""

    point: str
    when: Literal["before", "after"]
    action: Literal["kill", "freeze", "disconnect"]


class Traps:
    def __init__(self, report: Callable[[Trap], None]) -> None:
        self.armed: Trap | None = None
        self._report = report
        self._arming = threading.Lock()

    def arm(self, trap: Trap, acknowledge: Callable[[], None]) -> None:
        with self._arming:  # So that its report cannot overtake the acknowledgement.
            self.armed = trap
            acknowledge()

    def install(self) -> None:
        functions = {
            "claim": lanes.claim_lanes,
            "checkpoint": lanes.commit_pages,
            "timers": timers.release_due_lanes,
            "delete outbox": outbox.delete_from_outbox,
            "end workers": workers.end_lapsed_workers,
        }
        for point, function in [*functions.items(), ("checkpoint", lanes.complete_runs)]:
            _replace_everywhere(function, self._wrap(function, lambda *_, point=point: point))
        KafkaBus.publish = self._wrap(KafkaBus.publish, lambda _, topic, *__: f"publish {topic.partition('.')[0]}")
        Reader.read = self._wrap(Reader.read, lambda *_: "read page")
        KafkaConsumer.commit = self._wrap(KafkaConsumer.commit, lambda *_: "offsets")
        asyncpg.Connection.execute = self._wrap(
            asyncpg.Connection.execute, lambda _, sql, *__: _name_commit() if sql == "COMMIT" else None
        )

    def _wrap(self, function, point_of):
        @functools.wraps(function)
        async def wrapped(*args, **options):
            point = point_of(*args)
            self._pass(point, "before")
            result = await function(*args, **options)
            if result not in ([], 0):  # A claim or a timer that found nothing has committed nothing.
                self._pass(point, "after")
            return result

        return wrapped

    def _pass(self, point: str | None, when: str) -> None:
        if (trap := self.armed) is None or (trap.point, trap.when) != (point, when):
            return
        with self._arming:
            self.armed = None
            self._report(trap)
        if trap.action == "disconnect":
            raise ConnectionResetError("planned")
        os.kill(os.getpid(), signal.SIGKILL if trap.action == "kill" else signal.SIGSTOP)


def _name_commit() -> str:
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(filter(None, map(_COMMITS_OF_CORE.get, callers)), "commit")


def deliver_twice() -> None:
    """Everything that this process publishes is stored twice."""
    publish = KafkaBus.publish

    async def twice(bus, topic, messages):
        await publish(bus, topic, messages)
        await publish(bus, topic, messages)

    KafkaBus.publish = twice


def _replace_everywhere(function, replacement) -> None:
    """Also where it was imported by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("orchestrator."):
            vars(module).update({key: replacement for key, value in vars(module).items() if value is function})

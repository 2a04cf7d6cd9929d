"""Runs several workers as one command.

Each child watches a pipe, and stops in order when it closes: when the supervisor is told to stop, and however it
dies. Children have their own sessions, so a terminal's Ctrl-C does not reach them a second time.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from orchestrator.monitoring.logs import configure_logs
from orchestrator.runtime import Runtime
from orchestrator.settings import Settings

log = logging.getLogger("orchestrator")

_POLL = 0.1
_RESTART_EVERY = 2.0


class _Child:
    def __init__(self, arguments: Sequence[str], lifeline: int) -> None:
        self._arguments, self._lifeline = arguments, lifeline
        self.start()

    def start(self) -> None:
        # -P: as under the `orchestrator` script, files in the working directory must not shadow our imports.
        command = [sys.executable, "-P", "-m", "orchestrator", *self._arguments, f"--lifeline={self._lifeline}"]
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[self._lifeline], start_new_session=True
        )
        self.started = time.monotonic()


def supervise(settings: Settings, commands: Sequence[Sequence[str]]) -> int:
    """Returns the exit code. A child that is killed is replaced. One that exits with an error ends them all."""
    configure_logs(settings)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    lifeline, held_end = os.pipe()
    children = [_Child(command, lifeline) for command in commands]
    log.info("Started the workers %s", ", ".join(str(child.process.pid) for child in children))

    failure = 0
    while not signals and not (failure := _tend(children)):
        time.sleep(_POLL)

    os.close(held_end)
    log.info("Stopping the workers. Send the signal again to stop at once")
    stopping = [child.process for child in children if child.process.returncode is None]
    while any([process.poll() is None for process in stopping]):  # noqa: C419 - every one must be reaped
        if len(signals) > 1:
            for process in stopping:
                process.kill()
            failure = 128 + signals[-1]
        time.sleep(_POLL)
    return failure or max((process.returncode for process in stopping if process.returncode > 0), default=0)


def _tend(children: Sequence[_Child]) -> int:
    """The exit code of a child that failed, or 0."""
    for child in children:
        pid, code = child.process.pid, child.process.poll()
        if code is not None and code > 0:
            log.critical("The worker %d failed with exit code %d, so all are stopped", pid, code)
            return code
        if code is not None and time.monotonic() - child.started >= _RESTART_EVERY:
            child.start()
            cause = f"was ended by signal {-code}" if code else "stopped"
            log.error("The worker %d %s. Started %d in its place", pid, cause, child.process.pid)
    return 0


def stop_with_supervisor(lifeline: int, runtime: Runtime) -> None:
    loop = asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(lifeline)
        runtime.stopping.set()

    loop.add_reader(lifeline, stop)

"""Real `orchestrator` processes. They are forked from one that has done the imports, so a restart costs little."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from orchestrator.cli.main import main
from tests.faults.traps import Trap, Traps, deliver_twice
from tests.waiting import until

PATIENCE = 90

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        __name__,
        "orchestrator.cli.services",
        "orchestrator.core.service",
        "orchestrator.worker.service",
        "tests.faults.app",
    ]
)


class Node:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], log: Path, trap: Trap | None, twice: bool
    ) -> None:
        self.role, self.log = arguments[0], log
        self._pipe, theirs = _forks.Pipe()
        log.touch()
        self._process = _forks.Process(target=_run, args=(arguments, environment, log, theirs, trap, twice))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self._exit_code: int | None = None

    @property
    def exit_code(self) -> int | None:
        if self._exit_code is None and (code := self._process.exitcode) is not None:
            self._exit_code = code
            self._process.close()
        return self._exit_code

    @property
    def running(self) -> bool:
        return self.exit_code is None

    @property
    def frozen(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.running and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def says(self, text: str) -> bool:
        return text in self.log.read_text(errors="replace")

    async def ready(self) -> None:
        await until(lambda: self.says(f"{self.role.title()} ready"), PATIENCE, f"{self.log} to say ready")

    def send(self, number: signal.Signals) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def end(self, number: signal.Signals = signal.SIGKILL) -> int:
        self.send(number)
        return await self.ended()

    async def ended(self) -> int:
        await until(lambda: not self.running, PATIENCE, f"the process of {self.log} to end")
        return self.exit_code

    async def arm(self, trap: Trap) -> None:
        """Returns once the process has set it."""
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(trap)
            await until(self._pipe.poll, PATIENCE, f"the process of {self.log} to set a trap")
            self._pipe.recv()

    def sprung(self) -> Trap | None:
        """Each trap that springs is reported once."""
        with contextlib.suppress(EOFError, OSError):
            return self._pipe.recv() if self._pipe.poll() else None
        return None

    def close(self) -> None:
        self.send(signal.SIGKILL)
        if self.running:
            self._process.join()
        self._pipe.close()


def _run(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    pipe: Connection,
    trap: Trap | None,
    twice: bool,
) -> None:
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    for name in [name for name in os.environ if name.startswith("ORCHESTRATOR_")]:
        del os.environ[name]
    os.environ.update(environment)
    if twice:
        deliver_twice()
    traps = Traps(pipe.send)
    traps.install()
    traps.armed = trap
    threading.Thread(target=_obey, args=(pipe, traps), daemon=True).start()
    sys.argv = ["orchestrator", *arguments]
    main()


def _obey(pipe: Connection, traps: Traps) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            traps.arm(pipe.recv(), acknowledge=lambda: pipe.send(None))
    os.kill(os.getpid(), signal.SIGKILL)  # The test has gone.

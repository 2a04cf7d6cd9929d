"""A server process that outlasts a terminal's Ctrl-C, but never its parent."""

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The pipe closes however the parent dies. Linux's parent-death signal would also fire when a mere thread ends.
_WATCH = 'read _; kill -s "$1" "$2"; kill -s CONT "$2"'


class ServerProcess:
    def __init__(self, command: Sequence[str | Path], *, log: Path, when_orphaned: signal.Signals, **options: Any):
        self._log = log
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, "watcher", when_orphaned.name.removeprefix("SIG"), str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def last_words(self, lines: int = 5) -> str:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return " | ".join(log.read().decode(errors="replace").splitlines()[-lines:])

    def end(self, first: signal.Signals, patience: float = 30) -> None:
        """Sends `first` and waits. A process that takes longer than `patience` is killed."""
        self._process.send_signal(first)
        self._process.send_signal(signal.SIGCONT)
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        with self._watcher:
            self._watcher.kill()

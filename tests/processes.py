"""Real `orchestrator ...` processes for tests.

with Processes(settings, tmp_path) as processes:
    worker = processes.start("worker", "jobs:app", env={"VENDOR_URL": url})
    await worker.logged("ready")
    listed = await processes.run("runs", "list", "--json")
    assert await worker.stop() == 0
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from signal import SIG_IGN, SIGINT, SIGKILL, SIGTERM, getsignal, signal
from typing import Any, Self

import psutil

from orchestrator.settings import Settings
from tests.waiting import until

ORCHESTRATOR = (sys.executable, "-m", "orchestrator")
PATIENCE = 90

if getsignal(SIGINT) is SIG_IGN:  # A shell's background job ignores Ctrl-C. Children inherit that, but not a handler.
    signal(SIGINT, lambda *_: None)


def environment(settings: Settings) -> dict[str, str]:
    """This process's environment, with `settings` as its only ORCHESTRATOR_* variables."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ORCHESTRATOR_")}
    for setting in dataclasses.fields(settings):
        if (value := getattr(settings, setting.name)) != setting.default:
            variables[f"ORCHESTRATOR_{setting.name.upper()}"] = str(value)
    return variables | {"PYTHONUNBUFFERED": "1"}


def alive(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    """An orphan that has exited can stay a zombie in a container, and does not count."""

    def is_alive(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return list(filter(is_alive, processes))


class Process:
    """It leads its own process group, and writes to files, so a full pipe never blocks it."""

    def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str], stdin: bytes, logs: Path) -> None:
        self._logs = Path(tempfile.mkdtemp(dir=logs))
        (self._logs / "in").write_bytes(stdin)
        with open(self._logs / "in") as i, open(self._logs / "out", "w") as o, open(self._logs / "err", "w") as e:
            self.popen = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                stdin=i,
                stdout=o,
                stderr=e,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def stdout(self) -> str:
        return (self._logs / "out").read_bytes().decode(errors="replace")

    @property
    def stderr(self) -> str:
        return (self._logs / "err").read_bytes().decode(errors="replace")

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def code(self) -> int | None:
        """None while it runs."""
        return self.popen.poll()

    def json(self) -> Any:
        assert self.stdout, f"Exit code {self.code}: {self.stderr}"
        return json.loads(self.stdout)

    def descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True) if self.code is None else []
        return []

    async def logged(self, pattern: str, timeout: float = PATIENCE) -> re.Match[str]:
        """Waits until the regular expression is found in its output."""

        def found() -> re.Match[str] | None:
            code = self.code
            match = re.search(pattern, self.output)
            assert match or code is None, f"It exited with {code} and never logged {pattern!r}"
            return match

        return await until(found, timeout, f"waiting for {pattern!r}")

    def signal(self, number: int, *, group: bool = False) -> None:
        """A terminal's Ctrl-C goes to the whole `group`."""
        if self.code is None:
            (os.killpg if group else os.kill)(self.pid, number)

    async def wait(self, timeout: float = PATIENCE) -> int:
        await until(lambda: self.code is not None, timeout, f"waiting for {self.popen.args} to exit")
        return self.popen.returncode

    async def stop(self, number: int = SIGTERM, *, group: bool = False) -> int:
        self.signal(number, group=group)
        return await self.wait()

    def end(self) -> None:
        self.signal(SIGKILL, group=True)
        self.popen.wait()


class Processes:
    """Kills whatever still runs when the block ends, and prints every process's output if the block failed."""

    def __init__(self, settings: Settings, folder: Path, env: Mapping[str, str] | None = None) -> None:
        self.settings, self.folder, self.env = settings, folder, dict(env or {})
        self.started: list[Process] = []
        self._logs = tempfile.mkdtemp(prefix="process-output-")
        weakref.finalize(self, shutil.rmtree, self._logs, ignore_errors=True)  # Output stays readable after the block.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for process in self.started:
            code = process.code
            process.end()
            if kind is not None:
                print(f"--- {process.popen.args} (exit code {code})\n{process.output[-6000:]}")

    def start(
        self,
        *arguments: object,
        settings: Settings | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes = b"",
        program: Sequence[str] = ORCHESTRATOR,
    ) -> Process:
        process = Process(
            [*program, *map(str, arguments)],
            self.folder,
            environment(settings or self.settings) | self.env | dict(env or {}),
            stdin.encode() if isinstance(stdin, str) else stdin,
            Path(self._logs),
        )
        self.started.append(process)
        return process

    async def run(self, *arguments: object, code: int | None = 0, **options: Any) -> Process:
        """Starts a command and waits for it. It must exit with `code`, unless that is None."""
        process = self.start(*arguments, **options)
        exited = await process.wait()
        assert code is None or exited == code, f"{arguments} exited with {exited}:\n{process.output[-6000:]}"
        return process

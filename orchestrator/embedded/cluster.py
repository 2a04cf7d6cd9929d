"""One PostgreSQL data folder and the server that runs on it.

The server gets the folder as an open descriptor, which does two jobs. On Linux it is the server's path to its data,
so neither the length of the real path nor the permissions of its parents matter. And it carries a lock that every
backend inherits, so a free lock proves that nothing of an earlier server is left.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from orchestrator.embedded.account import Account
from orchestrator.embedded.binaries import find_binaries
from orchestrator.embedded.locks import open_folder, try_lock
from orchestrator.embedded.process import ServerProcess
from orchestrator.errors import OrchestratorError

_DESCRIPTORS = "/proc/self/fd"
_PATIENCE = 120  # crash recovery can be slow
_POLL = 0.01


class Cluster:
    def __init__(self, data: Path, *, log: Path) -> None:
        self.data = data.absolute()
        self.log = log
        self.account = Account.for_data(self.data)
        major = int((self.data / "PG_VERSION").read_text()) if self.exists else None
        self.binaries = find_binaries(self.account, major)
        self.process: ServerProcess | None = None

    @property
    def exists(self) -> bool:
        return (self.data / "PG_VERSION").exists()

    def create(self, password: str, *options: str) -> None:
        """Runs `initdb` beside the data folder and renames, so an interrupted attempt leaves no half-made data."""
        for leftover in self.data.parent.glob(f"{self.data.name}.new-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{self.data.name}.new-", dir=self.data.parent))
        self.account.take_over(draft)
        with open_folder(draft) as folder, tempfile.TemporaryFile(buffering=0) as secret:
            secret.write(password.encode())
            secret.seek(0)
            os.fchown(secret.fileno(), self.account.uid, -1)
            command = [str(self.binaries / "initdb"), "-D", _path(draft, folder), "--pwfile=/dev/stdin"]
            result = subprocess.run(
                [*command, "--username=postgres", "--encoding=UTF8", "--no-locale", *options],
                stdin=secret,
                capture_output=True,
                pass_fds=[folder],
                **self.account.process_options(),
            )
        if result.returncode:
            cause = " ".join(result.stderr.decode(errors="replace").replace(password, "***").split())
            raise OrchestratorError(f"PostgreSQL could not create {self.data}: {cause}")
        draft.rename(self.data)

    def start(self, port: int, config: Mapping[str, str]) -> None:
        """Returns when the server accepts connections on loopback."""
        self.account.take_over(self.data)
        settings = {"listen_addresses": "127.0.0.1", "port": str(port), "unix_socket_directories": "", **config}
        options = [f"--{name}={value}" for name, value in settings.items()]
        with open_folder(self.data) as folder:
            self._clear_earlier_server(folder)
            self.process = ServerProcess(
                [self.binaries / "postgres", "-D", _path(self.data, folder), *options],
                log=self.log,
                when_orphaned=signal.SIGINT,
                pass_fds=[folder],
                **self.account.process_options(),
            )
        try:
            self._wait_until_ready(self.process)
        except BaseException:
            self.stop(signal.SIGQUIT)
            raise

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT is PostgreSQL's fast shutdown: it disconnects clients and writes a checkpoint."""
        if self.process:
            self.process.end(how)
            self.process = None

    def _clear_earlier_server(self, folder: int) -> None:
        deadline = time.monotonic() + _PATIENCE
        if not try_lock(folder) and (lines := self._pid_file()) and _is_postgres(lines[0]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(lines[0]), signal.SIGINT)
        while not try_lock(folder):
            if time.monotonic() > deadline:
                raise OrchestratorError(f"An earlier PostgreSQL on {self.data} does not stop. End its processes.")
            time.sleep(_POLL)
        # PostgreSQL would refuse to start if the dead server's pid is in use again, as is common in containers.
        # The file of a server that was started by hand names the real path, and stays.
        if any(line.startswith(_DESCRIPTORS) for line in self._pid_file()):
            (self.data / "postmaster.pid").unlink()

    def _wait_until_ready(self, process: ServerProcess) -> None:
        deadline = time.monotonic() + _PATIENCE
        while process.running and time.monotonic() < deadline:
            if (lines := self._pid_file()) and (lines[0], lines[-1].strip()) == (str(process.pid), "ready"):
                return
            time.sleep(_POLL)
        raise OrchestratorError(f"PostgreSQL did not start: {process.last_words()} (see {self.log})")

    def _pid_file(self) -> list[str]:
        try:
            return (self.data / "postmaster.pid").read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return []


def _path(folder: Path, descriptor: int) -> str:
    return f"{_DESCRIPTORS}/{descriptor}" if os.path.isdir(_DESCRIPTORS) else str(folder)


def _is_postgres(pid: str) -> bool:
    """Backends can outlive their server, whose pid may by then be a stranger's. Without /proc we only wait."""
    try:
        return Path("/proc", pid, "comm").read_text() == "postgres\n"
    except OSError:
        return False

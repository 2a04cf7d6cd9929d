"""PostgreSQL for tests and benchmarks."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

from orchestrator.embedded.cluster import Cluster

from .containers import docker_answers, postgres_container
from .ports import free_port

_CONNECTIONS = {"max_connections": "300"}
# Only a crash of the machine could tell the difference, and every test creates and drops a database.
_THROWAWAY = {"fsync": "off", "full_page_writes": "off"}


@contextlib.contextmanager
def provide_postgres() -> Iterator[str]:
    """The URL of the configured server, else of a container, else of a local process."""
    if url := os.environ.get("ORCHESTRATOR_TEST_DATABASE_URL"):
        yield url
    elif docker_answers():
        with postgres_container(_CONNECTIONS | _THROWAWAY) as url:
            yield url
    else:
        with LocalPostgres(config=_THROWAWAY) as server:
            yield server.url


class LocalPostgres:
    """A server on loopback with stock durability. It keeps its port and data until the `with` block ends.

    `files` go into the data folder, where `config` names them by relative path. They may replace `pg_hba.conf`,
    which otherwise trusts every connection.
    """

    def __init__(
        self,
        *,
        config: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        parent: Path | None = None,
    ) -> None:
        self.config = _CONNECTIONS | dict(config or {})
        self.port = free_port()
        self.url = self.url_at(self.port)
        self._files = files or {}
        self._parent = parent

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-", dir=self._parent)))
            self.cluster = Cluster(folder / "data", log=folder / "postgres.log")
            self.cluster.create("postgres", "--auth=trust", "--no-sync")
            for name, text in self._files.items():
                file = self.cluster.data / name
                file.write_text(text)
                file.chmod(0o600)
                os.chown(file, self.cluster.account.uid, -1)
            stack.callback(self.cluster.stop, signal.SIGQUIT)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @staticmethod
    def url_at(port: int) -> str:
        """The URL through another port, such as a proxy's."""
        return f"postgresql://postgres:postgres@127.0.0.1:{port}/postgres"

    @property
    def pid(self) -> int:
        assert self.cluster.process, "PostgreSQL is stopped"
        return self.cluster.process.pid

    def start(self) -> None:
        if not self.cluster.process:
            self.cluster.start(self.port, self.config)

    def stop(self) -> None:
        self.cluster.stop()

    def kill(self) -> None:
        self.cluster.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

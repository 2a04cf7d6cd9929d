"""A private PostgreSQL in a folder, for `orchestrator dev` and `orchestrator demo`."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from orchestrator.embedded.cluster import Cluster
from orchestrator.embedded.discovery import announce
from orchestrator.embedded.locks import open_folder, try_lock
from orchestrator.errors import Conflict, OrchestratorError


@contextlib.contextmanager
def private_postgres(folder: Path) -> Iterator[str]:
    """Yields the URL of a server that runs until the block ends. The URL holds the password: do not log it.

    The folder becomes ours: it is closed to other users and hidden from git. Its data is kept.
    """
    folder = folder.absolute()
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not try_lock(stack.enter_context(open_folder(folder))):
                raise Conflict(
                    f"Another process is already running the database in {folder}. "
                    "Stop it first, or start from another folder."
                )
            folder.chmod(0o700)
            (folder / ".gitignore").write_text("*\n")
            cluster = Cluster(folder / "postgres", log=folder / "postgres.log")
            password = _prepare(cluster, folder / "password")
            port = _free_port()
            stack.callback(cluster.stop)
            cluster.start(port, {"max_connections": "200"})
            url = f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=disable"
            stack.enter_context(announce(folder, url))
        except OSError as error:
            raise OrchestratorError(
                f"Cannot keep a database in {folder}: {error.strerror or error}. "
                "Use a folder of your own, or set ORCHESTRATOR_DATABASE_URL."
            ) from error
        yield url


def _prepare(cluster: Cluster, password_file: Path) -> str:
    """Creates the data on first use, and returns its password."""
    if not cluster.exists:
        password_file.touch(0o600)
        with password_file.open("w") as file:
            print(secrets.token_hex(24), end="", file=file, flush=True)
            os.fsync(file.fileno())
        cluster.create(password_file.read_text(), "--auth=scram-sha-256")
    elif not password_file.exists():
        raise OrchestratorError(f"{password_file} is missing. Restore it, or delete {cluster.data} to start afresh.")
    return password_file.read_text()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])

"""PgBouncer in transaction mode, in front of a test's database."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.embedded.process import ServerProcess

from .ports import free_port
from .tools import require


@contextlib.contextmanager
def pgbouncer(database_url: str, *, pool_size: int) -> Iterator[str]:
    """Gives the URL through it. Server connections are taken in turn, so that any reliance on a session shows."""
    require("pgbouncer")
    target, port = urlsplit(database_url), free_port()
    login = f"user={target.username}" + (f" password={target.password}" if target.password else "")
    with tempfile.TemporaryDirectory(prefix="pgbouncer-") as folder:
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            f"[databases]\npooled = host={target.hostname} port={target.port} dbname={target.path[1:]} {login}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nserver_round_robin = 1\n"
        )
        Path(folder).chmod(0o755)
        command = [shutil.which("pgbouncer"), *(["--user=nobody"] if os.geteuid() == 0 else []), str(config)]
        process = ServerProcess(command, log=Path(folder, "log"), when_orphaned=signal.SIGKILL, cwd=Path(folder))
        try:
            while not _listens(port):
                assert process.running, process.last_words(10)
                time.sleep(0.02)
            yield f"postgresql://{target.username}@127.0.0.1:{port}/pooled"
        finally:
            process.end(signal.SIGKILL, patience=5)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

"""Installs conda-forge's PostgreSQL into the user's cache, once per major version."""

import fcntl
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Root's is outside its home, which the unprivileged user who runs the programs cannot enter."""
    if os.geteuid() == 0:
        return Path("/var/cache/heartbeat-orchestrator")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "heartbeat-orchestrator"


def postgres(major: int) -> Path:
    """Returns the folder with the programs."""
    cache = cache_folder()
    # The path is written into the programs, so a marker, not a rename, says that they are complete.
    prefix = cache / f"postgresql-{major}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    cache.mkdir(parents=True, exist_ok=True)
    cache.chmod(0o755)
    with (cache / f"postgresql-{major}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            log.warning("PostgreSQL is not installed. Downloading version %d (40 MB) into %s.", major, prefix)
            shutil.rmtree(prefix, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                # A process of its own has its own umask and event loop, and takes the solver's memory with it.
                command = [sys.executable, "-P", str(Path(__file__).with_name("conda.py")), f"postgresql={major}"]
                result = subprocess.run(
                    [*command, prefix, scratch], capture_output=True, text=True, umask=0o022, pass_fds=[lock.fileno()]
                )
            if result.returncode:
                raise OSError(result.stderr)
            complete.touch()
    return prefix / "bin"

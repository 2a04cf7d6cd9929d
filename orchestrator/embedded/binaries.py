"""Finds PostgreSQL's programs: the machine's own, else conda-forge's."""

import glob
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from orchestrator.embedded import download
from orchestrator.embedded.account import Account
from orchestrator.errors import OrchestratorError

OLDEST = 14
DOWNLOADED = 17
# Most packages keep the server's programs off the PATH.
_USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/usr/local/pgsql/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)


def find_binaries(account: Account, major: int | None = None) -> Path:
    """The folder with `postgres` and `initdb`: of exactly `major` if given, else the newest on the machine."""
    installed = {version: folder for folder in _candidates() if (version := _version(folder, account)) >= OLDEST}
    wanted = major or max(installed, default=DOWNLOADED)
    if wanted in installed:
        return installed[wanted]
    try:
        folder = download.postgres(wanted)
        if _version(folder, account) != wanted:
            raise OSError(f"the programs in {folder} do not run")
    except Exception as error:  # py-rattler's errors have no common base
        needed = f"PostgreSQL {major}, which wrote this data," if major else f"PostgreSQL {OLDEST} or newer"
        package = f"postgresql-{major}" if major else "postgresql"
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise OrchestratorError(
            f"{needed} is not installed, and downloading it from conda-forge failed: {cause}. "
            f"Install it (`apt install {package}`, `brew install postgresql@{wanted}`), "
            "or set ORCHESTRATOR_DATABASE_URL to a running server."
        ) from error
    return folder


def _candidates() -> Iterator[Path]:
    folders = [folder for pattern in _USUAL_PLACES for folder in glob.glob(pattern)] + os.get_exec_path()
    for program in dict.fromkeys(os.path.realpath(os.path.join(folder, "initdb")) for folder in folders):
        if os.access(program, os.X_OK):
            yield Path(program).parent


def _version(folder: Path, account: Account) -> int:
    """Zero if the account cannot run it, as with an installation in root's home."""
    try:
        answer = subprocess.check_output(
            [folder / "postgres", "--version"], text=True, stderr=subprocess.DEVNULL, **account.process_options()
        )
    except OSError, subprocess.CalledProcessError:
        return 0
    found = re.search(r"\(PostgreSQL\) (\d+)", answer)
    return int(found[1]) if found else 0

"""How other commands find a running private PostgreSQL. Every command imports this, so it stays light."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator.embedded.locks import try_lock

_FILE = "database-url"


def running_database_url(folder: Path) -> str | None:
    """None if no live process owns a server in `folder`, or if the folder is another user's."""
    try:
        with (folder / _FILE).open() as file:
            return None if try_lock(file.fileno(), shared=True) else file.read()
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return None


@contextlib.contextmanager
def announce(folder: Path, url: str) -> Iterator[None]:
    """The file counts only while it is locked, so one that a crash leaves behind misleads nobody."""
    draft = folder / f"{_FILE}.new"
    draft.touch(0o600)
    with draft.open("w") as file:
        try_lock(file.fileno())
        file.write(url)
        file.flush()
        published = draft.replace(folder / _FILE)
        try:
            yield
        finally:
            published.unlink(missing_ok=True)

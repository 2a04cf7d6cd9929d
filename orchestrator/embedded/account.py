"""Whom PostgreSQL runs as, since it refuses to run as root."""

import os
import pwd
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.errors import OrchestratorError


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def for_data(cls, data: Path) -> Self:
        """Ourselves. For root: whoever owns the data already, else an unprivileged user."""
        if os.geteuid() != 0:
            return cls(os.geteuid(), os.getegid())
        if data.exists() and (owner := data.stat()).st_uid != 0:
            return cls(owner.st_uid, owner.st_gid)
        users = {user.pw_name: user for user in pwd.getpwall()}
        if user := users.get("postgres") or users.get("nobody"):
            return cls(user.pw_uid, user.pw_gid)
        raise OrchestratorError(
            "PostgreSQL does not run as root, and there is no user 'postgres' or 'nobody'. "
            "Add one of them, or run this as a plain user."
        )

    def process_options(self) -> dict[str, Any]:
        """Arguments for `subprocess`. The caller's variables stay out: some hold secrets, and PG* change behaviour."""
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        options: dict[str, Any] = {"cwd": "/", "env": kept | {"LC_ALL": "C", "TZ": "UTC"}}
        if self.uid != os.geteuid():
            options |= {"user": self.uid, "group": self.gid, "extra_groups": []}
        return options

    def take_over(self, folder: Path) -> None:
        """Also repairs a folder that root has copied or restored."""
        if os.geteuid() == 0 and folder.stat().st_uid != self.uid:
            for path in (*folder.rglob("*"), folder):
                os.chown(path, self.uid, self.gid, follow_symlinks=False)
        folder.chmod(0o700)

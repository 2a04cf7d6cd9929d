"""Applies the schedule file when it changes.

A replica applies each version of its own file once, so two that disagree do not take turns. One that starts with a
version that has been replaced waits until no replica watches the newer one, which is how a rollback takes effect.
"""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InvalidInput
from orchestrator.jobs.text import clean
from orchestrator.runtime import Runtime
from orchestrator.schedule_file import ScheduleSpec, content_hash, read_file, read_schedules
from orchestrator.store import schedules
from orchestrator.store import schedules_versions as versions
from orchestrator.store.catalog import Catalog
from orchestrator.store.schedules_apply import Applied, apply_file
from orchestrator.store.schedules_rules import Rules

log = logging.getLogger("orchestrator.core")
_QUIET = 0.1
"""How long a changed file must stay the same before it counts as written."""
_COARSEST_TIMESTAMP = 2.0
_ERRORS_LOGGED = 20


class _Stamp(NamedTuple):
    modified_at: float
    changed_at: float
    size: int
    inode: int


class _Version(NamedTuple):
    specs: list[ScheduleSpec]
    hash: str
    modified_at: float


class _File:
    """Blocks, so it is used from a thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: _Stamp | None = None
        self._digest = b""

    def read_if_changed(self) -> _Version | None:
        """Raises InvalidInput once for bad contents, and each time for a file that cannot be opened."""
        stamp = self._stat()
        if stamp is not None and stamp == self._stamp:
            return None
        known, self._digest, self._stamp = self._digest, b"", None
        # A second write could hide behind a timestamp this fresh, so the bytes are compared until it has aged.
        aged = stamp is not None and abs(time.time() - stamp.changed_at) > _COARSEST_TIMESTAMP
        data = read_file(self._path)
        digest = hashlib.sha256(data).digest()
        if digest != known and not aged:
            time.sleep(_QUIET)
        if stamp is None or stamp != self._stat():
            self._digest = known
            return None
        self._digest, self._stamp = digest, stamp if aged else None
        if digest == known:
            return None
        specs = read_schedules(data, str(self._path))
        if specs and specs[-1].every is None and specs[-1].cron is None:
            raise InvalidInput(
                f"{self._path} ends in the schedule {specs[-1].name!r}, which has neither every nor cron, "
                "so the file may be half-written."
            )
        return _Version(specs, content_hash(specs), stamp.modified_at)

    def _stat(self) -> _Stamp | None:
        try:
            stat = self._path.stat()
        except OSError:
            return None  # Reading it then names the cause.
        return _Stamp(stat.st_mtime, stat.st_ctime, stat.st_size, stat.st_ino)


class ScheduleWatcher:
    def __init__(self, runtime: Runtime, catalog: Catalog, path: Path) -> None:
        self._runtime, self._database, self._catalog = runtime, runtime.database, catalog
        self._path, self._file, self._lease = path, _File(path), runtime.settings.lease
        self._hash: str | None = None  # Of the last good version read.
        self._pending: _Version | None = None
        self._edited = self._told_of_waiting = False
        self._problem: str | None = None

    async def check(self) -> None:
        try:
            version = await asyncio.to_thread(self._file.read_if_changed)
        except InvalidInput as error:
            if (problem := clean(str(error))) != self._problem:
                self._problem = problem
                log.error("Keeping the schedules as they are. %s", problem)
                await versions.report_problem(self._database, problem, self._lease)
            return
        if version is not None:
            if version.hash != self._hash:
                self._pending, self._edited, self._hash = version, self._hash is not None, version.hash
            if solved := self._problem:
                self._problem = None
                log.info("%s can be read again", self._path)
                await versions.report_problem(self._database, solved, 0)
        if self._pending is not None and await self._apply(self._pending):
            self._pending = None

    async def keep_renewing(self) -> None:
        await self._runtime.repeat("schedule file", self._renew, self._lease / 3)

    async def _renew(self) -> None:
        if self._hash is not None:
            await versions.hold(self._database, self._hash, self._lease)
        if self._problem is not None:
            await versions.report_problem(self._database, self._problem, self._lease)

    async def _apply(self, version: _Version) -> bool:
        async with self._database.transaction() as queries:
            await schedules.lock(queries)
            standing = await versions.standing(queries, version.hash, version.modified_at)
            if standing == "current":
                return True
            if standing == "outdated" and not self._edited:
                if not self._told_of_waiting:
                    self._told_of_waiting = True
                    log.warning("Not applying %s while another replica watches a later version", self._path)
                return False
            applied = await apply_file(queries, version.specs, await Rules.read(queries, self._catalog), dry_run=False)
            await versions.record(queries, version.hash, self._lease)
        self._log(applied)
        return True

    def _log(self, applied: Applied) -> None:
        counts = Counter(change.action for change in applied.changes) + Counter(unchanged=applied.unchanged)
        summary = ", ".join(f"{count} {action}" for action, count in counts.items())
        log.info("Applied %s: %s", self._path, summary or "no schedules")
        for name, error in list(applied.errors.items())[:_ERRORS_LOGGED]:
            log.warning("The schedule %r cannot run yet. %s", name, error)
        if len(applied.errors) > _ERRORS_LOGGED:
            log.warning("%d more cannot run. See `orchestrator schedules list`", len(applied.errors) - _ERRORS_LOGGED)

"""The pages that this worker has heard are ready, in the order in which it should take them."""

from collections import OrderedDict
from collections.abc import Mapping

from orchestrator.store.lanes import Wanted

LIMIT = 100_000


class Backlog:
    """Higher priorities go first. Within one, jobs take turns, and within a job its runs do.

    So a small run waits behind one page of a huge one, not behind all its lanes. What does not fit is dropped:
    the database still has it.
    """

    def __init__(self, priorities: Mapping[str, int]) -> None:
        self._priorities = priorities
        self._levels: dict[int, OrderedDict[str, OrderedDict[str, list[Wanted]]]] = {
            priority: OrderedDict() for priority in sorted(set(priorities.values()), reverse=True)
        }
        self._present: set[Wanted] = set()

    def __len__(self) -> int:
        return len(self._present)

    def add(self, wanted: Wanted) -> bool:
        if wanted in self._present or len(self._present) >= LIMIT:
            return False
        self._present.add(wanted)
        jobs = self._levels[self._priorities[wanted.job]]
        if (runs := jobs.get(wanted.job)) is None:
            runs = jobs[wanted.job] = OrderedDict()
        if (lanes := runs.get(wanted.run_id)) is None:
            lanes = runs[wanted.run_id] = []
        lanes.append(wanted)
        return True

    def take(self, count: int) -> list[Wanted]:
        taken: list[Wanted] = []
        for jobs in self._levels.values():
            while jobs and len(taken) < count:
                job, runs = jobs.popitem(last=False)
                run_id, lanes = runs.popitem(last=False)
                taken.append(lanes.pop(0))
                if lanes:
                    runs[run_id] = lanes
                if runs:
                    jobs[job] = runs
        self._present.difference_update(taken)
        return taken

    def rivals(self, priority: int) -> bool:
        """Whether anything waits that is at least as urgent."""
        return bool(self._present) and any(jobs for level, jobs in self._levels.items() if level >= priority)

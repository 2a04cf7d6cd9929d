"""Membership of a consumer group, and its stored offsets."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from aiokafka.abc import ConsumerRebalanceListener
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import SubscriptionState
from aiokafka.errors import GroupAuthorizationFailedError
from aiokafka.structs import OffsetAndMetadata, TopicPartition

from orchestrator.bus.base import BusUnavailable, Partition
from orchestrator.bus.kafka.cluster import FAILURES, Cluster

_OFFSETS_TIMEOUT = 5.0


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """Joins in the background. `changed` is called whenever `assignment` is replaced."""

    def __init__(
        self, cluster: Cluster, client: Any, group: str, topics: Sequence[str], changed: Callable[[], None]
    ) -> None:
        self.assignment: frozenset[Partition] = frozenset()
        self._cluster = cluster
        self._changed = changed
        self._topics = {cluster.name(topic): topic for topic in topics}
        self._state = SubscriptionState()
        self._state.register_fetch_waiters(set())  # The coordinator cannot report an error without them.
        self._state.subscribe(set(self._topics), listener=self)
        self._coordinator = GroupCoordinator(
            client,
            self._state,
            group_id=cluster.name(group),
            session_timeout_ms=6000,  # the least that brokers accept by default
            heartbeat_interval_ms=500,
            rebalance_timeout_ms=10_000,
            retry_backoff_ms=100,
            enable_auto_commit=False,
        )
        # aiokafka shields a commit from our timeout, and then nobody ends it or looks at its error.
        self._commits: set[asyncio.Task[None]] = set()
        self._send_commit = self._coordinator._do_commit_offsets
        self._coordinator._do_commit_offsets = self._tracked_commit

    def on_partitions_revoked(self, revoked: Any) -> None:
        self.on_partitions_assigned(())

    def on_partitions_assigned(self, assigned: Any) -> None:
        self.assignment = frozenset(Partition(self._topics[key.topic], key.partition) for key in assigned)
        self._changed()

    def polled(self) -> None:
        """A member that has not polled for five minutes gives up its partitions until it does."""
        with self._state.fetch_context():
            pass

    def check(self) -> None:
        """Raises whatever has stopped the member."""
        try:
            self._coordinator.check_errors()
        except GroupAuthorizationFailedError:
            raise BusUnavailable(
                f"Kafka denies access to the group {self._coordinator.group_id}. Ask its administrator to grant it."
            ) from None

    async def stored(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        keys = {self._key(partition): partition for partition in partitions}
        async with asyncio.timeout(_OFFSETS_TIMEOUT):
            found = await self._coordinator.fetch_committed_offsets(list(keys))
        return {keys[key]: stored.offset for key, stored in found.items() if stored.offset >= 0}

    async def commit(self, offsets: Mapping[Partition, int]) -> None:
        ours = {self._key(p): OffsetAndMetadata(offset, "") for p, offset in offsets.items() if p in self.assignment}
        if ours:
            with contextlib.suppress(*FAILURES):
                async with asyncio.timeout(_OFFSETS_TIMEOUT):
                    await self._coordinator.commit_offsets(self._state.subscription.assignment, ours)

    async def leave(self) -> None:
        """The caller sets the deadline. A silent broker lets the session expire instead."""
        coordinator = self._coordinator
        self._changed = lambda: None
        # close() swallows a cancellation in places, so it gets a task that we can abandon.
        closing = asyncio.create_task(coordinator.close())
        try:
            await asyncio.wait([closing])
        finally:
            helpers = (coordinator._coordination_task, coordinator._heartbeat_task, coordinator._commit_refresh_task)
            tasks = [closing, *filter(None, helpers), *self._commits]
            while running := [task for task in tasks if not task.done()]:
                for task in running:
                    task.cancel()
                await asyncio.sleep(0)
            await asyncio.gather(*tasks, return_exceptions=True)

    def _tracked_commit(self, assignment: Any, offsets: Any) -> asyncio.Task[None]:
        task = asyncio.create_task(self._send_commit(assignment, offsets))
        self._commits.add(task)
        task.add_done_callback(self._forget_commit)
        return task

    def _forget_commit(self, task: asyncio.Task[None]) -> None:
        self._commits.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs it as never retrieved

    def _key(self, partition: Partition) -> Any:
        return TopicPartition(self._cluster.name(partition.topic), partition.number)

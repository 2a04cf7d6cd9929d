"""The faults of the soak. Each undoes itself, and returns whether it took effect."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from confluent_kafka import KafkaException

from tests.faults.deployment import LEASE, Deployment
from tests.faults.nodes import Node
from tests.faults.rig import Rig
from tests.faults.traps import CORE_POINTS, WORKER_POINTS, Trap

_POINTS = {"worker": (*WORKER_POINTS, "read page"), "core": CORE_POINTS}
_TRAP_PATIENCE = 5.0
_SOME_CALLS = 2000  # Bytes of their file, which is about eight.
# Core rescues only after a lease of calm, so without a rest between them faults of these would stop all progress.
_REST = {"postgres": 2 * LEASE, "kafka": 4 * LEASE}


class Chaos:
    def __init__(self, deployment: Deployment, rig: Rig, seed: int) -> None:
        self._deployment, self._rig, self._chance = deployment, rig, random.Random(seed)
        self._busy: set[object] = set()
        self._under_way = 0
        self.done: Counter[str] = Counter()

    def _menu(self) -> list[tuple[str, int, str, Callable]]:
        """Each fault's name, weight, victim and action."""
        menu = [
            ("workers joined and left", 4, "guest", self._visit),
            ("PostgreSQL stops", 2, "postgres", partial(self._stop_postgres, self._rig.postgres.stop)),
            ("PostgreSQL kills", 2, "postgres", partial(self._stop_postgres, self._rig.postgres.kill)),
            ("PostgreSQL stalls", 4, "postgres", partial(self._stall, [self._rig.postgres_proxy])),
            ("PostgreSQL connections cut", 2, "postgres", partial(self._cut, [self._rig.postgres_proxy])),
            ("commit replies dropped", 6, "reply", self._drop_reply),
            ("leading brokers killed", 4 if len(self._rig.kafka.brokers) > 1 else 1, "kafka", self._kill_leader),
            ("Kafka stalls", 2, "kafka", partial(self._stall, self._rig.kafka_proxies)),
            ("Kafka connections cut", 2, "sockets", partial(self._cut, self._rig.kafka_proxies)),
            ("topics deleted", 1, "kafka", self._delete_topic),
            ("topics delivered again", 1, "kafka", self._deliver_again),
        ]
        for role, weight in (("worker", 3), ("core", 1)):
            menu += [
                (f"{role} kills", 2 * weight, role, partial(self._end, signal.SIGKILL)),
                (f"{role} SIGTERMs", 2 * weight, role, partial(self._end, signal.SIGTERM)),
                (f"{role} freezes", weight, role, self._freeze),
                (f"{role} kills at a point", 4 * weight, role, partial(self._trap, "kill")),
                (f"{role} freezes at a point", 2 * weight, role, partial(self._trap, "freeze")),
            ]
        return menu

    async def run(self, faults: int, deadline: float, pace: float) -> None:
        menu = self._menu()
        weights = [weight for _, weight, _, _ in menu]
        async with asyncio.TaskGroup() as group:
            while self.done.total() < faults and time.monotonic() < deadline:
                name, _, victim, action = self._chance.choices(menu, weights)[0]
                chance = random.Random(self._chance.random())
                if victim in _POINTS:
                    free = [node for node in self._deployment.running(victim) if node not in self._busy]
                    victim = chance.choice(free) if free else None
                    action = partial(action, victim)
                if victim is None or victim in self._busy or self.done.total() + self._under_way >= faults:
                    await asyncio.sleep(0.05)
                    continue
                self._busy.add(victim)
                self._under_way += 1
                group.create_task(self._inflict(name, victim, partial(action, chance)))
                await asyncio.gather(asyncio.sleep(chance.uniform(0, 2 * pace)), self._some_work())

    async def _some_work(self) -> None:
        """On a slow machine the faults would outrun the recovery, and meet nothing but idle processes."""
        calls = self._deployment.folder / "calls"
        enough = calls.stat().st_size + _SOME_CALLS
        await _within(2 * LEASE, lambda: calls.stat().st_size >= enough)

    async def _inflict(self, name: str, victim: object, action: Callable) -> None:
        with (self._deployment.folder / "faults").open("a") as diary:
            print(time.strftime("%X"), name, victim.log.name if isinstance(victim, Node) else "", file=diary)
        took_effect = await action()
        self.done[name] += took_effect
        self._under_way -= 1
        await asyncio.sleep(_REST.get(victim, 0))
        self._busy.discard(victim)

    def _replace(self, node: Node, chance: random.Random) -> None:
        self._deployment.twice = chance.random() < 0.2
        getattr(self._deployment, node.role)()

    async def _end(self, number: signal.Signals, node: Node, chance: random.Random) -> bool:
        await node.end(number)
        self._replace(node, chance)
        return True

    async def _freeze(self, node: Node, chance: random.Random) -> bool:
        node.send(signal.SIGSTOP)
        await asyncio.sleep(_outage(chance))
        node.send(signal.SIGCONT)
        return True

    async def _trap(self, action: str, node: Node, chance: random.Random) -> bool:
        await node.arm(Trap(chance.choice(_POINTS[node.role]), chance.choice(("before", "after")), action))
        if not await _within(_TRAP_PATIENCE, node.sprung):
            await self._end(signal.SIGKILL, node, chance)  # So that the trap cannot spring later, unattended.
            self.done[f"{node.role} kills"] += 1
            return False
        if action == "kill":
            await node.ended()
            self._replace(node, chance)
        else:
            await self._deployment.until(lambda: node.frozen, f"{node.log} to freeze")
            await self._freeze(node, chance)
        return True

    async def _visit(self, chance: random.Random) -> bool:
        guest = self._deployment.worker(app="newer_app")
        self._busy.add(guest)
        await asyncio.sleep(chance.uniform(0.5, 3))
        await guest.end(signal.SIGTERM)
        return True

    async def _stop_postgres(self, stop: Callable[[], None], chance: random.Random) -> bool:
        await asyncio.to_thread(stop)
        await asyncio.sleep(_outage(chance))
        await asyncio.to_thread(self._rig.postgres.start)
        return True

    async def _stall(self, proxies: list, chance: random.Random) -> bool:
        requests = chance.random() < 0.6
        for proxy in proxies:
            proxy.stall(requests=requests)
        await asyncio.sleep(_outage(chance))
        if chance.random() < 0.5:
            await self._cut(proxies, chance)
        for proxy in proxies:
            proxy.resume()
        return True

    async def _cut(self, proxies: list, _: random.Random) -> bool:
        for proxy in proxies:
            proxy.drop_connections()
        return True

    async def _drop_reply(self, chance: random.Random) -> bool:
        proxy = self._rig.postgres_proxy
        before = proxy.replies_cut
        proxy.cut_reply_to(chance.choice((b"COMMIT", b" done")))
        await _within(_TRAP_PATIENCE, lambda: proxy.replies_cut > before)
        proxy.cut_reply_to(None)
        return proxy.replies_cut > before

    async def _kill_leader(self, chance: random.Random) -> bool:
        topic = chance.choice(("status", "commands", "work.default", "heartbeat"))
        leaders = set((await asyncio.to_thread(self._deployment.topics.leaders, topic)).values())
        brokers = [broker for broker in self._rig.kafka.brokers if broker.node_id in leaders]
        if not brokers:
            return False
        broker = chance.choice(brokers)
        await asyncio.to_thread(broker.kill)
        await asyncio.sleep(_outage(chance))
        await asyncio.to_thread(broker.start)
        return True

    async def _delete_topic(self, chance: random.Random) -> bool:
        with contextlib.suppress(KafkaException):  # It has not been made again yet.
            await asyncio.to_thread(self._deployment.topics.delete, chance.choice(("work.default", "heartbeat")))
            return True
        return False

    async def _deliver_again(self, chance: random.Random) -> bool:
        """What a rewind does, without having to stop the group."""
        topics, topic = self._deployment.topics, chance.choice(("commands", "work.default"))
        events = (await asyncio.to_thread(topics.read, topic))[-300:]
        for event in events:
            topics.send(topic, event)
        return bool(events)


def _outage(chance: random.Random) -> float:
    return chance.choice((0.2, 0.9, 1.5, 2.5)) * LEASE


async def _within(seconds: float, condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            return True
        await asyncio.sleep(0.03)
    return False

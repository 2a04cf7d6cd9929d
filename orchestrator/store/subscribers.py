"""Subscribers' starting points, and the receipts that make their staged writes commit once."""

from datetime import datetime

from orchestrator.store.database import Queries


async def starting_point(queries: Queries, name: str, bus: str) -> tuple[dict[int, int], datetime] | None:
    sql = "SELECT offsets, registered_at FROM ns.subscribers WHERE name = $1 AND bus = $2"
    row = await queries.fetchrow(sql, name, bus)
    return None if row is None else ({int(number): offset for number, offset in row[0].items()}, row[1])


async def register_subscriber(queries: Queries, name: str, bus: str, offsets: dict[int, int]) -> None:
    """The first registration stands."""
    await queries.execute(
        "INSERT INTO ns.subscribers (name, bus, offsets) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", name, bus, offsets
    )


async def take_receipt(queries: Queries, subscriber: str, run_id: str, sequence: int, idle_limit: float) -> bool:
    """False if it is taken. It waits for a rival's transaction, which a frozen process keeps for `idle_limit`."""
    return bool(
        await queries.fetchval(
            """
            INSERT INTO ns.delivery_receipts (subscriber, run_id, sequence) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING
            RETURNING set_config('idle_in_transaction_session_timeout', $4, true)
            """,
            *(subscriber, run_id, sequence, f"{min(idle_limit, 86400) * 1000:.0f}"),
        )
    )


async def depth_of(queries: Queries, run_id: str) -> int:
    """How many runs led to this one. A pruned run counts as the start of its chain."""
    return int(await queries.fetchval("SELECT depth FROM ns.runs WHERE id = $1", run_id) or 0)

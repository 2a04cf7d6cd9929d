"""Sessions that a frozen or cut-off process left in the middle of a statement."""

from orchestrator.store.database import Queries


async def end_stalled_sessions(queries: Queries, seconds: float) -> list[str]:
    """Returns their application names. Workers have leases instead, since their authors' statements may be slow.

    Between preparing a statement and running it, a session counts as active, and no timeout of PostgreSQL's ends it.
    Nor does any end a listener that has let its socket fill, which holds back vacuum and the queue of notifications.
    """
    rows = await queries.fetch(
        """
        WITH stalled AS MATERIALIZED (
            SELECT pid, application_name FROM pg_stat_activity
            WHERE datname = current_database() AND usename = current_user
              AND (application_name ~ '^orchestrator (core|subscriber|console|client)'
                   AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
                   AND state_change < clock_timestamp() - $1 * interval '1 second'
                   OR application_name ~ '^orchestrator ' AND state = 'idle' AND wait_event = 'ClientWrite'
                   AND backend_xmin IS NOT NULL))
        SELECT application_name FROM stalled WHERE pg_terminate_backend(pid)
        """,
        seconds,
    )
    return [row[0] for row in rows]

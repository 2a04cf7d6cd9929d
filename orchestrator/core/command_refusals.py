"""The answer to a command that cannot be obeyed."""

import logging
import uuid

from orchestrator_events import StartRun

from orchestrator.bus.base import COMMANDS
from orchestrator.bus.commands import BadCommand
from orchestrator.core.command_orders import Order
from orchestrator.jobs.text import clean
from orchestrator.store import commands
from orchestrator.store.control import repeat_status
from orchestrator.store.database import Queries
from orchestrator.store.dead_letters import add_dead_letter
from orchestrator.store.starts import holder_of, insert_failed_run

log = logging.getLogger("orchestrator.core")

_CONTROLS = ("PauseRun", "ResumeRun", "CancelRun")


async def refuse(queries: Queries, order: Order, reason: str, fingerprint: str | None = None) -> None:
    """Always a dead letter. A command with an id also gets a run that is born `Failed`, unless the id is another's."""
    command, reason, run_id = order.command, clean(reason, 1000), None
    key, partition, offset = order.origin
    if isinstance(command, BadCommand):
        job, command_id, payload = command.job, command.command_id, None
        is_start = command.type not in _CONTROLS
        fingerprint = str(uuid.uuid5(uuid.NAMESPACE_OID, reason))  # All that is known of its payload.
    elif isinstance(command, StartRun):
        # With its payload, the dead letter can be replayed once the job is deployed or the key is free.
        job, command_id, payload, is_start = command.job, command.id, command.model_dump_json(), True
    else:
        job, command_id, payload, is_start = None, command.id, None, False

    if is_start and command_id is not None:
        run_id = await insert_failed_run(queries, job or "", command_id, fingerprint, reason, order.traceparent)
        holder = None if run_id else await holder_of(queries, command_id, fingerprint, "", None)
        if holder and holder.same_payload:
            return await repeat_status(queries, [holder.run_id])
    elif command_id is not None and command_id != key:
        run_id = await _fail_control(queries, order, command_id, reason)

    await add_dead_letter(
        queries,
        "command",
        reason,
        id=str(uuid.uuid5(uuid.NAMESPACE_OID, key)),
        payload=payload,
        run_id=run_id,
        job=job,
        command_id=command_id,
        topic=f"{queries.namespace}.{COMMANDS}",
        partition=partition,
        offset=offset,
    )
    log.warning("Refused the command at partition %d, offset %d. %s", partition, offset, " ".join(reason.split()))


async def _fail_control(queries: Queries, order: Order, command_id: str, reason: str) -> str | None:
    """Senders often put the start's id in a control's `id`, so the answer must neither speak for a start nor block one.

    It has no job, since no job has failed.
    """
    if not await commands.is_first_time(queries, f"refusal {order.origin.key}"):
        return None
    if await commands.holds_start(queries, command_id):
        return None
    if run_id := await insert_failed_run(queries, "", command_id, None, reason, order.traceparent):
        await commands.free_command_id(queries, run_id)
    return run_id

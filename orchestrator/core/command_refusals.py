"""The answer to a command that cannot be obeyed."""

import logging
import uuid

from orchestrator_events import StartRun

from orchestrator.bus.base import COMMANDS
from orchestrator.bus.commands import BadCommand
from orchestrator.core.command_orders import Order
from orchestrator.jobs.text import clean
from orchestrator.store.control import repeat_status
from orchestrator.store.database import Queries
from orchestrator.store.dead_letters import add_dead_letter
from orchestrator.store.starts import holder_of, insert_failed_run

log = logging.getLogger("orchestrator.core")

_CONTROLS = ("PauseRun", "ResumeRun", "CancelRun")


async def refuse(queries: Queries, order: Order, reason: str, fingerprint: str | None = None) -> None:
    """Always a dead letter. A start also gets a run that is born `Failed`, unless another run has its id.

    A pause, resume or cancel gets no status, which its sender could take for the failure of the run that it names.
    """
    command, reason, run_id = order.command, clean(reason, 1000), None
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

    key, partition, offset = order.origin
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

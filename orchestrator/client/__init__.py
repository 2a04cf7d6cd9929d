"""The operations. The CLI and the console call these and nothing else."""

from orchestrator.client.dead_letters import DeadLetterOperations
from orchestrator.client.runs import RunOperations
from orchestrator.client.schedules import ScheduleOperations


class Client(RunOperations, DeadLetterOperations, ScheduleOperations):
    """Talks to PostgreSQL only. Use it as `async with Client() as client`."""

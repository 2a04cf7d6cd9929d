"""The operations. The CLI and the console call these and nothing else."""

from orchestrator.client.dead_letters import DeadLetterOperations
from orchestrator.client.runs import RunOperations


class Client(RunOperations, DeadLetterOperations):
    """Talks to PostgreSQL only. Use it as `async with Client() as client`."""

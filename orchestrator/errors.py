"""Errors that the framework reports to its caller. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class OrchestratorError(Exception):
    """The base of every error that is the caller's to fix. The CLI prints it as one line."""


class InvalidInput(OrchestratorError, ValueError):
    """A setting, option, parameter or file cannot be used."""


class NotFound(OrchestratorError, LookupError):
    """No such run, job, schedule or dead letter."""


class UnknownJob(NotFound):
    def __init__(self, job: str, known: Iterable[str]) -> None:
        self.job = job
        hint = suggest(job, known) or " Start a worker whose app defines it."
        super().__init__(f"No worker has registered a job named {job[:200]!r}.{hint}")


class Conflict(OrchestratorError):
    """The operation does not fit the current state, such as resuming a finished run."""


class Unavailable(OrchestratorError):
    """PostgreSQL or Kafka is not ready. Services wait and try again."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    close = difflib.get_close_matches(word[:200].lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""

"""Long record jobs and recurring work on Kafka and PostgreSQL."""

# Lazy, so that the CLI starts quickly.
lazy from orchestrator_events import JobStatus

lazy from orchestrator.client import Client
lazy from orchestrator.errors import Conflict, InvalidInput, NotFound, OrchestratorError, UnknownJob
lazy from orchestrator.jobs.app import App
lazy from orchestrator.jobs.errors import RetryableError, Snooze, TerminalError, Throttled
lazy from orchestrator.jobs.limits import Budget
lazy from orchestrator.jobs.page import Finish, Page
lazy from orchestrator.jobs.retry import Retry
lazy from orchestrator.jobs.sources import Batch, Fetch, Ids, Request, Table
lazy from orchestrator.jobs.subscriber import Delivery
lazy from orchestrator.settings import Settings
lazy from orchestrator.store.runs import Run
lazy from orchestrator.store.schedules_view import Schedule

__all__ = [
    "App",
    "Batch",
    "Budget",
    "Client",
    "Conflict",
    "Delivery",
    "Fetch",
    "Finish",
    "Ids",
    "InvalidInput",
    "JobStatus",
    "NotFound",
    "OrchestratorError",
    "Page",
    "Request",
    "Retry",
    "RetryableError",
    "Run",
    "Schedule",
    "Settings",
    "Snooze",
    "Table",
    "TerminalError",
    "Throttled",
    "UnknownJob",
]

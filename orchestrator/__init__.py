"""Long record jobs and recurring work on Kafka and PostgreSQL."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator_events import JobStatus as JobStatus

    from orchestrator.client import Client as Client
    from orchestrator.errors import Conflict as Conflict
    from orchestrator.errors import InvalidInput as InvalidInput
    from orchestrator.errors import NotFound as NotFound
    from orchestrator.errors import OrchestratorError as OrchestratorError
    from orchestrator.errors import UnknownJob as UnknownJob
    from orchestrator.jobs.app import App as App
    from orchestrator.jobs.errors import RetryableError as RetryableError
    from orchestrator.jobs.errors import Snooze as Snooze
    from orchestrator.jobs.errors import TerminalError as TerminalError
    from orchestrator.jobs.errors import Throttled as Throttled
    from orchestrator.jobs.limits import Budget as Budget
    from orchestrator.jobs.page import Finish as Finish
    from orchestrator.jobs.page import Page as Page
    from orchestrator.jobs.retry import Retry as Retry
    from orchestrator.jobs.sources import Batch as Batch
    from orchestrator.jobs.sources import Fetch as Fetch
    from orchestrator.jobs.sources import Ids as Ids
    from orchestrator.jobs.sources import Request as Request
    from orchestrator.jobs.sources import Table as Table
    from orchestrator.jobs.subscriber import Delivery as Delivery
    from orchestrator.settings import Settings as Settings
    from orchestrator.store.runs import Run as Run
    from orchestrator.store.schedules_view import Schedule as Schedule

# Loaded on first use, so that the CLI starts quickly.
_MODULES = {
    "orchestrator.client": "Client",
    "orchestrator.errors": "Conflict InvalidInput NotFound OrchestratorError UnknownJob",
    "orchestrator.jobs.app": "App",
    "orchestrator.jobs.errors": "RetryableError Snooze TerminalError Throttled",
    "orchestrator.jobs.limits": "Budget",
    "orchestrator.jobs.page": "Finish Page",
    "orchestrator.jobs.retry": "Retry",
    "orchestrator.jobs.sources": "Batch Fetch Ids Request Table",
    "orchestrator.jobs.subscriber": "Delivery",
    "orchestrator.settings": "Settings",
    "orchestrator.store.runs": "Run",
    "orchestrator.store.schedules_view": "Schedule",
    "orchestrator_events": "JobStatus",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

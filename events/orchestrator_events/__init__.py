"""The messages of Heartbeat Orchestrator, as pydantic models. This package imports nothing else."""

from orchestrator_events.commands import CancelRun, Command, PauseRun, ResumeRun, StartRun
from orchestrator_events.events import FINAL_PHASES, Continuation, DeadLetter, Event, Heartbeat, JobStatus, Phase

__all__ = [
    "FINAL_PHASES",
    "CancelRun",
    "Command",
    "Continuation",
    "DeadLetter",
    "Event",
    "Heartbeat",
    "JobStatus",
    "PauseRun",
    "Phase",
    "ResumeRun",
    "StartRun",
]

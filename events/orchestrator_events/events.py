"""What the orchestrator publishes. Fields are only ever added, so readers ignore those they do not know."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

Phase = Literal[
    "Started", "Progress", "Retrying", "PageFailed", "Paused", "Resumed", "Completed", "Failed", "Cancelled"
]
FINAL_PHASES: frozenset[Phase] = frozenset({"Completed", "Failed", "Cancelled"})


class _Event(BaseModel):
    model_config = ConfigDict(extra="ignore")

    type: str
    id: str = Field(description="Unique to the event. An event that is delivered again keeps its id.")
    time: AwareDatetime = Field(description="When the event happened.")


class Heartbeat(_Event):
    """The clock event. It fires schedules and due retries."""

    type: Literal["Heartbeat"] = Field(default="Heartbeat", description="The kind of message.")
    slot: AwareDatetime = Field(description="The time, snapped to the tick: 07:35:00 at 07:35:12 on a 5-minute tick.")


class Continuation(_Event):
    """Asks a worker for the next page of a lane."""

    type: Literal["Continuation"] = Field(default="Continuation", description="The kind of message.")
    run_id: str = Field(description="The run.")
    job: str = Field(description="The job's name.")
    lane: int = Field(description="The lane within the run.")
    page: int = Field(description="The page within the lane.")
    attempt: int = Field(description="The attempt at this page, from 1.")
    cursor: Any = Field(default=None, description="Where the page starts: any JSON value. Null at the beginning.")
    claimed: bool = Field(
        default=False, description="True when the worker that committed the page before has already taken this page."
    )


class JobStatus(_Event):
    """One step in the life of a run. The last is exactly one of Completed, Failed and Cancelled."""

    type: Literal["JobStatus"] = Field(default="JobStatus", description="The kind of message.")
    id: str = Field(description="`<run_id>:<sequence>`. An event that is delivered again keeps its id.")
    run_id: str = Field(description="The run.")
    job: str = Field(description="The job's name.")
    command_id: str | None = Field(default=None, description="The `id` of the StartRun that started the run.")
    phase: Phase = Field(description="What happened.")
    sequence: int = Field(description="Counts the run's status events from 1, with no gaps.")
    message: str = Field(default="", description="Detail for a person to read, such as the cause of a failure.")
    total: int | None = Field(default=None, description="The records in the run, or null while that is not known.")
    success: int = Field(description="Records that have succeeded so far.")
    failed: int = Field(description="Records that have failed so far.")
    skipped: int = Field(description="Records that have been skipped so far.")
    parent_id: str | None = Field(default=None, description="The run that started this one, or that it replays.")
    schedule: str | None = Field(default=None, description="The schedule that started the run.")
    traceparent: str | None = Field(default=None, description="The W3C trace context in which the run was started.")


class DeadLetter(_Event):
    """A page, command or delivery that was given up on, with what is needed to find the original."""

    type: Literal["DeadLetter"] = Field(default="DeadLetter", description="The kind of message.")
    kind: Literal["page", "command", "delivery"] = Field(description="What was given up on.")
    reason: str = Field(description="The cause, for a person to read.")
    run_id: str | None = Field(default=None, description="The run, if there is one.")
    job: str | None = Field(default=None, description="The job's name, if it is known.")
    lane: int | None = Field(default=None, description="For a page: its lane.")
    page: int | None = Field(default=None, description="For a page: its number within the lane.")
    attempt: int | None = Field(default=None, description="The last attempt that was made.")
    records: int | None = Field(default=None, description="For a page: how many records were given up on.")
    command_id: str | None = Field(default=None, description="The `id` of the command.")
    subscriber: str | None = Field(default=None, description="For a delivery: the subscriber that failed.")
    event_id: str | None = Field(default=None, description="For a delivery: the `id` of the status event.")
    topic: str | None = Field(default=None, description="The topic of the original message.")
    partition: int | None = Field(default=None, description="The partition of the original message.")
    offset: int | None = Field(default=None, description="The offset of the original message.")


Event = Heartbeat | Continuation | JobStatus | DeadLetter

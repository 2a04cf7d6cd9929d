"""What outside systems ask for. A misspelt field is refused, because ignoring it would start the wrong run."""

from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    StrictStr,
    StringConstraints,
    model_validator,
)

# PostgreSQL cannot store NUL in text.
Name = Annotated[str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]


def _integer_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _canonical_uuid(value: Any) -> str:
    try:
        return str(UUID(value))
    except ValueError:
        raise ValueError("must be a UUID, as in a JobStatus") from None


def _uuid_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, UUID) else value


CommandId = Annotated[Name, BeforeValidator(_integer_as_text, json_schema_input_type=Name | int)]
RunId = Annotated[
    str, Field(json_schema_extra={"format": "uuid"}), AfterValidator(_canonical_uuid), BeforeValidator(_uuid_as_text)
]
RecordKey = StrictInt | StrictStr | Annotated[list[StrictInt | StrictStr], Field(min_length=1)]


class _Command(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: str
    id: CommandId | None = Field(
        default=None, description="The sender's own id. A command sent twice with the same id takes effect once."
    )
    time: AwareDatetime | None = Field(default=None, description="When the command was sent. It has no effect.")


class StartRun(_Command):
    """Starts a run of a job. The command's `id` comes back in every status event as `command_id`."""

    type: Literal["StartRun"] = Field(default="StartRun", description="The kind of message.")
    job: Name = Field(description="The name of a job that a worker has registered.")
    params: dict[str, Any] = Field(default_factory=dict, description="The job's parameters.")
    ids: list[RecordKey] | None = Field(
        default=None,
        fail_fast=True,
        description="Limits the run to these records. A composite key is a list. An empty list means no records.",
    )
    page_size: StrictInt | None = Field(
        default=None, ge=1, le=100_000, description="Records per page, instead of the job's own setting."
    )
    limit: StrictInt | None = Field(default=None, ge=0, lt=2**63, description="The most records to read.")
    start_at: AwareDatetime | None = Field(default=None, description="Holds the run until this time.")
    unique_key: Name | None = Field(
        default=None, description="Only one unfinished run of the job may have this key at a time."
    )


class _RunCommand(_Command):
    model_config = ConfigDict(
        json_schema_extra={
            "oneOf": [
                {"required": ["run_id"], "properties": {"run_id": {"type": "string"}}},
                {"required": ["command_id"], "properties": {"command_id": {"type": ["string", "integer"]}}},
            ]
        }
    )

    run_id: RunId | None = Field(default=None, description="The run. Give this or `command_id`.")
    command_id: CommandId | None = Field(
        default=None, description="The `id` of the StartRun that started the run. Give this or `run_id`."
    )

    @model_validator(mode="after")
    def _names_one_run(self) -> Self:
        if (self.run_id is None) == (self.command_id is None):
            raise ValueError("give exactly one of 'run_id' and 'command_id'")
        return self


class PauseRun(_RunCommand):
    """Pauses a run. Pages in progress commit, and no new page starts."""

    type: Literal["PauseRun"] = Field(default="PauseRun", description="The kind of message.")


class ResumeRun(_RunCommand):
    """Resumes a paused run."""

    type: Literal["ResumeRun"] = Field(default="ResumeRun", description="The kind of message.")


class CancelRun(_RunCommand):
    """Ends a run as Cancelled. Pages in progress are rolled back."""

    type: Literal["CancelRun"] = Field(default="CancelRun", description="The kind of message.")


Command = StartRun | PauseRun | ResumeRun | CancelRun

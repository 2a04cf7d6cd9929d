"""Reads a status event from a record, which someone else may have written."""

from orchestrator_events import JobStatus
from pydantic import ValidationError

from orchestrator.bus.base import Record
from orchestrator.jobs.classify import classify
from orchestrator.store.runs import UUID


class NotAStatus(Exception):
    pass


def read_status(record: Record) -> JobStatus:
    try:
        status = JobStatus.model_validate_json(record.value or b"")
    except ValidationError as error:
        raise NotAStatus(f"Not a status event: {record.undecodable or classify(error).message}") from None
    if not UUID.fullmatch(status.run_id) or not 0 < status.sequence < 2**63:
        raise NotAStatus("Not a status event: run_id must be a UUID, and sequence a count from 1.")
    return status

"""The jobs that workers have registered."""

from dataclasses import replace
from typing import Any

from orchestrator.console.endpoints import Call, Section
from orchestrator.errors import UnknownJob
from orchestrator.jobs.params import MASK, masked
from orchestrator.store.catalog import JobInfo

section = Section("Jobs")


@section.on("GET", "/jobs", covers="jobs")
async def list_jobs(call: Call) -> list[JobInfo]:
    """Every job, with its options and the JSON Schema of its parameters."""
    return [_shown(job) for job in await call.client.jobs()]


@section.on("GET", "/jobs/{name}", covers="job")
async def get_job(call: Call, name: str) -> JobInfo:
    """One job."""
    jobs = {job.job: job for job in await call.client.jobs()}
    if name not in jobs:
        raise UnknownJob(name, jobs)
    return _shown(jobs[name])


@section.on("POST", "/jobs/{name}/pause", covers="pause_job")
async def pause_job(call: Call, name: str) -> JobInfo:
    """Pages under way commit, and no other begins. Runs can still be started, and wait."""
    return _shown(await call.client.pause_job(name))


@section.on("POST", "/jobs/{name}/resume", covers="resume_job")
async def resume_job(call: Call, name: str) -> JobInfo:
    """Lets a paused job's runs go on."""
    return _shown(await call.client.resume_job(name))


def _shown(job: JobInfo) -> JobInfo:
    schema = _hide_secrets(job.definition["params_schema"], frozenset(job.definition["secret_params"]))
    return replace(job, definition=job.definition | {"params_schema": schema})


def _hide_secrets(schema: Any, secrets: frozenset[str], name: str = "") -> Any:
    """A default can be a secret too. A secret field is marked `writeOnly`, which a form shows as a password."""
    if isinstance(schema, list):
        return [_hide_secrets(part, secrets, name) for part in schema]
    if not isinstance(schema, dict):
        return schema
    shown: dict[str, Any] = {"writeOnly": True} if masked({name: None}, secrets) == {name: MASK} else {}
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            shown[keyword] = {field: _hide_secrets(part, secrets, field) for field, part in value.items()}
        elif keyword not in ("default", "examples"):
            shown[keyword] = _hide_secrets(value, secrets)
        elif masked({name: value}, secrets) == {name: value}:
            shown[keyword] = value
    return shown

"""A job: a handler with its source and policies."""

import inspect
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, TypeAdapter

from orchestrator.errors import InvalidInput
from orchestrator.jobs.annotations import as_written, bare, page_types
from orchestrator.jobs.calls import signature
from orchestrator.jobs.limits import Budget, Resource
from orchestrator.jobs.params import secret_names
from orchestrator.jobs.retry import Retry
from orchestrator.jobs.sources import Fetch, Ids, Source, Table, column_names

Classifier = Callable[[Exception], Exception | None]
_ID_TYPES: dict[Any, str] = {int: "int8", str: "text", uuid.UUID: "uuid"}


def check_name(name: str, what: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", name):
        raise InvalidInput(f"The {what} name {name!r} must be 1 to 100 letters, digits, '_', '.' or '-'.")
    return name


@dataclass(eq=False, kw_only=True)
class Job[**P, R]:
    """Made by `@app.job`. Calling it calls the handler."""

    handler: Callable[P, R]
    name: str
    source: Source | None
    page_size: int
    lanes: int
    retry: Retry
    timeout: float
    split: bool
    max_failed: int | None
    at_most_once: bool
    queue: str
    priority: int
    budget: Budget
    uses: Resource | None
    classify: Classifier | None
    finisher: Callable[..., Any] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_name(self.name, "job")
        check_name(self.queue, "queue")
        self._check_options()
        self.__doc__, self.__name__ = self.handler.__doc__, self.name
        self.page_annotation = as_written(self.handler)
        self.key = column_names(self.source.key) if self.source else ()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.handler(*args, **kwargs)

    def finish[F: Callable[..., Any]](self, fn: F) -> F:
        """Registers the last step, which runs once after every lane and before `Completed`."""
        if self.finisher is not None:
            raise InvalidInput(f"The job {self.name} already has a finish step.")
        self.finisher = fn
        return fn

    def _check_options(self) -> None:
        rules = {
            "source must be a Table, Ids or Fetch": self.source is None or isinstance(self.source, Source),
            "page_size must be from 1 to 100,000": isinstance(self.page_size, int) and 1 <= self.page_size <= 100_000,
            "lanes must be from 1 to 1,000": isinstance(self.lanes, int) and 1 <= self.lanes <= 1000,
            "only a Table or Ids can be cut into lanes": self.lanes == 1 or isinstance(self.source, Table | Ids),
            "retry must be a Retry, such as Retry(attempts=3)": isinstance(self.retry, Retry),
            "timeout must be above zero": self.timeout > 0,
            "max_failed must be a number of records": self.max_failed is None
            or (isinstance(self.max_failed, int) and self.max_failed >= 0),
            "split repeats the handler, which at_most_once forbids": not (self.split and self.at_most_once),
            "uses must come from app.resource(...)": self.uses is None or isinstance(self.uses, Resource),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InvalidInput(f"In the job {self.name}, {rule}.")
        try:
            signature(self.handler).bind(None)
        except TypeError:
            raise InvalidInput(f"The handler of {self.name} must take one argument, the page.") from None


class Types:
    """What a handler's `Page[Record, Params]` annotation asks for. Read late, so the models may be defined later."""

    def __init__(self, job: Job[..., Any]) -> None:
        self._job = job
        try:
            record, params = page_types(job.page_annotation, job.handler)
            self.records: TypeAdapter[list[Any]] | None = None if record is None else TypeAdapter(list[record])  # type: ignore[valid-type]
            self.params: TypeAdapter[Any] | None = None if params is None else TypeAdapter(params)
            for adapter in filter(None, (self.records, self.params)):
                adapter.rebuild()  # Or a field of an undefined type would fail each page instead.
        except NameError as error:
            raise InvalidInput(
                f"The page's type in {job.name} cannot be read: {error.name!r} is not defined. Import or define it."
            ) from None
        self.record_type = bare(record)
        self._keeps_extras = isinstance(params, type) and issubclass(params, BaseModel) and _takes_extras(params)

    def definition(self, key_types: list[str] | None) -> dict[str, Any]:
        """What core, the client and the console know of the job. A stored format: only add to it."""
        job, source, schema = self._job, self._job.source, self._schema()
        if isinstance(source, Ids) and self.record_type in _ID_TYPES:
            key_types = [_ID_TYPES[self.record_type]]
        needs_ids = isinstance(source, Ids) or (isinstance(source, Table) and source.require_ids)
        return {
            "description": inspect.cleandoc(job.handler.__doc__ or ""),
            "source": type(source).__name__ if source else None,
            "table": source.name if isinstance(source, Table) else None,
            "key": job.key,
            "key_types": key_types,
            "ids": "required" if needs_ids else "refused" if isinstance(source, Fetch | None) else "optional",
            "params_schema": schema,
            "secret_params": sorted(secret_names(schema)),
            "page_size": job.page_size,
            "lanes": job.lanes,
            "attempts": job.retry.attempts,
            "timeout": job.timeout,
            "priority": job.priority,
            "resource": job.uses.name if job.uses else None,
            "has_finish": job.finisher is not None,
            "budget": {"duration": job.budget.duration, "queries": job.budget.queries, "rows": job.budget.rows},
        }

    def _schema(self) -> dict[str, Any] | None:
        if self.params is None:
            names = self._job.source.parameters if isinstance(self._job.source, Table) else []
            return {"type": "object", "required": names, "properties": dict.fromkeys(names, True)} if names else None
        schema = self.params.json_schema()
        if "properties" in schema and not self._keeps_extras:  # A misspelt parameter must not fall back to a default.
            schema.setdefault("additionalProperties", False)
        return schema


def _takes_extras(model: type[BaseModel]) -> bool:
    return model.model_config.get("extra") in ("allow", "ignore")

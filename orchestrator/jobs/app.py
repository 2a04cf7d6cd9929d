"""The registry that a service is pointed at."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from orchestrator.durations import Duration, to_seconds
from orchestrator.errors import InvalidInput
from orchestrator.jobs.job import Classifier, Job, check_name
from orchestrator.jobs.limits import Budget, Resource, calls_per_second
from orchestrator.jobs.retry import Retry
from orchestrator.jobs.sources import Source
from orchestrator.jobs.subscriber import DEFAULT_CONCURRENCY, StartingPoint, Subscriber, names_of


def _refuse_bare(argument: object, decorator: str) -> None:
    if argument is not None:
        raise InvalidInput(f"Write @app.{decorator}() with its parentheses, and give any options by name.")


class App:
    def __init__(self) -> None:
        self.jobs: dict[str, Job[..., Any]] = {}
        self.subscribers: dict[str, Subscriber] = {}
        self._resources: dict[str, Resource] = {}
        self._lifespan: Callable[..., Any] | None = None

    def job[**P, R](
        self,
        _bare: None = None,
        /,
        *,
        source: Source | None = None,
        name: str | None = None,
        page_size: int = 200,
        lanes: int = 1,
        retry: Retry = Retry(),  # noqa: B008 - frozen
        timeout: Duration = "5m",
        split: bool = False,
        max_failed: int | None = None,
        at_most_once: bool = False,
        queue: str = "default",
        priority: int = 0,
        budget: Budget | Duration | None = None,
        uses: Resource | None = None,
        classify: Classifier | None = None,
    ) -> Callable[[Callable[P, R]], Job[P, R]]:
        """Registers a handler that is called once for each page. `docs/jobs.md` explains the options."""
        _refuse_bare(_bare, "job")
        limits = budget if isinstance(budget, Budget) else Budget(duration=budget)
        if limits.duration is not None:
            limits = Budget(duration=to_seconds(limits.duration, "budget"), queries=limits.queries, rows=limits.rows)

        def register(handler: Callable[P, R]) -> Job[P, R]:
            job = Job(
                handler=handler,
                name=name or handler.__name__,
                source=source,
                page_size=page_size,
                lanes=lanes,
                retry=retry,
                timeout=to_seconds(timeout, "timeout"),
                split=split,
                max_failed=max_failed,
                at_most_once=at_most_once,
                queue=queue,
                priority=priority,
                budget=limits,
                uses=uses,
                classify=classify,
            )
            if self.jobs.setdefault(job.name, job) is not job:
                raise InvalidInput(f"Two jobs are named {job.name}. Give one another name with `name=`.")
            return job

        return register

    def subscriber[F: Callable[..., Any]](
        self,
        _bare: None = None,
        /,
        *,
        phases: str | Iterable[str] | None = None,
        jobs: str | Job[..., Any] | Iterable[str | Job[..., Any]] | None = None,
        name: str | None = None,
        start: StartingPoint = "registration",
        retry: Retry = Retry(),  # noqa: B008 - frozen
        timeout: Duration = "1m",
        concurrency: int = DEFAULT_CONCURRENCY,
    ) -> Callable[[F], F]:
        """Registers `fn(status)` or `fn(status, delivery)` for status events. See `docs/subscribers.md`."""
        _refuse_bare(_bare, "subscriber")

        def register(handler: F) -> F:
            subscriber = Subscriber(
                handler=handler,
                name=name or handler.__name__,
                phases=names_of(phases),
                jobs=names_of(jobs),
                start=start,
                retry=retry,
                timeout=to_seconds(timeout, "timeout"),
                concurrency=concurrency,
            )
            if self.subscribers.setdefault(subscriber.name, subscriber) is not subscriber:
                raise InvalidInput(f"Two subscribers are named {subscriber.name}. Give one another name with `name=`.")
            return handler

        return register

    def resource(
        self,
        name: str,
        *,
        rate: str | float | None = None,
        concurrency: int | None = None,
        breaker_failures: int = 5,
        max_outage: Duration = "2h",
    ) -> Resource:
        """An outside dependency whose limits and breaker are shared by all workers and jobs that name it."""
        if (concurrency is not None and concurrency < 1) or breaker_failures < 1:
            raise InvalidInput(f"In the resource {name}, concurrency and breaker_failures must be at least 1.")
        resource = Resource(
            check_name(name, "resource"),
            None if rate is None else calls_per_second(rate),
            concurrency,
            breaker_failures,
            to_seconds(max_outage, "max_outage"),
        )
        if self._resources.setdefault(name, resource) != resource:
            raise InvalidInput(f"The resource {name} is defined twice with different limits. Define it once.")
        return resource

    def lifespan[F: Callable[..., Any]](self, fn: F) -> F:
        """Registers a generator that is opened once for each process. What it yields is `page.context`."""
        if self._lifespan is not None:
            raise InvalidInput("An app has one lifespan. Yield a tuple or an object to share several things.")
        generator = inspect.unwrap(fn)
        if not inspect.isasyncgenfunction(generator) and not inspect.isgeneratorfunction(generator):
            raise InvalidInput(f"The lifespan {fn.__name__} must `yield` its value once.")
        self._lifespan = generator
        return fn

    @contextlib.asynccontextmanager
    async def open_context(self) -> AsyncIterator[Any]:
        if self._lifespan is None:
            yield None
        elif inspect.isasyncgenfunction(self._lifespan):
            async with contextlib.asynccontextmanager(self._lifespan)() as context:
                yield context
        else:
            with contextlib.contextmanager(self._lifespan)() as context:
                yield context

"""OpenTelemetry spans. Callers check `settings.tracing` first, so with tracing off the library is never imported."""

import contextlib
from collections.abc import Iterator

lazy from opentelemetry import trace
lazy from opentelemetry.context import Context
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_TRACER = "heartbeat-orchestrator"


@contextlib.contextmanager
def start_span(job: str, traceparent: str | None) -> Iterator[str | None]:
    """A child of `traceparent`, or else of the caller's span. Gives the traceparent to store with the runs."""
    with trace.get_tracer(_TRACER).start_as_current_span(
        f"start {job}",
        _context_of(traceparent) if traceparent else None,
        trace.SpanKind.PRODUCER,
        {"messaging.operation.type": "send", "orchestrator.job": job},
        record_exception=False,  # Its text has not been cleaned of credentials.
        set_status_on_exception=False,
    ):
        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier)
        yield carrier.get("traceparent", traceparent)


@contextlib.contextmanager
def step_span(traceparent: str | None, job: str, run_id: str, lane: int, page: int, attempt: int) -> Iterator[None]:
    """Covers a page's read, handler and commit. Spans that the handler makes become its children."""
    context = _context_of(traceparent)
    start = trace.get_current_span(context).get_span_context()
    with trace.get_tracer(_TRACER).start_as_current_span(
        f"process {job}",
        context,
        trace.SpanKind.CONSUMER,
        {
            "messaging.operation.type": "process",
            "orchestrator.job": job,
            "orchestrator.run_id": run_id,
            "orchestrator.lane": lane,
            "orchestrator.page": page,
            "orchestrator.attempt": attempt,
        },
        [trace.Link(start)] if start.is_valid else None,
        record_exception=False,
        set_status_on_exception=False,
    ):
        yield


def mark_failed(message: str) -> None:
    trace.get_current_span().set_status(trace.StatusCode.ERROR, message)


def _context_of(traceparent: str | None) -> Context:
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent} if traceparent else {})

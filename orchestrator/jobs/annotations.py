"""Reads a handler's `Page[Record, Params]`, however it is spelt."""

import annotationlib
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

from orchestrator.jobs.calls import signature
from orchestrator.jobs.page import Page


def as_written(handler: Callable[..., Any]) -> Any:
    """Taken when the job is made, since a loop that makes jobs rebinds its names. Later ones stay references."""
    annotation = next(iter(signature(handler).parameters.values())).annotation
    if isinstance(annotation, str):
        reference = annotationlib.ForwardRef(annotation)
        return reference.evaluate(globals=_globals(handler), format=annotationlib.Format.FORWARDREF)
    return annotation


def _globals(handler: Callable[..., Any]) -> dict[str, Any]:
    return getattr(inspect.unwrap(handler), "__globals__", {})


def page_types(written: Any, handler: Callable[..., Any]) -> tuple[Any, Any]:
    """The types of the records and the parameters, or None for either. An undefined name raises `NameError`."""
    try:
        annotation = bare(_resolved(written, _globals(handler)))
        if typing.get_origin(annotation) is not Page:
            return None, None
        record, params = (None if _is_loose(kind) else kind for kind in map(_unaliased, typing.get_args(annotation)))
    except NameError as error:
        if error.name in ("Page", "orchestrator", "Any") and "[" not in str(written):  # It asks for no types.
            return None, None
        raise
    return record, params


def _resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """Only this annotation, since the handler's others may name what only a type checker knows."""
    holder = types.SimpleNamespace(__annotations__={"page": _unaliased(annotation)})
    return _unaliased(typing.get_type_hints(holder, names, include_extras=True)["page"])


def _unaliased(kind: Any) -> Any:
    """Sees through `type Accounts = Page[Account]` and `type Paged[T] = Page[T]`."""
    alias = typing.get_origin(kind) or kind
    if not isinstance(alias, typing.TypeAliasType):
        return kind
    if alias is kind:
        return _unaliased(alias.__value__)
    given = dict(zip(alias.__type_params__, typing.get_args(kind), strict=False))
    wanted = getattr(alias.__value__, "__parameters__", ())
    return _unaliased(alias.__value__[tuple(given.get(name, Any) for name in wanted)]) if wanted else kind


def bare(kind: Any) -> Any:
    """Without `Annotated` or `NewType` around it."""
    if typing.get_origin(kind) is typing.Annotated:
        return bare(_unaliased(kind.__origin__))
    return bare(kind.__supertype__) if isinstance(kind, typing.NewType) else kind


def _is_loose(kind: Any) -> bool:
    return kind in (Any, type(None), dict, dict[str, Any])

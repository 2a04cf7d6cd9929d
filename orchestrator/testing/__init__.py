"""Tools for testing jobs. `docs/testing.md` shows them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.testing.clock import Clock as Clock
    from orchestrator.testing.engine import Engine as Engine
    from orchestrator.testing.engine import StartEngine as StartEngine
    from orchestrator.testing.engine import open_engine as open_engine
    from orchestrator.testing.pages import run_finish as run_finish
    from orchestrator.testing.pages import run_page as run_page
    from orchestrator.testing.results import PageResult as PageResult

# Loaded on first use, so that the pytest plugin does not slow down tests that have no use for it.
_HOMES = {
    "Clock": "clock",
    "Engine": "engine",
    "PageResult": "results",
    "StartEngine": "engine",
    "open_engine": "engine",
    "run_finish": "pages",
    "run_page": "pages",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

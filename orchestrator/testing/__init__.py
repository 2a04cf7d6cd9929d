"""Tools for testing jobs. `docs/testing.md` shows them."""

# Lazy, so that the pytest plugin does not slow down tests that have no use for it.
lazy from orchestrator.testing.clock import Clock
lazy from orchestrator.testing.engine import Engine, StartEngine, open_engine
lazy from orchestrator.testing.pages import run_finish, run_page
lazy from orchestrator.testing.results import PageResult

__all__ = ["Clock", "Engine", "PageResult", "StartEngine", "open_engine", "run_finish", "run_page"]

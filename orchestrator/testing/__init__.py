"""Tools for testing jobs. `docs/testing.md` shows them."""

from orchestrator.testing.clock import Clock as Clock

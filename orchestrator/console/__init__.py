"""The web console and the HTTP API."""

from orchestrator.console.app import console_app

__all__ = ["console_app"]

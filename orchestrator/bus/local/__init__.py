"""The bus inside one process. Each topic has one partition."""

from orchestrator.bus.local.bus import LocalBus
from orchestrator.bus.local.topics import Journal

__all__ = ["Journal", "LocalBus"]

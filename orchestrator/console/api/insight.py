"""What the console's pages show beyond the client's operations."""

from dataclasses import dataclass

from orchestrator.console.endpoints import Call, Section
from orchestrator.console.guard import Access

section = Section("Console")


@dataclass
class Session:
    access: Access
    namespace: str


@section.on("GET", "/session")
async def get_session(call: Call) -> Session:
    """What the caller may do."""
    return Session(call.access, call.client.settings.namespace)

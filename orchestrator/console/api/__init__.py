"""Every endpoint. A handler's docstring is its description in the OpenAPI document."""

from orchestrator.console.api import dead_letters, insight, jobs, runs, schedules

ENDPOINTS = [
    endpoint for module in (runs, jobs, schedules, dead_letters, insight) for endpoint in module.section.endpoints
]

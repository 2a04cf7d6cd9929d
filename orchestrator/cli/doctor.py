"""`doctor`."""

import asyncio
import sys

import click

from orchestrator.cli.operations import cell, json_option, print_json
from orchestrator.client.base import with_database
from orchestrator.errors import InvalidInput
from orchestrator.monitoring.checkup import Finding, check_deployment
from orchestrator.settings import Settings

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the connections, schema, topics, heartbeat, workers and backlog. Exits with 1 if there is a problem."""
    try:
        findings = asyncio.run(check_deployment(with_database(Settings.from_environment())))
    except InvalidInput as error:
        findings = [Finding("settings", "problem", str(error))]
    healthy = all(finding.status != "problem" for finding in findings)
    if as_json:
        print_json({"healthy": healthy, "checks": findings})
    else:
        width = max(len(finding.check) for finding in findings)
        for finding in findings:
            status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
            click.echo(f"{status}  {finding.check:<{width}}  {cell(finding.message)}")
    sys.exit(0 if healthy else 1)

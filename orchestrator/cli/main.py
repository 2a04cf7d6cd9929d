"""The `orchestrator` command. A subcommand's module is imported only when it runs, so that `--help` is quick."""

import gc
import importlib
import sys
from typing import NoReturn

import click

from orchestrator.errors import OrchestratorError, suggest

INTERRUPTED = 130

# Name: its module in this package, and its line in the help.
_COMMANDS = {
    "demo": ("demo", "Enrich 100,000 accounts, with nothing to set up."),
    "dev": ("dev", "Run every service in one process."),
    "migrate": ("services", "Create or upgrade the schema and topics."),
    "core": ("services", "Run the heartbeat, scheduler, commands, rescue and relay."),
    "worker": ("services", "Run an app's jobs."),
    "subscriber": ("subscriber", "Run an app's subscribers, and the webhooks."),
    "console": ("console", "Serve the web console and the HTTP API."),
    "start": ("start", "Start a run."),
    "watch": ("watch", "Follow status events."),
    "runs": ("runs", "Inspect, pause, resume, cancel and replay runs."),
    "jobs": ("jobs", "List, pause and resume jobs."),
    "dead-letters": ("dead_letters", "Review, replay and discard dead letters."),
    "schedules": ("schedules", "List, apply, enable, disable and trigger schedules."),
    "doctor": ("doctor", "Check a deployment, and name the remedies."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            raise click.UsageError(f"No such command {cmd_name!r}.{suggest(cmd_name, _COMMANDS)}", ctx)
        module = importlib.import_module(f"orchestrator.cli.{_COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="heartbeat-orchestrator")
def cli() -> None:
    """Long record jobs and recurring work on Kafka and PostgreSQL.

    Settings come from ORCHESTRATOR_* variables, such as ORCHESTRATOR_DATABASE_URL and ORCHESTRATOR_KAFKA_SERVERS.
    """


def main() -> None:
    """Every mistake ends in one line. A fault in our code or the user's keeps its traceback."""
    gc.set_threshold(100_000)  # Imports leave little garbage. A service sets its own threshold.
    try:
        sys.exit(cli(prog_name="orchestrator", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        _fail(_with_pointer_to_help(error), error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except OrchestratorError as error:
        _fail(str(error), 1)
    except click.Abort, KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(INTERRUPTED)


def _with_pointer_to_help(error: click.UsageError) -> str:
    message = " ".join(error.format_message().split())
    message += "" if message.endswith((".", "?", "?)")) else "."
    return f"{message} See `{error.ctx.command_path} --help`." if error.ctx else message


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(code)

"""The life of a service's process: its logs, its loop and its signals."""

import contextlib
import gc
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable

import anyio
import asyncpg
import click
import uvloop

from orchestrator.errors import InvalidInput, OrchestratorError
from orchestrator.jobs.text import clean
from orchestrator.monitoring.logs import configure_logs
from orchestrator.runtime import Runtime, alongside
from orchestrator.services import open_runtime
from orchestrator.settings import Settings
lazy from orchestrator.monitoring.server import monitoring_server

log = logging.getLogger("orchestrator")
_CLEAN_UP = 5.0

port_option = click.option("--port", type=click.IntRange(0, 65535), help="Serve health and metrics on this port.")
host_option = click.option("--host", default="127.0.0.1", show_default=True, help="The address for --port.")


def kafka_settings() -> Settings:
    """For a service in a process of its own, which the local bus cannot reach."""
    settings = Settings.from_environment()
    for value, variable in ((settings.database_url, "DATABASE_URL"), (settings.kafka_servers, "KAFKA_SERVERS")):
        if not value:
            raise InvalidInput(
                f"Set ORCHESTRATOR_{variable}, or run everything in one process: `orchestrator dev APP`."
            )
    return settings


def run_process(
    settings: Settings,
    name: str,
    main: Callable[[Runtime], Awaitable[None]],
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
) -> None:
    """The first SIGTERM or Ctrl-C sets `runtime.stopping`. The second ends the process at once."""
    configure_logs(settings)
    gc.freeze()  # The imports are here to stay, and a page's objects are freed by their counts.
    gc.set_threshold(50_000)

    async def run() -> None:
        async with open_runtime(settings, name) as runtime:

            async def guarded() -> None:
                async with contextlib.AsyncExitStack() as stack:
                    if port is not None:
                        # There may be hundreds of these, and they would all say the same of the deployment.
                        deployment = name not in ("worker", "subscriber")
                        await stack.enter_async_context(monitoring_server(runtime, host, port, deployment=deployment))
                    await main(runtime)

            await alongside(guarded(), _stop_on_signal(runtime))

    # The loop's clean-up would wait for ever for a handler that swallows its cancellation.
    watchdog = threading.Timer(_CLEAN_UP, _give_up)

    async def run_then_watch() -> None:
        try:
            await run()
        finally:
            watchdog.start()

    try:
        uvloop.run(run_then_watch())
    except (asyncpg.InvalidAuthorizationSpecificationError, asyncpg.InvalidCatalogNameError) as error:
        raise InvalidInput(f"PostgreSQL refused: {clean(str(error))}. Check ORCHESTRATOR_DATABASE_URL.") from None
    except OrchestratorError, click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
        raise
    except Exception:
        log.critical("Stopped by a fault", exc_info=True)  # Python's own traceback would be neither cleaned nor JSON.
        raise SystemExit(1) from None
    finally:
        watchdog.cancel()


def _give_up() -> None:
    log.critical("A task ignores its cancellation. Stopping without it")
    os._exit(1)


async def _stop_on_signal(runtime: Runtime) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async for number in signals:
            if runtime.stopping.is_set():
                os._exit(128 + number)
            log.info("Stopping. Send the signal again to stop at once")
            runtime.stopping.set()

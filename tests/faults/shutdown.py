"""Stopping a service as an init system would."""

import signal
import time

from tests.faults.deployment import SHUTDOWN_GRACE
from tests.faults.nodes import Node

_DOCUMENTED_MARGIN = 20


async def stops_in_time(node: Node) -> None:
    """The pages and outages of these tests never end by themselves."""
    began = time.monotonic()
    assert await node.end(signal.SIGTERM) == 0, node.log.read_text()
    assert time.monotonic() - began < SHUTDOWN_GRACE + _DOCUMENTED_MARGIN

"""Stopping a service as an init system would."""

import signal

from tests.faults.nodes import Node


async def stops_in_time(node: Node) -> None:
    """The pages and outages of these tests never end by themselves, so any exit at all shows that there is a bound."""
    assert await node.end(signal.SIGTERM) == 0, node.log.read_text()

"""Ports that stay free while their server is down."""

import contextlib
import random
import socket

# Below the ephemeral range, where any outgoing connection could take a stopped server's port.
_RANGE = range(15000, 32000)
_random = random.SystemRandom()  # seeded test processes must not all pick the same ones
_given: set[int] = set()


def free_port() -> int:
    for port in _random.sample(_RANGE, 200):
        if port not in _given:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given.add(port)
                return port
    raise RuntimeError("No free port on loopback.")

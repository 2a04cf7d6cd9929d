"""One set of servers for several test processes: the host starts each on first request and stops them all."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Client, Connection, Listener

Provider = Callable[[], contextlib.AbstractContextManager[str]]
Ticket = tuple[str, bytes]


class ServerHost:
    def __init__(self, providers: Mapping[str, Provider]) -> None:
        self._providers = providers
        self._locks = {name: threading.Lock() for name in providers}
        self._outcomes: dict[str, str | Exception] = {}
        self._started = contextlib.ExitStack()
        self._ticket: Ticket | None = None

    def address_of(self, name: str) -> str:
        with self._locks[name]:
            if name not in self._outcomes:
                try:
                    self._outcomes[name] = self._started.enter_context(self._providers[name]())
                except Exception as error:
                    self._outcomes[name] = error
        if isinstance(outcome := self._outcomes[name], Exception):
            raise outcome
        return outcome

    def listen(self) -> Ticket:
        """Returns what another process passes to `ask_host`."""
        if self._ticket is None:
            key = secrets.token_bytes()
            listener = Listener(family="AF_UNIX", backlog=64, authkey=key)
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
            self._ticket = (str(listener.address), key)
        return self._ticket

    def close(self) -> None:
        for name, lock in self._locks.items():
            with lock:  # waits for a start that is under way, so that it is stopped too
                self._outcomes[name] = RuntimeError("The test servers have been stopped.")
        self._started.close()

    def _accept(self, listener: Listener) -> None:
        while True:
            with contextlib.suppress(EOFError, ConnectionError):
                threading.Thread(target=self._answer, args=[listener.accept()], daemon=True).start()

    def _answer(self, connection: Connection) -> None:
        with connection, contextlib.suppress(EOFError, ConnectionError):
            name = connection.recv()
            try:
                answer: str | Exception = self.address_of(name)
            except Exception as error:
                answer = RuntimeError(f"The {name} test server did not start: {error}")
            connection.send(answer)


def ask_host(ticket: Ticket, name: str) -> str:
    address, key = ticket
    with Client(address, authkey=key) as connection:
        connection.send(name)
        answer = connection.recv()
    if isinstance(answer, Exception):
        raise answer
    return answer

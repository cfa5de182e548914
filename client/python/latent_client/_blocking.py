"""The client whose calls block."""

import contextlib
import select
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self, Unpack

from ._connection import BaseConversation, Connection, Pending, Socket, native_request
from ._types import Event, Reply, Request

# Closing a descriptor does not wake a thread that polls it, so the thread looks this often.
POLL_MS = 200


class Client:
    """A connection to latentd, which threads may share. After a restart of the daemon, the next request reconnects.

    `socket` defaults to $LATENT_SOCKET and then the system's. `timeout` is for connecting, in seconds.
    """

    def __init__(self, socket: Socket = None, *, timeout: float | None = 30, tenant: str | None = None) -> None:
        self._connection = Connection(socket, timeout, tenant)
        self._waiters: list[threading.Condition] = []
        self._polling = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the requests in flight."""
        self._connection.close()

    def stream(self, message: str | None = None, /, **request: Unpack[Request]) -> Generator[Event, None, None]:
        """Yields the reply's events. The request is sent when the first is asked for, and cancelled if you stop."""
        return self._stream(message, request, None)

    def generate(self, message: str | None = None, /, **request: Unpack[Request]) -> Reply:
        """`message` is the user's, and follows any `messages`."""
        return Reply.from_events(list(self.stream(message, **request)))

    def conversation(self, system: str | None = None, *, saved: bytes | None = None) -> "Conversation":
        """A new conversation, or one that goes on from Conversation.save's bytes."""
        return Conversation(self, system, saved)

    def tokenize(self, message: str | None = None, /, **request: Unpack[Request]) -> list[int]:
        return self._connection.tokenize(message, request)

    def status(self) -> dict[str, Any]:
        """What `latent status --json` prints."""
        return self._connection.status()

    def _poll(self) -> None:
        """Sleeps without the lock until the daemon has written, and dispatches."""
        connection = self._connection
        poller = select.poll()
        poller.register(connection.fd(), select.POLLIN)
        try:
            self._polling = True
            connection.lock.release()
            poller.poll(POLL_MS)
        finally:
            connection.lock.acquire()
            self._polling = False
        if connection.is_open:
            connection.dispatch()

    def _wait(self, arrival: threading.Condition, is_ready: Callable[[], object]) -> None:
        """With the lock held once. One waiting thread polls for all, and hands that job on when it leaves."""
        self._waiters.append(arrival)
        try:
            while not is_ready():
                if self._polling:
                    arrival.wait()
                else:
                    self._poll()
        finally:
            self._waiters.remove(arrival)
            if self._waiters and not self._polling:
                self._waiters[0].notify_all()

    def _stream(
        self, message: str | None, request: Request, conversation: "Conversation | None"
    ) -> Generator[Event, None, None]:
        connection = self._connection
        arrival = threading.Condition(connection.lock)
        pending = Pending(arrival.notify_all)
        try:
            with native_request(message, request) as native, connection.lock:
                if conversation:
                    conversation._wait_for_turn()
                if not self._polling:
                    connection.dispatch()
                if connection.needs_reconnect():
                    connection.reconnect()
                connection.submit(native, pending, conversation)
                if conversation:
                    conversation._turn = (pending, arrival)
            while connection.is_in_flight(pending) or pending.events:
                if not pending.events:
                    with connection.lock:
                        self._wait(arrival, lambda: pending.events)
                yield pending.pop()
        finally:
            connection.cancel(pending)


class Conversation(BaseConversation):
    """Each request adds its messages, and then its reply. Tools stay declared until a turn declares others."""

    _turn: tuple[Pending, threading.Condition] | None = None

    def __init__(self, client: Client, system: str | None, saved: bytes | None) -> None:
        super().__init__(client._connection, system, saved)
        self._client = client

    def _wait_for_turn(self) -> None:
        while (turn := self._turn) and self._connection.is_in_flight(turn[0]):
            self._client._wait(turn[1], lambda: not self._connection.is_in_flight(turn[0]))

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        """A cancelled turn joins the conversation only when the daemon has confirmed its end."""
        with self._connection.lock:
            if self._turn and self._turn[0].is_abandoned:
                self._wait_for_turn()
            yield

    def stream(self, message: str | None = None, /, **request: Unpack[Request]) -> Generator[Event, None, None]:
        return self._client._stream(message, request, self)

    def generate(self, message: str | None = None, /, **request: Unpack[Request]) -> Reply:
        return Reply.from_events(list(self.stream(message, **request)))

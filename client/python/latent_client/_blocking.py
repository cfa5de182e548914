"""The client whose calls block."""

import contextlib
import select
import threading
from collections.abc import Callable, Generator, Iterator
from ctypes import c_void_p
from queue import SimpleQueue
from typing import Any, Self, Unpack

from ._connection import BaseConversation, Connection, Pending, Socket, native_request
from ._types import Event, Reply, Request

# Closing a descriptor does not wake a thread that polls it, so the thread looks this often.
POLL_MS = 200


class _Waiter(Pending):
    """A request that threads may sleep on, each on a queue of its own."""

    def __init__(self, is_streamed: bool) -> None:
        sleepers: list[SimpleQueue[None]] = []

        def wake() -> None:
            for sleeper in sleepers[:]:
                sleeper.put(None)

        super().__init__(wake, is_streamed)
        self.sleepers = sleepers


class Client:
    """A connection to latentd, which threads may share. After a restart of the daemon, the next request reconnects.

    `socket` defaults to $LATENT_SOCKET and then the system's. `timeout` is for connecting, in seconds.
    """

    def __init__(self, socket: Socket = None, *, timeout: float | None = 30, tenant: str | None = None) -> None:
        self._connection = Connection(socket, timeout, tenant)
        self._polling = threading.Lock()  # held by the one thread that polls and dispatches for all
        self._sleepers: list[SimpleQueue[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the requests in flight."""
        self._connection.close()

    def stream(self, message: str | None = None, /, **request: Unpack[Request]) -> Generator[Event, None, None]:
        """Yields the reply's events. The request is sent when the first is asked for, and cancelled if you stop."""
        return self._events(message, request, None, is_streamed=True)

    def generate(self, message: str | None = None, /, **request: Unpack[Request]) -> Reply:
        """`message` is the user's, and follows any `messages`."""
        return Reply.from_events(list(self._events(message, request, None, is_streamed=False)))

    def conversation(self, system: str | None = None, *, saved: bytes | None = None) -> "Conversation":
        """A new conversation, or one that goes on from Conversation.save's bytes."""
        return Conversation(self, system, saved)

    def tokenize(self, message: str | None = None, /, **request: Unpack[Request]) -> list[int]:
        return self._connection.tokenize(message, request)

    def status(self) -> dict[str, Any]:
        """What `latent status --json` prints."""
        return self._connection.status()

    def _hand_on(self) -> None:
        """Wakes a sleeping thread to poll, if none does."""
        if not self._polling.locked():
            for sleeper in self._sleepers[:1]:
                sleeper.put(None)

    def _try_to_poll(self, is_ready: Callable[[], object]) -> bool:
        """Dispatches until `is_ready()`, and at least once. False if another thread is at it."""
        connection = self._connection
        if not self._polling.acquire(blocking=False):
            return False
        try:
            while True:
                with connection.lock:
                    if connection.is_open:
                        connection.dispatch()
                    if is_ready():
                        return True
                    poller = select.poll()
                    poller.register(connection.fd(), select.POLLIN)
                poller.poll(POLL_MS)
        finally:
            self._polling.release()

    def _wait(self, pending: _Waiter, is_ready: Callable[[], object]) -> None:
        """A thread that only sleeps takes no lock, so that waking many streams at once is cheap."""
        sleeper: SimpleQueue[None] = SimpleQueue()
        self._sleepers.append(sleeper)
        pending.sleepers.append(sleeper)
        try:
            while not is_ready() and not self._try_to_poll(is_ready):
                sleeper.get()
        finally:
            pending.sleepers.remove(sleeper)
            self._sleepers.remove(sleeper)
            self._hand_on()

    def _submit(self, native: c_void_p, pending: _Waiter, conversation: "Conversation | None") -> None:
        connection = self._connection
        connection.handle()  # raises if it is closed or inherited
        try:
            self._try_to_poll(lambda: True)  # notices a daemon that has gone
        finally:
            self._hand_on()
        with connection.lock:
            if connection.needs_reconnect():
                connection.reconnect()
            connection.submit(native, pending, conversation)

    def _events(
        self, message: str | None, request: Request, conversation: "Conversation | None", is_streamed: bool
    ) -> Generator[Event, None, None]:
        connection, pending = self._connection, _Waiter(is_streamed)
        try:
            with native_request(message, request) as native:
                with conversation._next_turn(pending) if conversation else contextlib.nullcontext():
                    self._submit(native, pending, conversation)
            if not is_streamed:
                self._wait(pending, lambda: not connection.is_in_flight(pending))
            while connection.is_in_flight(pending) or pending.events:
                if not pending.events:
                    self._wait(pending, lambda: pending.events or not connection.is_in_flight(pending))
                if pending.events:
                    yield pending.pop()
        finally:
            connection.cancel(pending)


class Conversation(BaseConversation):
    """Each request adds its messages, and then its reply. Tools stay declared until a turn declares others."""

    _turn: _Waiter | None = None

    def __init__(self, client: Client, system: str | None, saved: bytes | None) -> None:
        super().__init__(client._connection, system, saved)
        self._client = client
        self._submitting = threading.Lock()

    def stream(self, message: str | None = None, /, **request: Unpack[Request]) -> Generator[Event, None, None]:
        return self._client._events(message, request, self, is_streamed=True)

    def generate(self, message: str | None = None, /, **request: Unpack[Request]) -> Reply:
        return Reply.from_events(list(self._client._events(message, request, self, is_streamed=False)))

    def _wait_for_turn(self) -> None:
        if turn := self._turn:
            self._client._wait(turn, lambda: not self._connection.is_in_flight(turn))

    @contextlib.contextmanager
    def _next_turn(self, turn: _Waiter) -> Iterator[None]:
        with self._submitting:
            self._wait_for_turn()
            self._turn = turn
            yield

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        """A cancelled turn joins the conversation only when the daemon has confirmed its end."""
        if self._turn and self._turn.is_abandoned:
            self._wait_for_turn()
        with self._connection.lock:
            yield

"""What the blocking and the asyncio client share: a latent_client, and the queues into which it sorts events.

libclient gathers events as JSON, and never calls back into Python, where ctypes would swallow a KeyboardInterrupt.
"""

import contextlib
import ctypes
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import POINTER, c_int32, c_size_t, c_uint64, c_void_p
from typing import Any, cast

from ._library import Options, allocated, call, free, library, take_json
from ._types import Event, LatentError, Message, Request

Socket = str | os.PathLike[str] | None

_EVENT_FIELDS = frozenset(Event.__dataclass_fields__)


def _plain(value: object) -> object:
    """Lets json write the sequences and mappings that the types allow, and NumPy's arrays and numbers."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a request cannot hold a {type(value).__name__}")


@contextlib.contextmanager
def native_request(message: str | None, request: Request) -> Iterator[c_void_p]:
    """`message` is the user's, and follows any `messages`."""
    if message is not None:
        request = {**request, "messages": [*(request.get("messages") or ()), {"role": "user", "content": message}]}
    text = json.dumps(request, default=_plain, allow_nan=False).encode()
    handle = c_void_p()
    try:
        call(library().latent_request_from_json, text, len(text), handle)
        yield handle
    finally:
        library().latent_request_free(handle)


class Pending:
    """A request in flight, with its events that have not been read.

    `wake` is called when one arrives, or without `is_streamed` only for the last.
    """

    def __init__(self, wake: Callable[[], object], is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self.id = c_uint64()
        self.wake = wake
        self.is_abandoned = False
        self.events: deque[dict[str, Any]] = deque()

    def pop(self) -> Event:
        fields = self.events.popleft()
        if "error" in fields:
            raise LatentError(fields["error"]["code"], fields["error"]["message"])
        return Event(**{key: value for key, value in fields.items() if key in _EVENT_FIELDS})


class Connection:
    """Any thread may call these. `lock` is held around every call of the library."""

    def __init__(self, socket: Socket, timeout: float | None, tenant: str | None) -> None:
        self.lock = threading.RLock()
        self.in_flight: dict[int, Pending] = {}
        self.lost = False
        self._handle, self._log, self._owner = c_void_p(), None, os.getpid()
        self._daemon_is_leaving = False
        self._settings = (socket, timeout, tenant)
        self.lib = library()
        options = Options(
            size=ctypes.sizeof(Options),
            socket_path=None if socket is None else os.fsencode(socket),
            timeout_ms=-1 if timeout is None else min(max(round(1000 * timeout), 1), 2**31 - 1),
            tenant=None if tenant is None else tenant.encode(),
        )
        self._log = allocated(self.lib.latent_event_log_new())
        call(self.lib.latent_connect, options, self._handle)

    def __del__(self) -> None:
        self.close()

    @property
    def is_inherited(self) -> bool:
        """Whether this process has the connection from a fork, and so must leave its shared memory alone."""
        return self._owner != os.getpid()

    @property
    def is_open(self) -> bool:
        return bool(self._handle)

    def handle(self) -> c_void_p:
        if self.is_inherited:
            raise LatentError("invalid_request", "a client cannot be used after a fork; make a new one")
        if not self._handle:
            raise LatentError("disconnected", "the client is closed")
        return self._handle

    def fd(self) -> int:
        return int(self.lib.latent_fd(self.handle()))

    def close(self) -> None:
        if self.is_inherited or self._log is None:
            return
        with self.lock:
            handle, log, self._handle, self._log = self._handle, self._log, c_void_p(), None
            self.lib.latent_close(handle)
            self.lib.latent_event_log_free(log)
            self._fail_all("disconnected", "the client is closed")

    def _fail_all(self, code: str, message: str) -> None:
        while self.in_flight:
            request_id, pending = next(iter(self.in_flight.items()))
            pending.events.append({"error": {"code": code, "message": message}})
            del self.in_flight[request_id]
            pending.wake()

    def _sort_events(self) -> None:
        try:
            for fields in take_json(self.lib.latent_event_log_take(self._log)):
                if not (pending := self.in_flight.get(fields["request_id"])):
                    continue
                pending.events.append(fields)
                if is_last := fields["type"] in ("finish", "error"):
                    del self.in_flight[fields["request_id"]]
                    self._daemon_is_leaving |= fields.get("error", {}).get("code") == "unavailable"
                if is_last or pending.is_streamed:
                    pending.wake()
        except BaseException:  # such as Ctrl-C: no stream may go on with a gap in it
            for request_id in list(self.in_flight):
                self.lib.latent_cancel(self._handle, request_id)
            self._fail_all("interrupted", "an exception interrupted the delivery of events")
            raise

    def dispatch(self) -> None:
        with self.lock:
            self.lost = self.lib.latent_dispatch(self.handle(), None) < 0
            self._sort_events()

    def needs_reconnect(self) -> bool:
        """A daemon that is stopping may still finish the requests in flight, which a reconnection would cut."""
        return self.lost or (self._daemon_is_leaving and not self.in_flight)

    def reconnect(self) -> None:
        with self.lock:
            call(self.lib.latent_reconnect, self.handle())
            self.lost = self._daemon_is_leaving = False

    def submit(self, request: c_void_p, pending: Pending, conversation: "BaseConversation | None") -> None:
        with self.lock:
            if conversation is not None:
                self.lib.latent_request_set_conversation(request, conversation._handle)
            call(self.lib.latent_submit, self.handle(), request, self.lib.latent_event_log_add, self._log, pending.id)
            self.in_flight[pending.id.value] = pending

    def cancel(self, pending: Pending) -> None:
        pending.is_abandoned = True
        if self.is_inherited:
            return
        with self.lock:
            if self._handle:
                self.lib.latent_cancel(self._handle, pending.id)

    def is_in_flight(self, pending: Pending) -> bool:
        return pending.id.value in self.in_flight

    # These two block in the library, so they use a connection of their own and hold up no stream.

    def status(self) -> dict[str, Any]:
        with contextlib.closing(Connection(*self._settings)) as own:
            call(self.lib.latent_get_status, own.handle(), status := c_void_p())
            return cast(dict[str, Any], take_json(self.lib.latent_status_to_json(status)))

    def tokenize(self, message: str | None, request: Request) -> list[int]:
        tokens, count = POINTER(c_int32)(), c_size_t()
        with contextlib.closing(Connection(*self._settings)) as own, native_request(message, request) as native:
            try:
                call(self.lib.latent_tokenize, own.handle(), native, tokens, count)
                return cast(list[int], tokens[: count.value])
            finally:
                free(tokens)


class BaseConversation:
    """A chat that the daemon keeps between turns, with each reply as the very tokens that were sampled."""

    def __init__(self, connection: Connection, system: str | None, saved: bytes | None) -> None:
        self._connection, self._handle = connection, c_void_p()
        with connection.lock:
            if saved is None:
                self._handle.value = allocated(connection.lib.latent_conversation_new(connection.handle()))
            else:
                call(connection.lib.latent_conversation_load, connection.handle(), saved, len(saved), self._handle)
        if system is not None:
            self.set_system(system)

    def __del__(self) -> None:
        if not self._connection.is_inherited:
            with self._connection.lock:
                self._connection.lib.latent_conversation_free(self._handle)

    def __reduce__(self) -> str:
        raise TypeError("a conversation cannot be copied or pickled; use save()")

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        with self._connection.lock:
            yield

    @property
    def messages(self) -> list[Message]:
        """A copy of the messages so far, in OpenAI's shape."""
        with self._settled():
            return cast(list[Message], take_json(self._connection.lib.latent_conversation_to_json(self._handle)))

    def truncate(self, length: int) -> None:
        """Keeps `messages[:length]`."""
        lib = self._connection.lib
        with self._settled():
            kept = len(range(lib.latent_conversation_length(self._handle))[:length])
            call(lib.latent_conversation_truncate, self._handle, kept)

    def set_system(self, text: str | None) -> None:
        """Replaces the system prompt, or with None removes it."""
        data = None if text is None else text.encode()
        with self._settled():
            call(self._connection.lib.latent_conversation_set_system, self._handle, data, len(data or b""))

    def save(self) -> bytes:
        """The conversation in the format of `latent chat --save`."""
        data, size = c_void_p(), c_size_t()
        with self._settled():
            try:
                call(self._connection.lib.latent_conversation_save, self._handle, data, size)
                return ctypes.string_at(data, size.value)
            finally:
                free(data)

"""The client for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any, Self, Unpack

from ._connection import BaseConversation, Connection, Pending, Socket, native_request
from ._types import Event, Reply, Request


class AsyncClient:
    """Like Client, for any number of tasks on one event loop."""

    def __init__(self, socket: Socket = None, *, timeout: float | None = 30, tenant: str | None = None) -> None:
        self._connection = Connection(socket, timeout, tenant)
        self._reconnection: asyncio.Future[None] | None = None
        self._watched: tuple[asyncio.AbstractEventLoop, int] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the requests in flight."""
        self._unwatch()
        self._connection.close()

    def stream(self, message: str | None = None, /, **request: Unpack[Request]) -> AsyncGenerator[Event, None]:
        """Yields the reply's events. The request is sent when the first is asked for, and cancelled if you stop."""
        return self._events(message, request, None, is_streamed=True)

    async def generate(self, message: str | None = None, /, **request: Unpack[Request]) -> Reply:
        """`message` is the user's, and follows any `messages`."""
        return Reply.from_events([event async for event in self._events(message, request, None, is_streamed=False)])

    def conversation(self, system: str | None = None, *, saved: bytes | None = None) -> "AsyncConversation":
        """A new conversation, or one that goes on from AsyncConversation.save's bytes."""
        return AsyncConversation(self, system, saved)

    async def tokenize(self, message: str | None = None, /, **request: Unpack[Request]) -> list[int]:
        return await asyncio.to_thread(self._connection.tokenize, message, request)

    async def status(self) -> dict[str, Any]:
        """What `latent status --json` prints."""
        return await asyncio.to_thread(self._connection.status)

    def _unwatch(self) -> None:
        if self._watched:
            loop, fd = self._watched
            loop.remove_reader(fd)
        self._watched = None

    def _watch(self) -> None:
        wanted = (asyncio.get_running_loop(), self._connection.fd())
        if self._watched != wanted:
            self._unwatch()
            wanted[0].add_reader(wanted[1], self._dispatch)
            self._watched = wanted

    def _dispatch(self) -> None:
        self._connection.dispatch()
        if self._connection.lost or not self._connection.in_flight:
            self._unwatch()

    async def _follow_restart(self) -> None:
        """A reconnection may wait for the daemon, so it runs in a thread, once for all the tasks that need it."""
        if not self._reconnection or self._reconnection.done():
            self._dispatch()
            if not self._connection.needs_reconnect():
                return
            self._unwatch()
            self._reconnection = asyncio.ensure_future(asyncio.to_thread(self._connection.reconnect))
        await asyncio.shield(self._reconnection)

    async def _events(
        self, message: str | None, request: Request, conversation: "AsyncConversation | None", is_streamed: bool
    ) -> AsyncGenerator[Event, None]:
        connection = self._connection
        arrival = asyncio.Event()
        pending = Pending(arrival.set, is_streamed)
        try:
            async with conversation._next_turn if conversation else contextlib.nullcontext():
                await self._follow_restart()
                if conversation:
                    await conversation.idle()
                with native_request(message, request) as native:
                    connection.submit(native, pending, conversation)
                if conversation:
                    conversation._turn = (pending, arrival)
            self._watch()
            while pending.events or connection.is_in_flight(pending):
                while not pending.events:
                    arrival.clear()
                    await arrival.wait()
                yield pending.pop()
        finally:
            connection.cancel(pending)


class AsyncConversation(BaseConversation):
    """Each request adds its messages, and then its reply. Tools stay declared until a turn declares others."""

    _turn: tuple[Pending, asyncio.Event] | None = None

    def __init__(self, client: AsyncClient, system: str | None, saved: bytes | None) -> None:
        super().__init__(client._connection, system, saved)
        self._client = client
        self._next_turn = asyncio.Lock()  # sends turns in the order in which they were asked for

    async def idle(self) -> None:
        """Waits for the turn in flight to end. After leaving a stream early, call this before `truncate` or `save`."""
        while (turn := self._turn) and self._connection.is_in_flight(turn[0]):
            turn[1].clear()
            await turn[1].wait()

    def stream(self, message: str | None = None, /, **request: Unpack[Request]) -> AsyncGenerator[Event, None]:
        return self._client._events(message, request, self, is_streamed=True)

    async def generate(self, message: str | None = None, /, **request: Unpack[Request]) -> Reply:
        events = self._client._events(message, request, self, is_streamed=False)
        return Reply.from_events([event async for event in events])

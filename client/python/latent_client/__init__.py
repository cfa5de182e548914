"""Text generation by a local latentd, through libclient.

with Client() as client:
    for event in client.stream("Name a colour."):
        print(event.text, end="")
"""

from ._asyncio import AsyncClient, AsyncConversation
from ._blocking import Client, Conversation
from ._types import Event, Function, LatentError, Message, Reply, Request, ToolCall, TopLogprob, Usage

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "Client",
    "Conversation",
    "Event",
    "Function",
    "LatentError",
    "Message",
    "Reply",
    "Request",
    "ToolCall",
    "TopLogprob",
    "Usage",
]

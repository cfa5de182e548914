"""What goes into a request, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict


class LatentError(Exception):
    """`code` is one of libclient's, such as "no_daemon", "invalid_request" or "context_exceeded"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Function(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]


class TopLogprob(TypedDict):
    token: int
    logprob: float


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int


class Request(TypedDict, total=False):
    """The keys of `latent batch`, which libclient reads and checks. None stands for an absent key."""

    messages: Sequence[Mapping[str, Any]] | None
    prompt: str | None
    suffix: str | None
    text: str | None
    tokens: Sequence[int] | None
    thinking: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | str | None
    response_format: Mapping[str, Any] | None
    regex: str | None
    one_of: Sequence[str] | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    priority: Literal["interactive", "background"] | None
    tenant: str | None
    cache_salt: str | None


@dataclass(slots=True)
class Event:
    """A piece of a reply, as libclient's latent_event. Fields that its type lacks are empty."""

    type: str  # "prompt", "tokens", "tool_delta", "tool_call" or "finish"; ignore those that you do not know
    text: str = ""
    reasoning: str = ""
    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    top_logprobs: Sequence[list[TopLogprob]] = ()
    prompt_argmax: Sequence[int] = ()
    tool_call: ToolCall | None = None  # in a tool_delta, with only the next piece of its arguments
    finish_reason: str = ""
    usage: Usage | None = None


@dataclass(slots=True)
class Reply:
    """A whole reply, with the keys of `latent batch`."""

    finish_reason: str
    usage: Usage
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[TopLogprob]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_argmax: list[int] = field(default_factory=list)

    @classmethod
    def from_events(cls, events: Sequence[Event]) -> "Reply":
        """Joins all the events of a stream."""
        if not events or events[-1].usage is None:
            raise ValueError("the events do not end with a finish")
        pieces = [event for event in events if event.type == "tokens"]
        prompts = [event for event in events if event.type == "prompt"]
        return cls(
            finish_reason=events[-1].finish_reason,
            usage=events[-1].usage,
            text="".join(event.text for event in pieces),
            reasoning="".join(event.reasoning for event in pieces),
            tool_calls=[event.tool_call for event in events if event.type == "tool_call" and event.tool_call],
            tokens=[token for event in pieces for token in event.tokens],
            logprobs=[logprob for event in pieces for logprob in event.logprobs],
            top_logprobs=[top for event in pieces for top in event.top_logprobs],
            prompt_logprobs=[logprob for event in prompts for logprob in event.logprobs],
            prompt_argmax=[token for event in prompts for token in event.prompt_argmax],
        )

    @property
    def message(self) -> Message:
        """The reply as a message for the next request's history."""
        message = Message(role="assistant", content=self.text)
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message

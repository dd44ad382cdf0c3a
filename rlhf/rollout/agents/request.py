"""What an agent asks and what it is answered, whichever of OpenAI's APIs it uses."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from rlhf.data.messages import Message, Messages

MODEL = "policy"

Json = dict[str, Any]
B = TypeVar("B", bound="Body")


class ApiError(Exception):
    """A refusal, with the status and the code that OpenAI's clients know it by."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> Json:
        error = {"message": str(self), "type": "invalid_request_error"}
        return {"error": error | {"param": self.param, "code": self.code}}


def invalid(param: str | None, message: str) -> ApiError:
    """Return the refusal of a value that makes no sense."""
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, message: str) -> ApiError:
    """Return the refusal of something that OpenAI serves, and this run cannot."""
    return ApiError(400, "unsupported_parameter", message, param)


class Body(BaseModel):
    """The parameters that we obey. The others end up in `model_extra`."""

    model_config = ConfigDict(extra="allow", strict=True)

    @classmethod
    def read(cls: type[B], content: bytes) -> B:
        """Check the body of a request, or raise an `ApiError` that names the faulty parameter."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            param = str(fault["loc"][0]) if fault["loc"] else None
            raise invalid(param, f"{param or 'The body'}: {fault['msg']}.") from None


class ChatRequest(NamedTuple):
    """A checked request.

    Attributes:
        messages: The messages in their normal form.
        max_tool_calls: The most tool calls that the answer may hold. None sets no limit.
        forced_tools: The answer must call one of these, unless there are none.
        schema: The JSON schema of an answer that calls no tool.
        reasoning_effort: In OpenAI's words, from "none" up.
        template_kwargs: Further arguments of the chat template.
        wants_bare_answer: Whether a thought must be left out of the answer's text.
        overridden: The parameters that it sets, and that are not obeyed.
    """

    messages: Messages
    tools: list[Json]
    max_tool_calls: int | None
    forced_tools: list[Json]
    schema: Json | None
    reasoning_effort: str | None
    template_kwargs: Json
    wants_bare_answer: bool
    max_tokens: int | None
    stop: list[str]
    seed: int | None
    overridden: list[str]

    @property
    def restricting_parameter(self) -> str:
        """The parameter to blame if the answer cannot be restricted."""
        return "tool_choice" if self.forced_tools else "response_format"

    @property
    def setting(self) -> tuple[Any, ...]:
        """All but the messages that the chat template is given."""
        return self.tools, self.reasoning_effort, self.template_kwargs


class Answer(NamedTuple):
    """The policy's reply to a request."""

    id: str
    message: Message
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass
class Delivery:
    """One attempt of a client to get an answer.

    Attributes:
        is_retry: Whether the client says that an earlier attempt failed.
        is_lost: Whether it has hung up before it had read all of the answer.
    """

    is_retry: bool = False
    is_lost: bool = False

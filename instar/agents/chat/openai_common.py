"""What OpenAI's two APIs, Chat Completions and Responses, have in common."""

from http import HTTPStatus
from typing import Annotated, Any

from msgspec import Meta, Struct

from instar.agents.chat.calls import ApiError, TokenLogprob
from instar_protocol.messages import MAX_TOP_LOGPROBS

# Parameters that have no effect on what is sampled.
OPENAI_HINTS = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",  # a wish about style, which only OpenAI's own models know
}

TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class TextFormat(Struct, tag="text"):
    """Asks for an answer of any form."""


class ObjectFormat(Struct, tag="json_object"):
    """Asks for an answer that is any JSON object."""


def openai_error(error: ApiError) -> dict[str, Any]:
    """Returns an error's JSON body in OpenAI's form."""
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def openai_logprobs(tokens: list[TokenLogprob]) -> list[dict[str, Any]]:
    """Returns a reply's log-probs in OpenAI's form."""
    return [_logprob(token) | {"top_logprobs": [_logprob(other) for other in token.likeliest]} for token in tokens]


def _logprob(token: TokenLogprob) -> dict[str, Any]:
    return {"token": token.data.decode(errors="replace"), "bytes": list(token.data), "logprob": token.logprob}

"""What OpenAI's two APIs, Chat Completions and Responses, have in common."""

from http import HTTPStatus
from typing import Any

from instar.agents.chat.calls import ApiError

# Parameters that are ignored. None has an effect on what is sampled.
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
TOOL_CHOICES = ["auto", "none"]  # forcing a call would change the distribution that is sampled


def openai_error(error: ApiError) -> dict[str, Any]:
    """Returns an error's JSON body in OpenAI's form."""
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

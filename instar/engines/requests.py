"""What every engine decides about a request in the same way."""

from typing import Any

from instar_protocol.errors import InstarError
from instar_protocol.messages import Finish, Generate, Sampling


def check_request(request: Generate, vocabulary: int, max_length: int, setting: str, has_experts: bool) -> None:
    ids = request.token_ids
    if len(ids) <= request.sampled or request.sampled >= request.sampling.max_tokens:
        raise InstarError("a request needs context, and room for at least one more token")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InstarError(f"a request has token ids outside the model's vocabulary of {vocabulary}")
    if request.forced and (
        request.sampling != Sampling(len(request.forced))
        or not 0 <= min(request.forced) <= max(request.forced) < vocabulary
    ):
        raise InstarError("forced ids must be in the vocabulary, with max_tokens for just them and no other setting")
    if (length := len(ids) - request.sampled + request.sampling.max_tokens) > max_length:
        raise InstarError(f"a request may reach {length} tokens; {setting} is {max_length}")
    if request.experts_from is not None and not (has_experts and request.experts_from < len(ids)):
        raise InstarError("a request asks for expert ids that this engine cannot supply")


def finish_of(tokens: list[int], sampled: int, sampling: Sampling, tokenizer: Any) -> Finish | None:
    """Why a reply ends, if it does, when it is the last `sampled` of these tokens."""
    if tokens[-1] in sampling.stop_token_ids:
        return "stop_token"
    if sampling.stop:
        # A token holds at least one byte, so a stop string that has just ended lies within this tail.
        reach = min(sampled, max(len(stop.encode()) for stop in sampling.stop) + 1)
        tail = tokenizer.decode(tokens[-reach:], clean_up_tokenization_spaces=False)
        if any(stop in tail for stop in sampling.stop):
            return "stop_string"
    return "length" if sampled >= sampling.max_tokens else None

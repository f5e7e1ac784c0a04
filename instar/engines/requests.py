"""What every engine decides about a request in the same way."""

from typing import Any

import numpy as np

from instar_protocol.errors import InstarError
from instar_protocol.messages import SUPPORT_DTYPE, Finish, Generate, Sampling


def check_request(request: Generate, vocabulary: int, max_length: int, limit_name: str, has_experts: bool) -> None:
    """Raises InstarError unless an engine can serve the request. `limit_name` says what set `max_length`."""
    ids = request.token_ids
    context_length = len(ids) - request.sampled
    if context_length <= 0 or request.sampled >= request.sampling.max_tokens:
        raise InstarError("a request needs context, and room for at least one more token")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InstarError(f"a request has token ids outside the model's vocabulary of {vocabulary}")
    if request.sampling.constraint:
        raise InstarError("a request's constraint must have been turned into a grammar")
    if max(request.sampling.logit_bias, default=0) >= vocabulary:
        raise InstarError(f"logit_bias has token ids outside the model's vocabulary of {vocabulary}")
    if request.forced or request.forced_supports:
        _check_forced(request, vocabulary)
    longest = context_length + request.sampling.max_tokens
    if longest > max_length:
        raise InstarError(f"a request may reach {longest} tokens; {limit_name} is {max_length}")
    if request.experts_from is not None and not (has_experts and request.experts_from < len(ids)):
        raise InstarError("a request asks for expert ids that this engine cannot supply")


def _check_forced(request: Generate, vocabulary: int) -> None:
    sampling = request.sampling
    if (sampling.max_tokens, sampling.temperature, sampling.stop) != (len(request.forced), 1, []):
        raise InstarError("forced ids need max_tokens for just them, a temperature of 1 and no stop strings")
    if len(request.forced_supports) != (len(request.forced) if sampling.cuts else 0):
        raise InstarError("forced ids need a support each if their settings cut, and else none")
    in_supports = np.frombuffer(b"".join(request.forced_supports), SUPPORT_DTYPE)
    ids = np.concatenate([request.forced, in_supports])
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise InstarError("forced ids and their supports must be in the vocabulary")


def finish_of(tokens: list[int], sampled: int, sampling: Sampling, tokenizer: Any) -> Finish | None:
    """Returns why a reply ends, or None if it goes on. The reply is the last `sampled` of `tokens`."""
    if tokens[-1] in sampling.stop_token_ids:
        return "stop_token"
    if sampling.stop:
        # A token holds at least one byte, so a stop string that has just ended lies within this tail.
        longest_stop = max(len(stop.encode()) for stop in sampling.stop)
        tail_length = min(sampled, longest_stop + 1)
        tail = tokenizer.decode(tokens[-tail_length:], clean_up_tokenization_spaces=False)
        if any(stop in tail for stop in sampling.stop):
            return "stop_string"
    return "length" if sampled >= sampling.max_tokens else None

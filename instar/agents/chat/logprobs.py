"""Spells out a reply's tokens, for a client that asks for their log-probs."""

import functools

import llguidance

from instar.agents.chat.calls import Call, TokenLogprob
from instar.tokens.chat import ChatFormat
from instar_protocol.messages import Sampling, Tokens

_INCOMPLETE_CHARACTER = "\ufffd"


def reported_logprobs(call: Call, sampling: Sampling) -> int:
    """Returns for how many of the likeliest tokens the engine must report log-probs."""
    if call.logprobs and sampling.temperature == 0:
        return max(call.top_logprobs, 1)
    return call.top_logprobs


def token_logprobs(chat: ChatFormat, call: Call, sampling: Sampling, tokens: Tokens) -> list[TokenLogprob]:
    """Returns an entry for each sampled token."""
    bytes_of = functools.cache(functools.partial(_token_bytes, chat))
    entries = []
    for position, token in enumerate(tokens.token_ids):
        top = tokens.top_logprobs[position] if sampling.top_logprobs else []
        likeliest = [TokenLogprob(bytes_of(other), logprob) for other, logprob in top]
        # A greedy choice is certain, which tells a judge nothing. The likeliest tokens' are at temperature 1 then.
        logprob = likeliest[0].logprob if sampling.temperature == 0 else tokens.logprobs[position]
        entries.append(TokenLogprob(bytes_of(token), logprob, likeliest[: call.top_logprobs]))
    return entries


def _token_bytes(chat: ChatFormat, token: int) -> bytes:
    text = chat.decode_more([token])
    if _INCOMPLETE_CHARACTER in text:  # Transformers decodes only to whole characters
        return _vocabulary(chat).decode_bytes([token])
    return text.encode()


@functools.cache
def _vocabulary(chat: ChatFormat) -> llguidance.LLTokenizer:
    from llguidance.hf import from_tokenizer  # it imports Transformers, which `import instar` must not

    return from_tokenizer(chat.tokenizer)

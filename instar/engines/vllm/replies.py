"""Turns vLLM's outputs for one request into chunks of a reply."""

import math
from typing import Any

import msgspec
import numpy as np
from vllm.outputs import CompletionOutput

from instar.engines.requests import finish_of
from instar.engines.vllm.shaping import forced_logprob
from instar.sampling.grammar import GrammarState
from instar.sampling.supports import pack_support
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate, Tokens

_MASS_TOLERANCE = 1e-3


class ReplyReader:
    """Follows one reply, which may take several of vLLM's requests.

    Attributes:
        tokens: The context, and then what has been sampled.
    """

    def __init__(self, request: Generate, tokenizer: Any, grammar: GrammarState | None) -> None:
        """`grammar` is in the state in which the request starts."""
        self.tokens: list[int] = request.token_ids.tolist()
        self._request = request
        self._tokenizer = tokenizer
        self._grammar = grammar

    @property
    def sampled(self) -> int:
        """The length of the reply so far, including what an earlier attempt at the request sampled."""
        return self._request.sampled + len(self.tokens) - len(self._request.token_ids)

    def remainder(self) -> Generate:
        """Returns a request for the rest of the reply, once all experts so far have been sent."""
        request = self._request
        experts_from = None if request.experts_from is None else len(self.tokens) - 1
        token_ids = np.array(self.tokens, np.int32)
        return msgspec.structs.replace(request, token_ids=token_ids, sampled=self.sampled, experts_from=experts_from)

    def read(self, completion: CompletionOutput, version: int) -> Tokens:
        """Returns an output's tokens, stamped with `version`, up to where the reply ends."""
        chunk = Tokens(self._request.request_id, offset=self.sampled)
        flat: Any = completion.logprobs
        for index, token in enumerate(completion.token_ids):
            start = flat.start_indices[index]
            end = flat.end_indices[index]
            # The sampled token comes first. It comes again among the likeliest, unless vLLM has joined two outputs.
            candidates = dict(zip(flat.token_ids[start:end], flat.logprobs[start:end], strict=True))
            if not math.isfinite(candidates[token]):
                raise InstarError(f"the model's logits are not finite at version {version}")
            if self._grammar:
                self._grammar.add(token)
            self.tokens.append(token)
            chunk.token_ids.append(token)
            chunk.versions.append(version)
            self._add_logprobs(chunk, candidates[token], candidates)
            chunk.finish = finish_of(self.tokens, self.sampled, self._request.sampling, self._tokenizer)
            if chunk.finish:
                break
        return chunk

    def _add_logprobs(self, chunk: Tokens, own: float, candidates: dict[int, float]) -> None:
        sampling = self._request.sampling
        likeliest_ids = sorted(candidates, key=candidates.__getitem__, reverse=True)
        likeliest = [candidates[token] for token in likeliest_ids]
        if self._request.forced:
            chunk.logprobs.append(forced_logprob(likeliest))
            return
        chunk.logprobs.append(own if sampling.temperature else 0.0)  # a greedy choice is certain
        possible = len(likeliest) - likeliest.count(-math.inf)
        if sampling.cuts:
            mass = math.fsum(map(math.exp, likeliest[:possible]))
            if abs(mass - 1) > _MASS_TOLERANCE:
                raise InstarError(f"vLLM did not cut the distribution: a token's support has {mass:.3f} of it")
            chunk.supports.append(pack_support(likeliest_ids[:possible]))
        if sampling.top_logprobs:
            count = min(sampling.top_logprobs, possible)
            chunk.top_logprobs.append(list(zip(likeliest_ids[:count], likeliest[:count], strict=True)))

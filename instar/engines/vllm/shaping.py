"""Shapes logits inside vLLM's workers with Instar's own code, through vLLM's interface for logits processors.

vLLM's own settings would not do. Its grammars and penalties cannot start in mid-reply, where a request that has moved
must go on. Its top-k keeps ties, so a support would have no bound. And `return_sampling_mask` refuses every request
without top-k, and all logits processors.

Each of vLLM's two model runners has an interface of its own. Both call a processor before the temperature.
"""

import contextlib
import functools
from typing import Any

import msgspec
import torch
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.v1.sample import logits_processor as runner_v1
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.worker.gpu.sample.logits_processor import interface as runner_v2

from instar.sampling.cuts import logits_to_draw_from
from instar.sampling.draws import Draw, ReplyState
from instar.sampling.grammar import GrammarError, Grammars
from instar_protocol.codec import decode, encode
from instar_protocol.messages import Generate

_ARGUMENT = "instar"


def add_processor(vllm_config: Any) -> bool:
    """Adds the processor that fits the config's model runner. Returns False if none can, as with draft tokens."""
    if vllm_config.speculative_config:
        return False
    processor = ProcessorV2 if vllm_config.use_v2_model_runner else ProcessorV1
    model_config = vllm_config.model_config
    model_config.logits_processors = [*(model_config.logits_processors or ()), f"{__name__}:{processor.__name__}"]
    return True


def processor_arguments(request: Generate) -> dict[str, Any]:
    """Returns the `extra_args` that have the processor shape this request."""
    return {_ARGUMENT: encode(msgspec.structs.replace(request, images=[]))}


def forced_logprob(logprobs: list[float]) -> float:
    """Reads what `_force` has written, from the log-probs of the two likeliest tokens."""
    return min(logprobs[1] - logprobs[0] + 1, 0.0)


def _force(logits: torch.Tensor, token: int) -> None:
    """Makes `token` the likeliest of a row, with a runner-up whose distance tells the log-prob that `token` had.

    vLLM scores given tokens only without its processors, so a shaped reply is scored by greedy sampling instead.
    """
    logprob = logits.log_softmax(-1)[token]
    logits.fill_(-torch.inf)
    logits[token] = 0
    logits[token - 1] = logprob - 1


class _Reply:
    """One shaped request in a worker."""

    def __init__(self, params: SamplingParams, grammars: Grammars) -> None:
        request = decode((params.extra_args or {})[_ARGUMENT])
        assert isinstance(request, Generate)
        self.request = request
        self.state = ReplyState.of(request, grammars)  # the engine has done the same, so this cannot fail

    def draw_after(self, new_tokens: list[int]) -> Draw | None:
        """Returns the next draw, or None if the reply cannot go on. vLLM may run a step past a reply's end."""
        with contextlib.suppress(GrammarError):
            for token in new_tokens[: self.request.sampling.max_tokens - self.state.sampled]:
                self.state.add(token)
            if self.state.sampled < self.request.sampling.max_tokens:
                return self.state.next_draw()
        return None


class _Shaper:
    """What the processors of both runners do."""

    def __init__(self, vllm_config: Any) -> None:
        self._model_config = vllm_config.model_config

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(AutoTokenizer.from_pretrained(self._model_config.model), self._model_config.get_vocab_size())

    def reply_of(self, params: SamplingParams) -> _Reply | None:
        return _Reply(params, self._grammars) if _ARGUMENT in (params.extra_args or {}) else None

    def shape(self, logits: torch.Tensor, replies: dict[int, tuple[_Reply, list[int]]]) -> torch.Tensor:
        """`replies` has, by row of `logits`, the reply and the tokens that it has not seen yet."""
        draws: dict[int, Draw] = {}
        for row, (reply, new_tokens) in replies.items():
            if draw := reply.draw_after(new_tokens):
                draws[row] = draw
            elif stop_token_ids := reply.request.sampling.stop_token_ids:
                # An exception would end vLLM. So end the reply, which the engine then finds outside its grammar.
                logits[row] = -torch.inf
                logits[row, stop_token_ids[0]] = 0
        if draws:
            logits[list(draws)] = logits_to_draw_from(logits[list(draws)], list(draws.values()))
        for row in draws:
            reply, _ = replies[row]
            if reply.request.forced:
                _force(logits[row], reply.request.forced[reply.state.sampled])
        return logits


class ProcessorV1(runner_v1.LogitsProcessor):
    """For the first model runner, which is the one on CPUs. It tells a processor of each change to its batch."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._shaper = _Shaper(vllm_config)
        self._by_row: dict[int, tuple[_Reply, list[int]]] = {}  # with the list to which vLLM appends sampled tokens

    def is_argmax_invariant(self) -> bool:
        """Returns False, so that greedy requests are shaped too."""
        return False

    def update_state(self, batch_update: Any) -> None:
        """Follows requests as they join the batch, leave it and change rows."""

        def entry(params: SamplingParams, _: object, outputs: list[int]) -> tuple[_Reply, list[int]] | None:
            reply = self._shaper.reply_of(params)
            return (reply, outputs) if reply else None

        process_dict_updates(self._by_row, batch_update, entry)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """Shapes logits [requests, vocabulary] in place."""
        replies = {}
        for row, (reply, outputs) in self._by_row.items():
            replies[row] = reply, outputs[reply.state.sampled - reply.request.sampled :]
        return self._shaper.shape(logits, replies)


class ProcessorV2(runner_v2.LogitsProcessor):
    """For the second model runner, which is the default on GPUs. It keeps each request's tokens in a slot."""

    def __init__(self, vllm_config: Any, req_states: runner_v2.LogitsProcRequestState) -> None:
        self._shaper = _Shaper(vllm_config)
        self._token_ids = req_states.all_token_ids
        self._by_slot: dict[int, _Reply | None] = {}

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        """Gives a slot to a request, and returns whether that request is shaped."""
        self._by_slot[req_idx] = self._shaper.reply_of(sampling_params)
        return self._by_slot[req_idx] is not None

    def apply(self, logits: torch.Tensor, ctx: runner_v2.LogitsContext) -> torch.Tensor:
        """Shapes logits [requests, vocabulary] in place. With no shaped request, it does not wait for the GPU."""
        slots = ctx.idx_mapping_np.tolist()
        shaped = {row: reply for row, slot in enumerate(slots) if (reply := self._by_slot.get(slot))}
        if not shaped:
            return logits
        positions = ctx.pos.tolist()
        last_tokens = ctx.input_ids.tolist()
        replies = {}
        for row, reply in shaped.items():
            seen = reply.state.length
            if positions[row] > seen:  # the request was preempted, and has been read again
                replies[row] = reply, self._token_ids.gpu[slots[row], seen : positions[row] + 1].tolist()
            else:
                replies[row] = reply, [last_tokens[row]] if positions[row] == seen else []
        return self._shaper.shape(logits, replies)

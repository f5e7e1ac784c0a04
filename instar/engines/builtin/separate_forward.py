"""The slow way to run a step, for models with recurrent state or special attention, which cannot share prefixes."""

from typing import Any

import numpy as np
import torch

from instar.engines.builtin.sequence import Sequence
from instar.engines.interface import EngineStats
from instar.models.experts import Routing, compact

_CACHE_ARGUMENTS = ("past_key_values", "cache_params")  # under which Transformers' models return and take a cache


class SeparateForward:
    """Runs each request alone, on the model's own cache. It has the same methods as `SharedForward`."""

    def __init__(self, model: Any, routing: Routing | None, stats: EngineStats) -> None:
        self._model = model
        self._routing = routing
        self._routes: dict[Sequence, np.ndarray] = {}  # of the last step's inputs: [tokens, expert layers, top-k]
        self._stats = stats
        self._epoch = 0  # changes whenever the sequences' caches go out of date

    def __call__(self, sequences: list[Sequence]) -> tuple[list[Sequence], torch.Tensor]:
        """Runs one step. Returns the sequences, which can all sample now, and their logits [sequences, vocabulary]."""
        self._routes = {}
        logits = [self._forward(sequence) for sequence in sequences]
        return sequences, torch.stack(logits)

    def routes(self, sequence: Sequence, start: int) -> np.ndarray:
        """Returns the experts of the cached tokens from `start` on, which must have been inputs of the last step."""
        count = sequence.cached - start
        return self._routes[sequence][-count:]

    def forget(self, keep_running: bool) -> None:
        """Drops what the model has computed. With `keep_running`, running requests keep their caches."""
        if not keep_running:
            self._epoch += 1

    def _forward(self, sequence: Sequence) -> torch.Tensor:
        """Computes the tokens that are not in the sequence's cache, and returns the last one's logits [vocabulary]."""
        if sequence.epoch != self._epoch or not sequence.model_cache:
            sequence.cached = 0
            sequence.model_cache = {}
        input_ids = torch.tensor([sequence.tokens[sequence.cached :]], device=self._model.device)  # [1, new tokens]
        output = self._model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **sequence.model_cache)
        sequence.model_cache = {name: output[name] for name in _CACHE_ARGUMENTS if name in output}
        sequence.epoch = self._epoch
        sequence.cached = len(sequence.tokens)

        if self._routing and (used := self._routing.used()) is not None:
            self._routes[sequence] = compact(used.cpu().numpy(), self._routing.experts)
        self._stats.computed_tokens += input_ids.numel()
        return output.logits[0, -1]

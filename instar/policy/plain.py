"""A third party for engine and trainer: Transformers' own eager forward, on one sequence at a time.

It borrows the trainer's weights a layer at a time, so it needs room for one layer, the embeddings and the head.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from instar.models.experts import Routing
from instar.models.loading import eager_twin, layers_of, parameters_without_data
from instar.tokens.images import image_inputs
from instar.weights.naming import CheckpointForm
from instar.weights.shards import Piece
from instar.weights.table import WeightTable
from instar_protocol.messages import Segment, TensorSpec

Fetch = Callable[[list[TensorSpec]], Iterable[tuple[Piece, torch.Tensor]]]


class PlainModel:
    """It shares no attention, packing, head or loader code with either side."""

    def __init__(
        self, architecture: Any, tensors: list[TensorSpec], fetch: Fetch, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`architecture` is an instance of Transformers' class. `fetch` gives the values of some of the `tensors`."""
        with parameters_without_data():
            self._model = eager_twin(architecture, dtype)
        for module in self._model.modules():
            module._buffers.update({name: b.to(device) for name, b in module._buffers.items() if b is not None})
        self._table = WeightTable(self._model, CheckpointForm(self._model, {t.name: t.shape for t in tensors}))
        self._fetch = fetch
        self._device = device
        self._routing = Routing.of(self._model)

        by_source: dict[int, list[TensorSpec]] = {}
        for spec in tensors:
            by_source.setdefault(id(self._table.source(spec.name)), []).append(spec)
        for layer in layers_of(self._model):
            own = [spec for t in layer.state_dict(keep_vars=True).values() for spec in by_source.pop(id(t), [])]
            layer.forward = functools.partial(self._run_layer, own, layer.forward)
        self._outside_layers = [spec for specs in by_source.values() for spec in specs]

    @torch.no_grad()
    def logprobs(self, segments: list[Segment], processor: Any) -> list[torch.Tensor]:
        """Of each segment's sampled tokens, which must be its last."""
        with self._holding(self._outside_layers):
            return [self._score(segment, processor) for segment in segments]

    def _score(self, segment: Segment, processor: Any) -> torch.Tensor:
        token_ids = torch.tensor(segment.token_ids, dtype=torch.long, device=self._device)
        count = int(segment.loss_mask.sum())
        if self._routing and segment.experts is not None:  # or rounding would pick other experts here and there
            self._routing.force(torch.tensor(segment.experts.astype("int64"), device=self._device))
        input_ids = token_ids[None, :-1]
        images = image_inputs(processor, segment.images, input_ids) if segment.images else {}
        logits = self._model(input_ids=input_ids, **images, use_cache=False, logits_to_keep=count).logits[0, -count:]
        logprobs = (logits.float() / float(segment.temperatures[-1])).log_softmax(-1)
        return logprobs.gather(1, token_ids[-count:, None])[:, 0].cpu()

    def _run_layer(self, specs: list[TensorSpec], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._holding(specs):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _holding(self, specs: list[TensorSpec]) -> Iterator[None]:
        sources = {id(source): source for source in (self._table.source(spec.name) for spec in specs)}
        blank = [source for source in sources.values() if source.is_meta]
        for parameter in blank:
            _move_without_data(parameter, self._device)
        for piece, rows in self._fetch(specs):
            self._table.write(piece.spec.name, rows, piece.first_row)
        yield
        for parameter in blank:
            _move_without_data(parameter, torch.device("meta"))


def _move_without_data(parameter: torch.Tensor, device: torch.device) -> None:
    """It stays the same object, so ties hold and the table still finds it."""
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.empty_like(parameter, device=device), False))

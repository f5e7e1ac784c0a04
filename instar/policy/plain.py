"""Transformers' own eager forward pass, on one sequence at a time, to check both the engine and the trainer against.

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

# Gives the values of the listed tensors in pieces: where each piece belongs, and its rows.
Fetch = Callable[[list[TensorSpec]], Iterable[tuple[Piece, torch.Tensor]]]


class PlainModel:
    """A copy of the policy that shares no attention, packing, head or loader code with the engine or the trainer."""

    def __init__(
        self, architecture: Any, tensors: list[TensorSpec], fetch: Fetch, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Builds the model with no weights.

        Args:
            architecture: an instance of Transformers' class of the model.
            tensors: all of the model's tensors, in the form of its checkpoint.
            fetch: gives the values of some of those tensors, whenever they are needed.
            dtype: what to compute in.
            device: where to compute.
        """
        with parameters_without_data():
            self._model = eager_twin(architecture, dtype)
        _move_buffers(self._model, device)
        shapes = {spec.name: spec.shape for spec in tensors}
        self._table = WeightTable(self._model, CheckpointForm(self._model, shapes))
        self._fetch = fetch
        self._device = device
        self._routing = Routing.of(self._model)

        # Several of the checkpoint's tensors may go into one tensor of the model, as experts' weights do.
        specs_by_source: dict[int, list[TensorSpec]] = {}
        for spec in tensors:
            source = self._table.source(spec.name)
            specs_by_source.setdefault(id(source), []).append(spec)
        for layer in layers_of(self._model):
            layer_specs = []
            for source in layer.state_dict(keep_vars=True).values():
                layer_specs += specs_by_source.pop(id(source), [])
            layer.forward = functools.partial(self._run_layer, layer_specs, layer.forward)
        self._specs_outside_layers = [spec for specs in specs_by_source.values() for spec in specs]

    @torch.no_grad()
    def logprobs(self, segments: list[Segment], processor: Any) -> list[torch.Tensor]:
        """Returns, for each segment, the log-probs [tokens] of its sampled tokens. Those must be its last tokens."""
        with self._borrowed_weights(self._specs_outside_layers):
            return [self._score(segment, processor) for segment in segments]

    def _score(self, segment: Segment, processor: Any) -> torch.Tensor:
        token_ids = torch.tensor(segment.token_ids, dtype=torch.long, device=self._device)
        sampled = int(segment.loss_mask.sum())
        if self._routing and segment.experts is not None:
            # Without replay, rounding would pick other experts here and there.
            self._routing.force(torch.tensor(segment.experts.astype("int64"), device=self._device))
        input_ids = token_ids[None, :-1]
        images = image_inputs(processor, segment.images, input_ids) if segment.images else {}
        output = self._model(input_ids=input_ids, **images, use_cache=False, logits_to_keep=sampled)
        logits = output.logits[0, -sampled:]  # [tokens, vocabulary]
        temperature = float(segment.temperatures[-1])
        logprobs = (logits.float() / temperature).log_softmax(-1)
        return logprobs.gather(1, token_ids[-sampled:, None])[:, 0].cpu()

    def _run_layer(self, specs: list[TensorSpec], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._borrowed_weights(specs):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _borrowed_weights(self, specs: list[TensorSpec]) -> Iterator[None]:
        """Gives these tensors memory and the trainer's values, and frees the memory after the block."""
        sources = [self._table.source(spec.name) for spec in specs]
        blank_by_id = {id(source): source for source in sources if source.is_meta}
        for parameter in blank_by_id.values():
            _move_without_data(parameter, self._device)
        for piece, rows in self._fetch(specs):
            self._table.write(piece.spec.name, rows, piece.first_row)
        yield
        for parameter in blank_by_id.values():
            _move_without_data(parameter, torch.device("meta"))


def _move_buffers(model: torch.nn.Module, device: torch.device) -> None:
    for module in model.modules():
        moved = {name: buffer.to(device) for name, buffer in module._buffers.items() if buffer is not None}
        module._buffers.update(moved)


def _move_without_data(parameter: torch.Tensor, device: torch.device) -> None:
    """The parameter stays the same object, so tied weights stay tied and the weight table still finds it."""
    empty = torch.nn.Parameter(torch.empty_like(parameter, device=device), requires_grad=False)
    torch.utils.swap_tensors(parameter, empty)

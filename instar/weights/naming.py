"""The names and shapes under which a checkpoint stores a model's tensors.

One model can be stored in several forms: with experts fused or apart, transposed or not, and under older or newer
names. vLLM reads only some of them. So pushes and saved models keep the form that the model was loaded from.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from instar.models.loading import eager_twin

NamedTensors = Iterable[tuple[str, torch.Tensor]]
# From a tensor in memory and its name there, to the checkpoint's tensors that are views of it.
ToCheckpoint = Callable[[str, torch.Tensor], NamedTensors]


class CheckpointForm:
    """A `ToCheckpoint` that follows the stored shapes where it can, and else the library's own way of saving."""

    def __init__(
        self, model: Any, stored: Mapping[str, list[int]] | None = None, adapter: ToCheckpoint | None = None
    ) -> None:
        """`model` is a Transformers model, and `stored` has the shapes in its files, from `stored_shapes`.

        `adapter` converts the tensors of another library's implementation of that model.
        """
        with torch.device("meta"):  # so that names depend on the architecture, and not on how a rank loaded the model
            self._twin = eager_twin(model)
        self._stored = stored or {}
        self._convert = adapter or self._as_transformers_saves
        mapping = get_model_conversion_mapping(self._twin)
        self._renamings = [step for step in mapping if isinstance(step, WeightRenaming)]
        self._in_memory = self._twin.state_dict().keys()

    def __call__(self, name: str, tensor: torch.Tensor) -> NamedTensors:
        """Returns the checkpoint's tensors for one tensor in memory, in the first form that the stored files have."""
        converted = list(self._convert(name, tensor))
        if not self._stored:
            return converted
        if matched := self._match(converted):
            return matched
        if matched := self._match([(name, tensor)]):
            return matched
        # An adapter may give Transformers' in-memory form, which is one more conversion away from the files.
        converted_twice: list[tuple[str, torch.Tensor]] = []
        for converted_name, view in converted:
            converted_twice += self._as_transformers_saves(converted_name, view)
        return self._match(converted_twice) or converted

    def _match(self, views: NamedTensors) -> NamedTensors | None:
        """Returns the same views under the stored names, or None unless every one of them is stored."""
        matched = []
        for name, view in views:
            key = name if name in self._stored else self._stored_keys.get(self._plain_name(name), "")
            shape = self._stored.get(key)
            if shape == list(view.shape):
                matched.append((key, view))
            elif view.ndim == 3 and shape == list(view.mT.shape):  # fused experts may be stored transposed
                matched.append((key, view.mT))
            else:
                return None
        return matched

    @functools.cached_property
    def _stored_keys(self) -> dict[str, str]:
        """The stored tensors' names, by their plain names."""
        return {self._plain_name(key): key for key in self._stored}

    def _plain_name(self, name: str) -> str:
        """Returns one spelling for all the names that Transformers would load into the same place."""
        if name not in self._in_memory:
            name, _ = rename_source_key(name, self._renamings, [])
        return name.removeprefix(f"{self._twin.base_model_prefix}.")

    def _as_transformers_saves(self, name: str, tensor: torch.Tensor) -> NamedTensors:
        return revert_weight_conversion(self._twin, {name: tensor}).items()

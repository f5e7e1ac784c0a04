"""Loads pushes into one rank's vLLM model through that model's own loader, and proves each."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import get_model_loader

from instar.engines.vllm.layouts import loadable, loaded_parameters
from instar.engines.vllm.tracing import LoadTrace, Write
from instar.weights.proof import ReadBack, WrongWeights, checksum, some_of
from instar_protocol.messages import TensorSpec

log = logging.getLogger("instar.engine")
NamedTensors = Iterable[tuple[str, torch.Tensor]]

# Vectors travel in float32, since some models hold them so. vLLM would warn of each one that it rounds, at each push.
logging.getLogger("vllm.model_executor.models.utils").addFilter(lambda record: "with dtype" not in str(record.msg))


class Reloader:
    """A rehearsal learns where the loader puts each tensor. After each push, those places are read back."""

    def __init__(self, model: Any, vllm_config: Any, device: torch.device) -> None:
        self._model = model
        self._config = vllm_config
        self._device = device
        self._copies: dict[str, list[Write]] = defaultdict(list)  # by the name of the pushed tensor
        self._computed: list[Write] = []  # whose values are no copy of pushed ones, such as -exp(A_log)

    @torch.no_grad()
    def rehearse(self, tensors: list[TensorSpec]) -> Counter[str]:
        """Spoils the weights with a push of noise, and requires the model's files to restore their every bit.

        Returns how many of each tensor's values this rank uses.
        """
        from_disk = self._checksums()
        used = self._trace_a_push(tensors)
        spoiled = self._checksums()
        derived = dict(self._model.named_parameters()).keys() - loaded_parameters(self._model)
        if stale := sorted(name for name in derived & from_disk.keys() if spoiled[name] == from_disk[name]):
            raise WrongWeights(f"a push would not reach {some_of(stale)}")

        loader = get_model_loader(self._config.load_config)
        if not hasattr(loader, "get_all_weights"):
            log.warning(
                "with load_format=%s, a push is not checked against vLLM's own load", loader.load_config.load_format
            )
            return used
        with loadable(self._model, self._config.model_config.dtype):
            self._model.load_weights(loader.get_all_weights(self._config.model_config, self._model))
        if changed := [name for name, bits in self._checksums().items() if bits != from_disk.get(name)]:
            raise WrongWeights(
                f"a push of the model's own files gives other bits than loading them: {some_of(changed)}"
            )
        return used

    @torch.no_grad()
    def load(self, tensors: NamedTensors) -> None:
        """Loads a push. Raises WrongWeights, naming the tensor, unless the model then has exactly these values."""
        read_back = ReadBack()
        missing = set(self._copies)
        with loadable(self._model, self._config.model_config.dtype):
            targets = self._tensors()
            computed = [(write.target, write.view.cut(targets[write.target])) for write in self._computed]
            for _, part in computed:
                part.fill_(torch.nan)

            def noted() -> Iterator[tuple[str, torch.Tensor]]:
                for name, tensor in tensors:
                    missing.discard(name)
                    _expect(read_back, self._copies.get(name, []), tensor, targets)  # before a loader can change it
                    yield name, tensor

            self._model.load_weights(noted())
            if unwritten := sorted(missing) + [name for name, part in computed if part.isnan().any()]:
                raise WrongWeights(f"the push did not write {some_of(unwritten)}")
            read_back.verify()

    def _trace_a_push(self, tensors: list[TensorSpec]) -> Counter[str]:
        """Loads noise and records where it goes. Returns how many of each tensor's values this rank uses."""
        with loadable(self._model, self._config.model_config.dtype):
            targets = self._tensors()
            with LoadTrace(targets) as trace:
                self._model.load_weights(trace.watch(self._noise(tensors)))
            written = {write.target for write in trace.writes}
            if unwritten := sorted(loaded_parameters(self._model) & targets.keys() - written):
                raise WrongWeights(f"a push would not write {some_of(unwritten)}")
            self._sort_writes(trace.writes, tensors, targets)
        used = Counter[str]()
        for spec in tensors:
            if copies := self._copies.get(spec.name):
                used[spec.name] = sum(math.prod(write.view.shape) for write in copies)
            elif spec.name in trace.read:  # to compute other values from it
                used[spec.name] = math.prod(spec.shape)
        return used

    def _sort_writes(self, writes: list[Write], tensors: list[TensorSpec], targets: dict[str, torch.Tensor]) -> None:
        """Sorts the writes into copies and computed values.

        A write counts as a copy only if its values are still there, since a loader may go on to convert them.
        """
        candidates = defaultdict(list)
        for write in writes:
            candidates[write.origin.name if write.origin else None].append(write)
        self._computed = candidates[None]
        for name, tensor in self._noise(tensors):
            for write in candidates[name]:
                read_back = ReadBack()
                _expect(read_back, [write], tensor, targets)
                if all(read_back.matches()):
                    self._copies[name].append(write)
                else:
                    self._computed.append(write)
        self._computed = [write for write in self._computed if targets[write.target].is_floating_point()]

    def _noise(self, tensors: list[TensorSpec]) -> NamedTensors:
        """Yields these tensors with random values, the same at each call."""
        generator = torch.Generator(self._device).manual_seed(0)
        for spec in tensors:
            values = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self._device)
            if values.is_floating_point():
                values.uniform_(-1, 1, generator=generator)
            else:
                values.zero_()
            yield spec.name, values

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Returns all parameters and buffers. Tied tensors appear under each name, so that a broken tie shows."""
        named = (*self._model.named_parameters(remove_duplicate=False), *self._model.named_buffers())
        return {name: tensor.data for name, tensor in named if tensor.numel() and not tensor.is_meta}

    def _checksums(self) -> dict[str, int]:
        return {name: int(checksum(tensor)) for name, tensor in self._tensors().items()}


def _expect(read_back: ReadBack, copies: list[Write], pushed: torch.Tensor, targets: dict[str, torch.Tensor]) -> None:
    """Tells `read_back` what each place should hold that the loader copies a part of `pushed` to."""
    seen = set()
    for write in copies:
        assert write.origin is not None
        target = write.view.cut(targets[write.target])
        place = (target.data_ptr(), write.view)
        if place not in seen:  # tied tensors are read once
            seen.add(place)
            read_back.expect(f"{write.origin.name} (in {write.target})", write.origin.cut(pushed), target)

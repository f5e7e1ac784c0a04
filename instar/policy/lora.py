"""Low-rank adapters, through peft. An engine merges them into its weights as it loads a push."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from instar.models.experts import expert_blocks, router_of
from instar.weights.table import adapted_layers, local_shard
from instar_protocol.errors import InstarError
from instar_protocol.seeds import derive_seed

ADAPTER = "default"  # peft's name for a model's only adapter


@dataclass(frozen=True)
class Lora:
    """LoRA's settings. An adapted layer computes with the weight W + (alpha / rank) * B @ A, and only A and B train.

    Attributes:
        rank: the inner size of B @ A.
        alpha: scales the adapters' effect.
        targets: the linear layers to adapt, by the ends of their names, such as "q_proj". By default, all those of the
            language model. The output head and the routers of experts are never adapted.
    """

    rank: int = 16
    alpha: int = 32
    targets: Sequence[str] = ()


def add_adapters(model: Any, lora: Lora) -> None:
    """Adds adapters to the model and freezes everything else. Their values are set by `initialize_adapters`."""
    import peft  # takes seconds

    names = _layers_to_adapt(model, lora.targets)
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=names)
    peft.inject_adapter_in_model(settings, model)
    model.eval()
    if set(adapted_layers(model)) != set(names):  # a push would leave the other adapters out
        raise InstarError(f"peft adapts other parts of {type(model).__name__} than its linear layers")


def _layers_to_adapt(model: Any, targets: Sequence[str]) -> list[str]:
    """Returns the full names of the linear layers that `targets` stands for."""
    scope = model if targets else model.get_decoder()  # only a named target can lie in a vision tower
    routers = {router_of(block) for block in expert_blocks(model).values()}
    candidates = set(scope.modules()) - routers - {model.get_output_embeddings()}
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and module in candidates]

    for target in targets:
        if not any(name.endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise InstarError(f"LoRA cannot adapt {target!r}: the model's linear layers are {known}")
    if targets:
        endings = tuple(f".{target}" for target in targets)
        names = [name for name in names if name.endswith(endings)]
    if not names:
        raise InstarError(f"LoRA finds no linear layer in {type(model).__name__}")
    return names


def initialize_adapters(model: Any) -> None:
    """Sets each A at random and each B to 0, as peft does, but to the same values on any number of ranks."""
    for name, layer in adapted_layers(model).items():
        matrix_a = layer.lora_A[ADAPTER].weight  # [rank, inputs]
        generator = torch.Generator().manual_seed(derive_seed(name, torch.initial_seed()))
        uniform = 2 * torch.rand(matrix_a.shape, generator=generator) - 1
        values = uniform / math.sqrt(matrix_a.shape[1])
        shard_a, offsets = local_shard(matrix_a)
        first_row = offsets[0]
        shard_a.copy_(values[first_row : first_row + len(shard_a)])

        shard_b, _ = local_shard(layer.lora_B[ADAPTER].weight)
        shard_b.zero_()


def adapter_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Returns each adapter's A and B by name. A model without LoRA has none."""
    tensors = {}
    for name, layer in adapted_layers(model).items():
        tensors[f"{name}.lora_A.weight"] = layer.lora_A[ADAPTER].weight
        tensors[f"{name}.lora_B.weight"] = layer.lora_B[ADAPTER].weight
    return tensors


@contextlib.contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Makes the model compute as its base model does, within the block.

    This sets the adapters' scale to 0. peft's own switch would also freeze them, without FSDP's knowing.
    """
    layers = adapted_layers(model).values()
    if not layers:
        raise InstarError("only a policy with LoRA still holds its base model")
    try:
        for layer in layers:
            layer.set_scale(ADAPTER, 0.0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1.0)

"""Low-rank adapters, through peft. Engines never see them: a push carries the merged weights."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from instar.models.experts import expert_blocks, router_of
from instar.weights import ranks
from instar.weights.table import adapted_layers, local_shard, whole
from instar_protocol.errors import InstarError
from instar_protocol.seeds import derive_seed


@dataclass(frozen=True)
class Lora:
    rank: int = 16
    alpha: int = 32
    targets: Sequence[str] = ()  # ends of linear layers' names; by default all of the language model's


def add_adapters(model: Any, lora: Lora) -> None:
    """Freezes everything else. The adapters hold no values until `start_adapters`."""
    import peft  # takes seconds

    spared = {model.get_output_embeddings(), *map(router_of, expert_blocks(model).values())}
    within = set((model if lora.targets else model.get_decoder()).modules()) - spared
    linear = [name for name, m in model.named_modules() if type(m) is torch.nn.Linear and m in within]
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise InstarError(f"LoRA cannot adapt {target!r}: the model's linear layers are {known}")
    chosen = [name for name in linear if name.endswith(tuple(f".{t}" for t in lora.targets) or "")]
    if not chosen:
        raise InstarError(f"LoRA finds no linear layer in {type(model).__name__}")
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=chosen)
    peft.inject_adapter_in_model(settings, model)
    model.eval()
    if set(adapted_layers(model)) != set(chosen):  # a push would leave the others out
        raise InstarError(f"peft adapts other parts of {type(model).__name__} than its linear layers")


def start_adapters(model: Any) -> None:
    """As peft does, but the same on any number of ranks."""
    for name, layer in adapted_layers(model).items():
        down = layer.lora_A["default"].weight
        generator = torch.Generator().manual_seed(derive_seed(name, torch.initial_seed()))
        values = (2 * torch.rand(down.shape, generator=generator) - 1) / math.sqrt(down.shape[1])
        shard, offset = local_shard(down)
        shard.copy_(values[offset[0] : offset[0] + len(shard)])
        local_shard(layer.lora_B["default"].weight)[0].zero_()


def adapter_tensors(model: Any) -> dict[str, torch.Tensor]:
    return {
        f"{name}.{half}.weight": getattr(layer, half)["default"].weight
        for name, layer in adapted_layers(model).items()
        for half in ("lora_A", "lora_B")
    }


@contextlib.contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """By their scale, since peft's own switch also freezes them, behind FSDP's back."""
    layers = adapted_layers(model).values()
    if not layers:
        raise InstarError("only a policy with LoRA still holds its base model")
    try:
        for layer in layers:
            layer.set_scale("default", 0.0)
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1.0)


def save_adapters(model: Any, folder: Path) -> None:
    """In the form that `peft.PeftModel.from_pretrained` reads. Every rank must call."""
    tensors = {f"base_model.model.{name}": whole(t).cpu() for name, t in adapter_tensors(model).items()}
    if tensors and ranks.rank() == 0:
        model.peft_config["default"].save_pretrained(folder)
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

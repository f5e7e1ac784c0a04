"""The model under a policy, as Transformers loads it and FSDP2 shards it."""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from instar.models.experts import Routing
from instar.models.linear import speed_up_linear_layers
from instar.models.loading import attention_windows, avoid_cudnn_attention, blank_model, layers_of, load_model
from instar.policy.lora import Lora, add_adapters, start_adapters
from instar.policy.tree_masks import BACKEND
from instar.weights import ranks
from instar.weights.files import read_weights, stored_shapes
from instar.weights.naming import CheckpointForm, ToCheckpoint
from instar.weights.table import WeightTable, whole
from instar_protocol.errors import InstarError

# It warns against changing the whole model's output in place, which we never do. Layers' warnings still show.
warnings.filterwarnings("ignore", r".*\(\w+For\w+\) returned a view tensor")


class Backbone:
    """All that differs between loaders. AutoModel's is a subclass; everything above the two is shared."""

    native = False  # whether the model is AutoModel's own implementation

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        architecture: Any = None,
        adapter: ToCheckpoint | None = None,
    ) -> None:
        """For another library's implementation, `architecture` is Transformers' and `adapter` converts to that."""
        avoid_cudnn_attention(device)
        self.model = model.eval()
        self.dtype = dtype
        self.device = device
        self.architecture = model if architecture is None else architecture
        stored = stored_shapes(self.architecture.config.name_or_path)
        self.weights = WeightTable(model, CheckpointForm(self.architecture, stored, adapter))
        self.data_rank, self.data_ranks = ranks.rank(), ranks.count()  # among those that get different parts
        self.needs_finishing = False  # whether gradients are wrong until clip_gradients has run
        self._sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]

    def windows(self) -> dict[str, int | None] | None:
        """As `attention_windows`: None rules out prefix trees."""
        takes_masks = self.model.config._attn_implementation in ("sdpa", BACKEND)
        return attention_windows(self.model) if takes_masks else None

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """FSDP casts the weights as it gathers them. Without it, each operation casts its own."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32 and not self._sharded)

    def forward(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The last hidden states, and the model's own logits for the last position alone."""
        with self.precision():
            output = self.model(**inputs, use_cache=False, logits_to_keep=1, output_hidden_states=True)
        if not torch.is_grad_enabled():
            self.release()
        states = output.hidden_states
        return states if isinstance(states, torch.Tensor) else states[-1], output.logits

    def hidden_states(self, inputs: dict[str, Any], routing: Routing | None) -> torch.Tensor:
        hidden, _ = self.forward(inputs)
        if routing:
            routing.verify()
            if hidden.requires_grad:  # recomputed layers must route as now, whatever is forwarded in between
                hidden.register_hook(functools.partial(_force_again, routing, routing.forced))
        return hidden

    def from_each_data_rank(self, value: Any) -> list[Any]:
        """Ranks that share their parts, under tensor or context parallelism, count once."""
        return list(dict(ranks.gather((self.data_rank, value))).values())

    def release(self) -> None:
        """FSDP keeps some weights gathered until a backward pass. They would go stale if none came."""
        for module in self._sharded:
            module.reshard()

    def clip_gradients(self, parameters: list[torch.nn.Parameter], max_norm: float) -> float:
        norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        return float(whole(norm))


def _force_again(routing: Routing, experts: torch.Tensor | None, _: torch.Tensor) -> None:
    routing.forced = experts


def load_backbone(name: str, dtype: torch.dtype, device: torch.device, recompute: bool, lora: Lora | None) -> Backbone:
    if not ranks.joined():
        # Under LoRA it goes to the GPU only once its frozen weights have shrunk.
        model = load_model(name, torch.float32, torch.device("cpu") if lora else device)
        return wrap_backbone(model, dtype, recompute, lora, device)
    # The model starts with no data and is sharded first, so that no rank ever holds all of it.
    model = blank_model(name)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    _prepare(model, dtype, device, recompute, lora)
    model.to_empty(device=device)
    for key, buffer in buffers.items():
        model.get_buffer(key).copy_(buffer)
    read_weights(model, name)
    start_adapters(model)
    return Backbone(model, dtype, device)


def wrap_backbone(
    model: Any, dtype: torch.dtype, recompute: bool, lora: Lora | None, device: torch.device | None = None
) -> Backbone:
    """Takes over a model that has its weights. By default it stays on its device."""
    device = device or model.device
    model.config.architectures = model.config.architectures or [type(model).__name__]
    _prepare(model.float(), dtype, device, recompute, lora)
    if lora:
        start_adapters(model)
    if not ranks.joined():
        _shrink_frozen_matrices(model, dtype)
        model.to(device)
    return Backbone(model, dtype, device)


def _shrink_frozen_matrices(model: Any, dtype: torch.dtype) -> None:
    """Float32 is for small updates. A matrix that gets none can be held as it is computed with, if no bit is lost."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.ndim > 1 and parameter.is_floating_point():
            rounded = parameter.data.to(dtype)
            if torch.equal(rounded.float(), parameter.data):
                parameter.data = rounded


def recompute_layers(layers: list[torch.nn.Module]) -> None:
    """Activation checkpointing. Transformers' own needs training mode, which would turn dropout on."""
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, layer.forward)


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _prepare(model: Any, dtype: torch.dtype, device: torch.device, recompute: bool, lora: Lora | None) -> None:
    layers = layers_of(model)
    speed_up_linear_layers(model, device)
    if lora:
        add_adapters(model, lora)
    if recompute:
        recompute_layers(layers)
    if ranks.joined():
        if device.type == "cpu" and torch.distributed.get_backend() == "nccl":
            raise InstarError('to train on CPU ranks, hide the GPUs: CUDA_VISIBLE_DEVICES=""')
        mesh = init_device_mesh(device.type, (ranks.count(),))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, mp_policy=precision)

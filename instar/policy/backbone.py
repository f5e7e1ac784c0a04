"""The model under a policy, as Transformers loads it and FSDP2 shards it."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from instar.models.adapters import adapter_base
from instar.models.experts import Routing
from instar.models.linear import speed_up_linear_layers
from instar.models.loading import (
    attention_windows,
    avoid_cudnn_attention,
    blank_model,
    layers_of,
    load_merged,
    load_model,
)
from instar.models.merging import Factors
from instar.models.settings import load_generation_config
from instar.policy import tree_masks
from instar.policy.lora import Lora, add_adapters, initialize_adapters
from instar.weights import ranks
from instar.weights.files import checkpoint_table, read_weights, stored_shapes
from instar.weights.naming import CheckpointForm, ToCheckpoint
from instar.weights.shards import plan_buckets
from instar.weights.table import WeightTable, whole
from instar_protocol.errors import InstarError

# FSDP warns against changing the whole model's output in place, which Instar never does. Layers' warnings still show.
warnings.filterwarnings("ignore", r".*\(\w+For\w+\) returned a view tensor")


class BackboneOutput(NamedTuple):
    """The result of the model's forward pass."""

    hidden: torch.Tensor  # [rows, length, hidden size], the input of the output head
    last_logits: torch.Tensor  # [rows, 1, vocabulary], the model's own logits for the last position alone


class Backbone:
    """A loaded model, with all that differs between loaders. This class is for Transformers; AutoModel has a subclass.

    Attributes:
        model: the torch module, always in eval mode.
        dtype: what the model computes in.
        architecture: the model as an instance of Transformers' class. That is `model` itself, unless `native` is set.
        weights: the model's tensors, under the names that its checkpoint has.
        native: whether `model` is AutoModel's own implementation.
        data_rank: this process's number among the data-parallel ranks, which get different micro-batches.
        data_ranks: how many data-parallel ranks there are.
        needs_finishing: whether gradients are wrong until `clip_gradients` has run.
        splits_sequences: whether a rank computes only a slice of each sequence.
        merged_factors: on rank 0, what an adapter that the model was loaded with has added to each layer. None on all
            ranks if that adapter is not plain LoRA.
    """

    native = False

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        architecture: Any = None,
        adapter: ToCheckpoint | None = None,
    ) -> None:
        """If `model` is another library's implementation, `adapter` converts its tensors to those of `architecture`."""
        avoid_cudnn_attention(device)
        self.model = model.eval()
        self.dtype = dtype
        self.device = device
        self.architecture = model if architecture is None else architecture
        stored = stored_shapes(self.architecture.config.name_or_path)
        self.weights = WeightTable(model, CheckpointForm(self.architecture, stored, adapter))
        self.data_rank = ranks.rank()
        self.data_ranks = ranks.count()
        self.needs_finishing = False
        self.splits_sequences = False
        self.merged_factors: dict[str, Factors] | None = {}
        self._fsdp_modules = [module for module in model.modules() if isinstance(module, FSDPModule)]

    def windows(self) -> dict[str, int | None] | None:
        """Returns how far back each kind of layer sees, or None if the model cannot run as a prefix tree."""
        takes_masks = self.model.config._attn_implementation in ("sdpa", tree_masks.BACKEND)
        return attention_windows(self.model) if takes_masks else None

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which the model computes in `dtype`.

        FSDP casts the weights as it gathers them. Without FSDP, autocast makes each operation cast its own.
        """
        needs_autocast = self.dtype != torch.float32 and not self._fsdp_modules
        return torch.autocast(self.device.type, self.dtype, enabled=needs_autocast)

    def forward(self, inputs: dict[str, Any]) -> BackboneOutput:
        """Runs the model on these keyword arguments."""
        with self.precision():
            output = self.model(**inputs, use_cache=False, logits_to_keep=1, output_hidden_states=True)
        if not torch.is_grad_enabled():
            self.release()
        states = output.hidden_states  # of every layer, or from some implementations of the last alone
        hidden = states if isinstance(states, torch.Tensor) else states[-1]
        return BackboneOutput(hidden, output.logits)

    def hidden_states(self, inputs: dict[str, Any], routing: Routing | None) -> torch.Tensor:
        """Returns the last hidden states [rows, length, hidden size], and checks that any forced experts were used."""
        hidden = self.forward(inputs).hidden
        if routing:
            routing.verify()
            if hidden.requires_grad:
                # Layers that the backward pass recomputes must route as now, whatever is forwarded in between.
                hidden.register_hook(functools.partial(_force_again, routing, routing.forced))
        return hidden

    def from_each_data_rank(self, value: Any) -> list[Any]:
        """Gathers a value from the ranks. Ranks that share their micro-batches count once.

        Ranks share micro-batches under tensor or context parallelism.
        """
        by_data_rank = dict(ranks.gather((self.data_rank, value)))
        return list(by_data_rank.values())

    def release(self) -> None:
        """Frees the weights that FSDP keeps gathered for a backward pass. They would go stale if none came."""
        for module in self._fsdp_modules:
            module.reshard()

    def clip_gradients(self, parameters: list[torch.nn.Parameter], max_norm: float) -> float:
        """Scales the gradients down to `max_norm`, and returns the norm that they had, over all ranks."""
        norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        return float(whole(norm))


def _force_again(routing: Routing, experts: torch.Tensor | None, _gradient: torch.Tensor) -> None:
    routing.forced = experts


def load_backbone(
    name: str, dtype: torch.dtype, device: torch.device, activation_checkpointing: bool, lora: Lora | None
) -> Backbone:
    """Loads a model from a hub id or a folder. If there is a process group, the model is sharded over its ranks."""
    base = adapter_base(name)
    if base and not ranks.joined():
        model, factors = load_merged(name)
        backbone = wrap_backbone(model, dtype, activation_checkpointing, lora, device)
        backbone.merged_factors = factors
        return backbone
    if not ranks.joined():
        # Under LoRA the model goes to the GPU only once its frozen weights have shrunk.
        model = load_model(name, torch.float32, torch.device("cpu") if lora else device)
        return wrap_backbone(model, dtype, activation_checkpointing, lora, device)

    # The model starts with no data and is sharded first, so that no rank ever holds all of it.
    model = blank_model(name)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    _prepare_for_training(model, dtype, device, activation_checkpointing, lora)
    model.to_empty(device=device)  # this also wipes the buffers
    for key, buffer in buffers.items():
        model.get_buffer(key).copy_(buffer)
    read_weights(model, base or name)
    initialize_adapters(model)
    backbone = Backbone(model, dtype, device)
    if base:
        merge_on_rank_0(backbone, name)
    return backbone


def merge_on_rank_0(backbone: Backbone, adapter: str) -> None:
    """Merges an adapter into a backbone that has its base model's weights. Every rank must call this.

    peft merges into a whole model, so rank 0 holds one in host memory, and sends the result to the other ranks.
    """
    merged_weights = None
    factors = None
    problem = ""
    if ranks.rank() == 0:
        try:
            model, factors = load_merged(adapter)
            merged_weights = checkpoint_table(model)
        except InstarError as error:
            problem = str(error)
    problem, is_plain = ranks.broadcast((problem, factors is not None))
    if problem:
        raise InstarError(problem)

    for pieces in plan_buckets(backbone.weights.specs()):
        for piece in pieces:
            rows = ranks.broadcast(merged_weights.view(piece).clone() if merged_weights else None)
            backbone.weights.write(piece.spec.name, rows, piece.first_row)
    backbone.merged_factors = (factors or {}) if is_plain else None
    if generation_config := load_generation_config(adapter):
        backbone.model.generation_config = generation_config


def wrap_backbone(
    model: Any,
    dtype: torch.dtype,
    activation_checkpointing: bool,
    lora: Lora | None,
    device: torch.device | None = None,
) -> Backbone:
    """Takes over a model that has its weights. By default the model stays on its device."""
    if device is None:
        device = model.device
    if not model.config.architectures:
        model.config.architectures = [type(model).__name__]
    _prepare_for_training(model.float(), dtype, device, activation_checkpointing, lora)
    if lora:
        initialize_adapters(model)
    if not ranks.joined():
        _shrink_frozen_matrices(model, dtype)
        model.to(device)
    return Backbone(model, dtype, device)


def checkpoint_activations(layers: list[torch.nn.Module]) -> None:
    """Makes the backward pass compute these layers again, so that their activations need not be kept.

    Transformers' own gradient checkpointing needs training mode, which would turn dropout on.
    """
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, layer.forward)


@contextlib.contextmanager
def checkpointing_activations(model: Any) -> Iterator[None]:
    """Applies `checkpoint_activations` to the forward passes within the block, unless the model has it anyway."""
    layers = [layer for layer in layers_of(model) if getattr(layer.forward, "func", None) is not _checkpointed]
    own_forwards = [vars(layer).get("forward") for layer in layers]
    checkpoint_activations(layers)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own_forwards, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _prepare_for_training(
    model: Any, dtype: torch.dtype, device: torch.device, activation_checkpointing: bool, lora: Lora | None
) -> None:
    layers = layers_of(model)
    speed_up_linear_layers(model, device)
    if lora:
        add_adapters(model, lora)
    if activation_checkpointing:
        checkpoint_activations(layers)
    if ranks.joined():
        _shard(model, layers, dtype, device)


def _shard(model: Any, layers: list[torch.nn.Module], dtype: torch.dtype, device: torch.device) -> None:
    """Shards each layer, and then the rest of the model, over all ranks with FSDP2."""
    if device.type == "cpu" and torch.distributed.get_backend() == "nccl":
        raise InstarError('to train on CPU ranks, hide the GPUs: CUDA_VISIBLE_DEVICES=""')
    mesh = init_device_mesh(device.type, (ranks.count(),))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def _shrink_frozen_matrices(model: Any, dtype: torch.dtype) -> None:
    """Stores each frozen matrix in `dtype`, if that loses no bit. Only weights that get updates need float32."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.ndim > 1 and parameter.is_floating_point():
            rounded = parameter.data.to(dtype)
            if torch.equal(rounded.float(), parameter.data):
                parameter.data = rounded

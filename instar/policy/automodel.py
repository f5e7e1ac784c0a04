"""The model under a policy, as NeMo AutoModel loads and parallelizes it."""

import contextlib
import re
from typing import Any

import torch
from nemo_automodel import NeMoAutoModelForCausalLM, NeMoAutoModelForImageTextToText
from nemo_automodel._transformers.capabilities import ModelSupports
from nemo_automodel._transformers.model_capabilities import query_capabilities
from nemo_automodel._transformers.model_init import get_is_hf_model
from nemo_automodel.components.distributed import DistributedSetup, FSDP2Config, MoEParallelizerConfig, ParallelismSizes
from nemo_automodel.components.distributed.context_parallel import ContextParallelSharder
from nemo_automodel.components.distributed.tp_replicas import synchronize_tp_replica_gradients
from nemo_automodel.components.training.utils import get_expert_tp_replication_factor, scale_grads_and_clip_grad_norm
from torch.distributed.fsdp import MixedPrecisionPolicy

from instar.models.adapters import adapter_base
from instar.models.attention import attention_cap
from instar.models.experts import Routing
from instar.models.loading import blank_model, layers_of
from instar.models.settings import load_config, sees_images
from instar.policy.backbone import Backbone, checkpoint_activations, merge_on_rank_0
from instar.weights import ranks
from instar_protocol.errors import InstarError

# AutoModel's own ("native") classes for these add only kernels that take no tree's mask, so it loads Transformers'.
_FROM_TRANSFORMERS = {"llama", "qwen2", "qwen3", "qwen3_vl"}
# Each native class treats a mask in its own way. These are tested with a tree's mask.
_NATIVE_TREE_MODELS = {"qwen3_moe", "qwen3_vl_moe", "deepseek_v3", "glm4_moe"}


class AutoModelBackbone(Backbone):
    """A backbone that adds tensor, expert and context parallelism."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device, mesh: Any, architecture: Any) -> None:
        """Takes over a model that AutoModel has loaded.

        Args:
            model: the model, already split over the ranks.
            dtype: what it computes in.
            device: this rank's.
            mesh: AutoModel's description of how the ranks are arranged. None for a single rank.
            architecture: an instance of Transformers' class of the model. None if `model` is of that class itself.
        """
        adapter = getattr(model, "state_dict_adapter", None)
        to_checkpoint = adapter.convert_single_tensor_to_hf if adapter else None
        super().__init__(model, dtype, device, architecture, to_checkpoint)
        self._mesh = mesh
        self.native = architecture is not None
        self._context_ranks: int = mesh.cp_size if mesh else 1
        self.splits_sequences = self._context_ranks > 1
        # Tensor- and context-parallel ranks are neighbours in the mesh, and get the same micro-batches.
        ranks_per_micro_batch = mesh.tp_size * mesh.cp_size if mesh else 1
        self.data_rank = ranks.rank() // ranks_per_micro_batch
        self.data_ranks = ranks.count() // ranks_per_micro_batch
        self.needs_finishing = bool(mesh) and (mesh.tp_size > 1 or mesh.ep_size > 1)
        self._ring_attention = contextlib.ExitStack()
        if self.native and self.windows():
            decoder = getattr(model.model, "language_model", model.model)
            decoder.register_forward_pre_hook(_declare_no_padding, with_kwargs=True)

    def windows(self) -> dict[str, int | None] | None:
        """Returns how far back each kind of layer sees, or None if the model cannot run as a prefix tree."""
        config = self.model.config
        if self._context_ranks > 1:  # ring attention is causal and takes no mask
            return None
        if self.native:
            takes_trees = config.model_type in _NATIVE_TREE_MODELS and not getattr(config, "sliding_window", None)
            return {"full_attention": None} if takes_trees else None
        return super().windows()

    def hidden_states(self, inputs: dict[str, Any], routing: Routing | None) -> torch.Tensor:
        """Returns the last hidden states [rows, length, hidden size].

        Under context parallelism, each rank computes a slice of every row, and then gathers the other ranks' slices.
        """
        if self._context_ranks == 1:
            return super().hidden_states(inputs, routing)
        self._ring_attention.close()
        # The sharder cuts its tensors in place, and it wants labels.
        copies = {name: tensor.clone() for name, tensor in inputs.items() if tensor is not None}
        copies["labels"] = copies["input_ids"].clone()
        sharder = ContextParallelSharder(self.model, self._mesh.device_mesh, copies)
        ring_attention, local_inputs = sharder.shard(copies)
        del local_inputs["labels"]
        # The backward pass needs ring attention too, so it stays on until `release`.
        self._ring_attention.enter_context(ring_attention())
        if routing and routing.forced is not None:
            routing.force(_local_routes(sharder, routing.forced, inputs["input_ids"].shape))
        local_hidden = super().hidden_states(local_inputs, routing)
        return sharder.gather_token_tensor(local_hidden, trim=True)

    def release(self) -> None:
        """Turns ring attention off, and frees the weights that FSDP keeps gathered."""
        self._ring_attention.close()
        super().release()

    def clip_gradients(self, parameters: list[torch.nn.Parameter], max_norm: float) -> float:
        """Finishes the gradients of tensor- and expert-parallel weights, clips all, and returns the norm before."""
        if self._mesh is None:
            return super().clip_gradients(parameters, max_norm)
        device_mesh = self._mesh.device_mesh
        expert_mesh = self._mesh.moe_mesh
        synchronize_tp_replica_gradients([self.model], device_mesh)
        norm = scale_grads_and_clip_grad_norm(
            max_norm,
            [self.model],
            device_mesh=device_mesh,
            moe_mesh=expert_mesh,
            ep_axis_name="ep" if expert_mesh is not None else None,
            dp_group_size=self.data_ranks * self._context_ranks,
            expert_tp_replication_factor=get_expert_tp_replication_factor([self.model], device_mesh),
        )
        return float(norm)


def _local_routes(sharder: ContextParallelSharder, routes: torch.Tensor, input_shape: torch.Size) -> torch.Tensor:
    """Pads and cuts the routes [inputs, layers, top-k] as the sharder did the inputs, and returns this rank's slice."""
    by_row = routes.unflatten(0, input_shape)  # [rows, length, layers, top-k]
    assert sharder.shard_layout and sharder.shard_layout.padded_seq_len
    missing = sharder.shard_layout.padded_seq_len - by_row.shape[1]
    padding = by_row[:, -1:].expand(-1, missing, -1, -1)
    padded = torch.cat([by_row, padding], 1)
    return sharder.shard_token_tensor(padded).flatten(0, 1)


def _declare_no_padding(_decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tells a native model that a tree has no padding.

    Otherwise the model would read the padding off the tree's mask, as if that mask had two dimensions.
    """
    mask = kwargs.get("attention_mask")
    if mask is None:
        return None
    return args, kwargs | {"padding_mask": mask.new_zeros(1, mask.shape[-1], dtype=torch.bool)}


def load_automodel(
    name: str,
    dtype: torch.dtype,
    device: torch.device,
    activation_checkpointing: bool,
    tensor_parallel: int,
    expert_parallel: int,
    context_parallel: int,
) -> AutoModelBackbone:
    """Loads a model from a hub id or a folder, and splits it over parallel groups of the given sizes."""
    config = load_config(name)
    base = adapter_base(name)
    force_hf = _needs_transformers_class(config, expert_parallel, context_parallel)
    is_native = not get_is_hf_model(config, force_hf)
    setup = _distributed_setup(dtype, tensor_parallel, expert_parallel, context_parallel)
    settings = _native_settings(config.model_type, dtype, expert_parallel, context_parallel) if is_native else {}
    loader = NeMoAutoModelForImageTextToText if sees_images(config) else NeMoAutoModelForCausalLM
    try:
        model = loader.from_pretrained(
            base or name,
            dtype=torch.float32,
            attn_implementation="sdpa",
            use_liger_kernel=False,
            use_sdpa_patching=context_parallel > 1,  # otherwise the patch would only bring cuDNN's attention back
            force_hf=force_hf,
            distributed_setup=setup,
            **settings,
        )
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise InstarError(
            f"AutoModel cannot load {name!r}: {_causes(error)}\n"
            'Set the parallel size that it names to 1, or with all at 1 use train.loader = "transformers".'
        ) from error
    for key, parameter in model.named_parameters():
        if parameter.dtype != torch.float32:
            raise InstarError(f"AutoModel keeps {key} below float32, where updates would be rounded away")
    if activation_checkpointing:
        checkpoint_activations(layers_of(model))
    architecture = blank_model(name) if is_native else None
    mesh = setup.mesh_context if setup else None
    # The backbone keeps eval mode, which also keeps AutoModel's load-balancing loss out of the gradient.
    backbone = AutoModelBackbone(model, dtype, device, mesh, architecture)
    if base:
        merge_on_rank_0(backbone, name)
    return backbone


def check_parallel_sizes(model: Any, tensor: int, expert: int, context: int) -> None:
    """Raises InstarError if AutoModel says that it cannot split the model into parallel groups of these sizes.

    `model` is an instance of Transformers' class, and needs no weights.
    """
    force_hf = _needs_transformers_class(model.config, expert, context)
    is_native = not get_is_hf_model(model.config, force_hf)
    abilities: Any = query_capabilities(model.config) if is_native else ModelSupports(model, None)
    sizes = {"tensor": tensor, "expert": expert, "context": context}
    is_supported = {"tensor": abilities.supports_tp, "expert": abilities.supports_ep, "context": abilities.supports_cp}
    if attention_cap(model.config):  # ring attention would leave the cap out
        is_supported["context"] = False
    for kind, size in sizes.items():
        if size > 1 and not is_supported[kind]:
            raise InstarError(
                f"AutoModel has no {kind} parallelism for {type(model).__name__}: set train.{kind}_parallel=1"
            )


def _needs_transformers_class(config: Any, expert_parallel: int, context_parallel: int) -> bool:
    # Native classes split a context only with Transformer Engine, but only native classes split experts.
    return config.model_type in _FROM_TRANSFORMERS or (context_parallel > 1 and expert_parallel == 1)


def _distributed_setup(
    dtype: torch.dtype, tensor_parallel: int, expert_parallel: int, context_parallel: int
) -> DistributedSetup | None:
    """Returns how AutoModel is to split the model, or None for a single rank."""
    if ranks.count() == 1:
        return None
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    return DistributedSetup.build(
        FSDP2Config(mp_policy=precision),
        ParallelismSizes(tp_size=tensor_parallel, ep_size=expert_parallel, cp_size=context_parallel),
        moe_parallel_config=MoEParallelizerConfig(mp_policy=precision) if expert_parallel > 1 else None,
    )


def _native_settings(
    model_type: str, dtype: torch.dtype, expert_parallel: int, context_parallel: int
) -> dict[str, Any]:
    """Chooses a native class's kernels. Left to itself, AutoModel would choose them by what is installed."""
    backend: dict[str, Any] = {}
    if expert_parallel == 1 or dtype != torch.bfloat16:
        backend["dispatcher"] = "torch"  # DeepEP works only between expert-parallel ranks, and only in bfloat16
    if model_type in _NATIVE_TREE_MODELS and context_parallel == 1:
        backend |= {"attn": "sdpa", "rope_fusion": False}  # fused kernels would ignore a tree's mask and positions
    if model_type == "gpt_oss":
        backend["attn"] = "flex"  # the class's own default, which is lost once any backend is given
    settings: dict[str, Any] = {"backend": backend}
    if model_type.startswith("qwen3_5"):
        settings["num_nextn_predict_layers"] = 0  # no engine samples from the head for multi-token prediction
    return settings


def _causes(error: Exception) -> str:
    """Returns the items of the list in AutoModel's error, without the advice about its own flags that follows them."""
    items = re.findall(r"^\s*- (.*)", str(error), re.MULTILINE)
    return " ".join(items) if items else str(error)

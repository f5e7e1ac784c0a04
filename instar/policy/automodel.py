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

from instar.models.experts import Routing
from instar.models.loading import blank_model, layers_of, load_config, sees_images
from instar.policy.backbone import Backbone, recompute_layers
from instar.weights import ranks
from instar_protocol.errors import InstarError

# AutoModel's own classes for these add only kernels that take no tree's mask, so we have it load Transformers'.
_FROM_TRANSFORMERS = {"llama", "qwen2", "qwen3", "qwen3_vl"}
# Its own classes each treat a mask in their own way. These are tested with a tree's.
_NATIVE_TREE_MODELS = {"qwen3_moe", "qwen3_vl_moe", "deepseek_v3", "glm4_moe"}


class AutoModelBackbone(Backbone):
    """Adds tensor, expert and context parallelism."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device, mesh: Any, architecture: Any) -> None:
        """`architecture` is Transformers' class of the model, or None if the model is of that class itself."""
        adapter = getattr(model, "state_dict_adapter", None)
        super().__init__(model, dtype, device, architecture, adapter.convert_single_tensor_to_hf if adapter else None)
        self._mesh = mesh
        self.native = architecture is not None
        self._context_ranks: int = mesh.cp_size if mesh else 1
        sharing = mesh.tp_size * mesh.cp_size if mesh else 1  # neighbours in the mesh, which get the same parts
        self.data_rank, self.data_ranks = ranks.rank() // sharing, ranks.count() // sharing
        self.needs_finishing = bool(mesh) and (mesh.tp_size > 1 or mesh.ep_size > 1)
        self._ring = contextlib.ExitStack()
        if self.native and self.windows():
            decoder = getattr(model.model, "language_model", model.model)
            decoder.register_forward_pre_hook(_declare_no_padding, with_kwargs=True)

    def windows(self) -> dict[str, int | None] | None:
        config = self.model.config
        if self._context_ranks > 1:  # ring attention is causal and takes no mask
            return None
        if self.native:
            plain = config.model_type in _NATIVE_TREE_MODELS and not getattr(config, "sliding_window", None)
            return {"full_attention": None} if plain else None
        return super().windows()

    def hidden_states(self, inputs: dict[str, Any], routing: Routing | None) -> torch.Tensor:
        if self._context_ranks == 1:
            return super().hidden_states(inputs, routing)
        self._ring.close()
        batch = {name: tensor.clone() for name, tensor in inputs.items() if tensor is not None}  # cut in place
        batch["labels"] = batch["input_ids"].clone()
        sharder = ContextParallelSharder(self.model, self._mesh.device_mesh, batch)
        ring, batch = sharder.shard(batch)
        del batch["labels"]
        self._ring.enter_context(ring())  # the backward pass needs it too, so it stays open until `step`
        if routing and routing.forced is not None:
            routes = routing.forced.unflatten(0, inputs["input_ids"].shape)
            assert sharder.shard_layout and sharder.shard_layout.padded_seq_len
            padding = routes[:, -1:].expand(-1, sharder.shard_layout.padded_seq_len - routes.shape[1], -1, -1)
            routing.force(sharder.shard_token_tensor(torch.cat([routes, padding], 1)).flatten(0, 1))
        return sharder.gather_token_tensor(super().hidden_states(batch, routing), trim=True)

    def release(self) -> None:
        self._ring.close()
        super().release()

    def clip_gradients(self, parameters: list[torch.nn.Parameter], max_norm: float) -> float:
        if self._mesh is None:
            return super().clip_gradients(parameters, max_norm)
        mesh, experts = self._mesh.device_mesh, self._mesh.moe_mesh
        synchronize_tp_replica_gradients([self.model], mesh)
        norm = scale_grads_and_clip_grad_norm(
            max_norm,
            [self.model],
            device_mesh=mesh,
            moe_mesh=experts,
            ep_axis_name="ep" if experts is not None else None,
            dp_group_size=self.data_ranks * self._context_ranks,
            expert_tp_replication_factor=get_expert_tp_replication_factor([self.model], mesh),
        )
        return float(norm)


def _declare_no_padding(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A tree has none. Unless it is told so, the model reads padding off the mask as if that had two dimensions."""
    if (mask := kwargs.get("attention_mask")) is None:
        return None
    return args, kwargs | {"padding_mask": mask.new_zeros(1, mask.shape[-1], dtype=torch.bool)}


def load_automodel(
    name: str, dtype: torch.dtype, device: torch.device, recompute: bool, tensor: int, expert: int, context: int
) -> AutoModelBackbone:
    """The last three are the sizes of the tensor, expert and context parallel groups."""
    config = load_config(name)
    force_hf = _needs_transformers_class(config, expert, context)
    native = not get_is_hf_model(config, force_hf)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    setup = None
    if ranks.count() > 1:
        setup = DistributedSetup.build(
            FSDP2Config(mp_policy=precision),
            ParallelismSizes(tp_size=tensor, ep_size=expert, cp_size=context),
            moe_parallel_config=MoEParallelizerConfig(mp_policy=precision) if expert > 1 else None,
        )
    settings = _native_settings(config.model_type, dtype, expert, context) if native else {}
    loader = NeMoAutoModelForImageTextToText if sees_images(config) else NeMoAutoModelForCausalLM
    try:
        model = loader.from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation="sdpa",
            use_liger_kernel=False,
            use_sdpa_patching=context > 1,  # otherwise it would only bring cuDNN's attention back
            force_hf=force_hf,
            distributed_setup=setup,
            **settings,
        )
    except (ValueError, AssertionError, NotImplementedError) as error:
        # Its lists of causes end in advice about flags of its own.
        causes = re.findall(r"^\s*- (.*)", str(error), re.MULTILINE) or [str(error)]
        raise InstarError(
            f"AutoModel cannot load {name!r}: {' '.join(causes)}\n"
            'Set the parallel size that it names to 1, or with all at 1 use train.loader = "transformers".'
        ) from error
    if rounded := [key for key, parameter in model.named_parameters() if parameter.dtype != torch.float32]:
        raise InstarError(f"AutoModel keeps {rounded[0]} below float32, where updates would be rounded away")
    if recompute:
        recompute_layers(layers_of(model))
    architecture = blank_model(name) if native else None
    # The backbone keeps eval mode, which also keeps AutoModel's load-balancing loss out of the gradient.
    return AutoModelBackbone(model, dtype, device, setup.mesh_context if setup else None, architecture)


def check_parallel_sizes(model: Any, tensor: int, expert: int, context: int) -> None:
    """From Transformers' class with no weights: raises InstarError if AutoModel says that it cannot split it so."""
    is_native = not get_is_hf_model(model.config, _needs_transformers_class(model.config, expert, context))
    abilities: Any = query_capabilities(model.config) if is_native else ModelSupports(model, None)
    sizes = {
        "tensor": (tensor, abilities.supports_tp),
        "expert": (expert, abilities.supports_ep),
        "context": (context, abilities.supports_cp),
    }
    for kind, (size, is_supported) in sizes.items():
        if size > 1 and not is_supported:
            raise InstarError(
                f"AutoModel has no {kind} parallelism for {type(model).__name__}: set train.{kind}_parallel=1"
            )


def _needs_transformers_class(config: Any, expert: int, context: int) -> bool:
    # AutoModel's own classes split a context only with Transformer Engine, and only they split experts.
    return config.model_type in _FROM_TRANSFORMERS or (context > 1 and expert == 1)


def _native_settings(model_type: str, dtype: torch.dtype, expert: int, context: int) -> dict[str, Any]:
    """Left to itself, AutoModel chooses kernels by what is installed."""
    backend: dict[str, Any] = {}
    if expert == 1 or dtype != torch.bfloat16:  # DeepEP works only between experts' ranks, and only in bfloat16
        backend["dispatcher"] = "torch"
    if model_type in _NATIVE_TREE_MODELS and context == 1:
        backend |= {"attn": "sdpa", "rope_fusion": False}  # fused kernels would ignore a tree's mask and positions
    if model_type == "gpt_oss":
        backend["attn"] = "flex"  # its class's own default, which any backend of ours replaces
    settings: dict[str, Any] = {"backend": backend}
    if model_type.startswith("qwen3_5"):
        settings["num_nextn_predict_layers"] = 0  # no engine samples from the head for multi-token prediction
    return settings

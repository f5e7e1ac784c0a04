"""The model under a policy, as NeMo AutoModel loads and parallelizes it."""

import contextlib
import re
from typing import Any

import torch
from nemo_automodel import NeMoAutoModelForCausalLM, NeMoAutoModelForImageTextToText
from nemo_automodel._transformers.model_init import get_is_hf_model
from nemo_automodel.components.distributed import DistributedSetup, FSDP2Config, MoEParallelizerConfig, ParallelismSizes
from nemo_automodel.components.distributed.context_parallel import ContextParallelSharder
from nemo_automodel.components.distributed.tp_replicas import synchronize_tp_replica_gradients
from nemo_automodel.components.models.common.utils import BackendConfig
from nemo_automodel.components.training.utils import get_expert_tp_replication_factor, scale_grads_and_clip_grad_norm
from torch.distributed.fsdp import MixedPrecisionPolicy

from instar import ranks
from instar.models import load_config, sees_images
from instar.policy.backbone import Backbone, layers_of, recompute_layers
from instar.routing import Routing
from instar_protocol.errors import InstarError

# AutoModel's own implementations each treat a mask in their own way. These are tested with a tree's.
_NATIVE_TREE_MODELS = {"qwen3_moe"}


class AutoModelBackbone(Backbone):
    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device, mesh: Any, native: bool) -> None:
        adapter = getattr(model, "state_dict_adapter", None)
        super().__init__(model, dtype, device, adapter.convert_single_tensor_to_hf if adapter else None)
        self._mesh = mesh
        self.native = native
        self._context_ranks: int = mesh.cp_size if mesh else 1
        sharing = mesh.tp_size * mesh.cp_size if mesh else 1  # neighbours in the mesh, which get the same parts
        self.data_rank, self.data_ranks = ranks.rank() // sharing, ranks.count() // sharing
        self.needs_finishing = bool(mesh) and (mesh.tp_size > 1 or mesh.ep_size > 1)
        self._ring = contextlib.ExitStack()

    def windows(self) -> dict[str, int | None] | None:
        config = self.model.config
        if self._context_ranks > 1:  # ring attention is causal and takes no mask
            return None
        if self.native:
            plain = config.model_type in _NATIVE_TREE_MODELS and not getattr(config, "sliding_window", None)
            return {"full_attention": None} if plain else None
        return super().windows()

    def forward(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        if self.native and inputs.get("attention_mask") is not None:  # or it would read padding off the mask
            inputs = inputs | {"padding_mask": torch.zeros_like(inputs["input_ids"], dtype=torch.bool)}
        return super().forward(inputs)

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


def load_automodel(
    name: str, dtype: torch.dtype, device: torch.device, recompute: bool, tensor: int, expert: int, context: int
) -> AutoModelBackbone:
    config = load_config(name)
    # Its own implementations split a context only with Transformer Engine, and only they split experts.
    force_hf = context > 1 and expert == 1
    native = not get_is_hf_model(config, force_hf)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    setup = None
    if ranks.count() > 1:
        setup = DistributedSetup.build(
            FSDP2Config(mp_policy=precision),
            ParallelismSizes(tp_size=tensor, ep_size=expert, cp_size=context),
            moe_parallel_config=MoEParallelizerConfig(mp_policy=precision) if expert > 1 else None,
        )
    settings = {}
    if native and config.model_type in _NATIVE_TREE_MODELS and context == 1:
        # Fused attention and rotary kernels would ignore a tree's mask and positions.
        settings["backend"] = BackendConfig(attn="sdpa", rope_fusion=False)
    loader = NeMoAutoModelForImageTextToText if sees_images(config) else NeMoAutoModelForCausalLM
    try:
        model = loader.from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation="sdpa",
            use_liger_kernel=False,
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
    # The backbone keeps eval mode, which also keeps AutoModel's load-balancing loss out of the gradient.
    return AutoModelBackbone(model, dtype, device, setup.mesh_context if setup else None, native)

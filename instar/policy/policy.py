"""The model that a run trains."""

import contextlib
import functools
import importlib.util
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from instar.batch import Batch
from instar.models.experts import Routing, expert_blocks, router_of
from instar.models.image_positions import GRID_MODELS, tree_grid_positions
from instar.models.loading import check_length, choose_device, choose_dtype, load_processor, sees_images, shares_images
from instar.policy import checkpoints, tree_masks
from instar.policy.backbone import Backbone, load_backbone, wrap_backbone
from instar.policy.logprobs import OutputHead, chosen_logprobs, gather_for_compute
from instar.policy.lora import Lora, adapter_tensors, save_adapters, without_adapters
from instar.policy.packing import Layout, MicroBatch, pack
from instar.tokens.chat import ChatFormat
from instar.tokens.images import image_inputs
from instar.weights import ranks
from instar.weights.files import write_weights
from instar.weights.table import whole
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.policy")


@dataclass(frozen=True)
class Scores:
    """Vectors with an entry for each trained token."""

    logprobs: torch.Tensor  # at the temperature that it was sampled at
    entropy: torch.Tensor | None = None
    values: torch.Tensor | None = None  # the value head's, of the context before it


class Policy:
    """Weights stay in float32, where small updates are not rounded away; `dtype` is what it computes in.

    On several ranks, each runs the same program: all must call each method, with the same arguments.
    """

    def __init__(
        self, backbone: Backbone, processor: Any, value_head: bool = False, template_args: dict[str, Any] | None = None
    ) -> None:
        self.backbone = backbone
        self.model = backbone.model
        self.device = backbone.device
        self.dtype = backbone.dtype
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.routing = Routing.of(self.model)
        self.unfinished = False  # whether there are gradients that only `step` can make right
        self.processor = processor
        self._template_args = template_args
        self.value_head = _new_value_head(self.model) if value_head else None  # weights, and then a bias
        extra = {} if self.value_head is None else {"value_head": self.value_head}
        self.state = (adapter_tensors(self.model) or backbone.weights.tensors) | extra  # all that can change
        self._parameters = [*self.model.parameters(), *extra.values()]
        self._windows = backbone.windows()
        self.trains_on_trees = self._windows is not None  # and else on padded rows, which share no prefix
        fits_kernel = self._windows is not None and not backbone.native and tree_masks.use_tree_attention(self.model)
        self._sparse = fits_kernel and self.device.type == "cuda"
        self._head = OutputHead(self.model, self.dtype)
        self._check_head()
        log.info("%s trains on %s", type(self.model).__name__, "prefix trees" if self._windows else "padded rows")

    @classmethod
    def load(
        cls,
        name: str,
        *,
        dtype: str = "auto",
        device: str = "auto",
        loader: str = "auto",
        activation_checkpointing: bool = False,
        tensor_parallel: int = 1,
        expert_parallel: int = 1,
        context_parallel: int = 1,
        lora: Lora | None = None,
        value_head: bool = False,
        processor_args: dict[str, Any] | None = None,
        template_args: dict[str, Any] | None = None,
    ) -> "Policy":
        """`name` is a hub id or a folder. The settings are those of the config's [model] and [train]."""
        ranks.join()
        place, sizes = choose_device(device), (tensor_parallel, expert_parallel, context_parallel)
        precision = choose_dtype(dtype, place)
        if lora or value_head:
            if loader == "automodel" or max(sizes) > 1:
                raise InstarError("LoRA and the value head need the Transformers loader, with parallel sizes of 1")
            loader = "transformers" if loader == "auto" else loader
        if _use_automodel(loader, place, max(sizes) > 1):
            from instar.policy.automodel import load_automodel

            backbone: Backbone = load_automodel(name, precision, place, activation_checkpointing, *sizes)
        else:
            backbone = load_backbone(name, precision, place, activation_checkpointing, lora)
        return cls(backbone, load_processor(name, processor_args), value_head, template_args)

    @classmethod
    def wrap(
        cls,
        model: Any,
        tokenizer: Any,
        *,
        dtype: str = "auto",
        activation_checkpointing: bool = False,
        lora: Lora | None = None,
        value_head: bool = False,
    ) -> "Policy":
        """Takes over a Transformers model of your own. For one that sees images, pass its processor."""
        ranks.join()
        backbone = wrap_backbone(model, choose_dtype(dtype, model.device), activation_checkpointing, lora)
        return cls(backbone, tokenizer, value_head)

    @functools.cached_property
    def chat(self) -> ChatFormat:
        settings = getattr(self.model, "generation_config", None) or self.model.config.get_text_config()
        return ChatFormat(self.processor, settings.eos_token_id, template_args=self._template_args)

    def parameters(self) -> list[torch.nn.Parameter]:
        """Those that train."""
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def freeze_router(self) -> None:
        if self.routing is None:
            raise InstarError(f"there is no router to freeze: {type(self.model).__name__} has no experts")
        for block in expert_blocks(self.model).values():
            router_of(block).requires_grad_(False)

    def freeze_vision(self) -> None:
        if not sees_images(self.model.config):
            raise InstarError(f"there is no vision tower to freeze: {type(self.model).__name__} sees no images")
        self.model.get_encoder(modality="image").requires_grad_(False)

    def check_length(self, length: int) -> None:
        """Raises InstarError if the model cannot be trained exactly on a sequence of so many tokens."""
        check_length(self.model.config, length)

    def pack(self, batch: Batch, keep: torch.Tensor | None = None, *, max_tokens: int = 4096) -> Iterator[MicroBatch]:
        """Cuts the batch into parts of at most `max_tokens` inputs, and yields this rank's.

        Episodes for which `keep` is false are not forwarded, but still count in a part's `batch_tokens`.
        Every rank gets equally many parts, so some may have no tokens. Run those like any other.
        """
        flags = [True] * len(batch.episodes) if keep is None else keep.tolist()
        if len(flags) != len(batch.episodes):
            raise InstarError(f"keep has {len(flags)} entries for {len(batch.episodes)} episodes")
        self.check_length(max((len(segment.token_ids) for _, segment in batch.segments()), default=0))
        share = (self.backbone.data_rank, self.backbone.data_ranks)
        as_tree = self.trains_on_trees
        return pack(
            batch,
            flags,
            max_tokens,
            as_tree,
            as_tree and shares_images(self.backbone.architecture),
            self.device,
            *share,
        )

    def logprobs(self, part: MicroBatch) -> torch.Tensor:
        """The log-prob of each of the part's trained tokens, at the temperature that it was sampled at."""
        return self.forward(part).logprobs

    def forward(self, part: MicroBatch, *, entropy: bool = False, replay: bool = True) -> Scores:
        """Also the values, if there is a value head, and on request the entropies."""
        layout = part.layout
        if self.routing:
            self.routing.force(layout.experts if replay else None)
        hidden = self.backbone.hidden_states(self._inputs(layout), self.routing).flatten(0, 1)
        head = self._head.gathered()
        table = chosen_logprobs(
            head, self._head.width, hidden, layout.predictors, part.token_ids, part.temperatures, entropy
        )
        if self.value_head is not None:
            weights = gather_for_compute(self.value_head)
            values = hidden[layout.predictors].float() @ weights[:-1] + weights[-1]
            table = torch.cat([table, values[:, None]], 1)
        if table.requires_grad:
            table.register_hook(self._on_backward)
        return Scores(table[:, 0], table[:, 1] if entropy else None, None if self.value_head is None else table[:, -1])

    @torch.no_grad()
    def score(
        self,
        batch: Batch,
        keep: torch.Tensor | None = None,
        *,
        max_tokens: int = 4096,
        base: bool = False,
        replay: bool = True,
    ) -> Scores:
        """Without gradients and on every rank, for each of `batch.tokens()`; 0 where `keep` is false.

        `base` leaves the LoRA adapters out. A reference should choose its own experts, with no `replay`.
        """
        table = torch.zeros(len(batch.tokens().episode_ids), 2)
        with without_adapters(self.model) if base else contextlib.nullcontext():
            for part in self.pack(batch, keep, max_tokens=max_tokens):
                scores = self.forward(part, replay=replay)
                values = scores.logprobs if scores.values is None else scores.values
                table[part.token_index.cpu()] = torch.stack([scores.logprobs, values], 1).cpu()
        table = self.total(table).to(self.device)
        return Scores(table[:, 0], None, None if self.value_head is None else table[:, 1])

    def total(self, value: Any) -> Any:
        """The sum of a number or a CPU tensor over the ranks that get different parts."""
        return sum(self.backbone.from_each_data_rank(value))

    def step(self, optimizer: torch.optim.Optimizer, max_grad_norm: float = math.inf) -> float:
        """Clips, steps and clears. Returns the gradient's norm, and takes no step if that is not finite."""
        self.backbone.release()
        norm = 0.0
        if any(parameter.grad is not None for parameter in self._parameters):
            norm = self.backbone.clip_gradients(self.parameters(), max_grad_norm)
        if math.isfinite(norm):
            optimizer.step()
        optimizer.zero_grad()
        self.unfinished = False
        return norm

    def save(self, folder: str | Path, *, replace: bool = False) -> None:
        """Writes a Hugging Face model folder, whole or not at all. LoRA is merged, and also in `adapter/`."""
        with checkpoints.new_folder(Path(folder), replace) as partial:
            save_adapters(self.model, partial / "adapter")
            write_weights(self.backbone.weights, partial)
            if ranks.rank() == 0:
                self.model.config.dtype = torch.float32
                generation = getattr(self.model, "generation_config", None)
                for item in filter(None, (self.model.config, generation, self.processor)):
                    item.save_pretrained(partial)

    def save_checkpoint(
        self, folder: str | Path, optimizer: torch.optim.Optimizer, files: dict[str, bytes] | None = None
    ) -> None:
        """Writes the weights and the optimizer's state, in shards that any number of ranks can load."""
        checkpoints.save(Path(folder), self.state, optimizer, files or {})

    def load_checkpoint(self, folder: str | Path, optimizer: torch.optim.Optimizer | None = None) -> None:
        """The optimizer keeps its own settings, such as its learning rate."""
        self.backbone.release()
        checkpoints.load(Path(folder), self.state, optimizer)

    def _on_backward(self, gradient: torch.Tensor) -> torch.Tensor:
        self.unfinished = self.backbone.needs_finishing
        return gradient * self.backbone.data_ranks  # FSDP averages over ranks, but parts' losses must add up

    def _inputs(self, layout: Layout) -> dict[str, Any]:
        inputs = {"input_ids": layout.input_ids}
        positions = layout.position_ids
        if layout.images:
            if self.processor is self.tokenizer:
                raise InstarError("a segment has images, and this policy's model takes none")
            inputs |= image_inputs(self.processor, layout.images, layout.input_ids)
            # Given by us, also for one sequence: left to itself, AutoModel's Qwen3.5-MoE puts an image in a row.
            if self.model.config.model_type in GRID_MODELS:
                positions = tree_grid_positions(self.model, layout.input_ids, inputs, layout.subtree_ends)
            elif layout.subtree_ends is None:  # other families may give images positions and attention of their own
                return inputs
        return {**inputs, "position_ids": positions, "attention_mask": self._mask(layout)}

    def _mask(self, layout: Layout) -> Any:
        if (ends := layout.subtree_ends) is None or self._windows is None:
            return None
        sparse = self._sparse and len(ends) >= tree_masks.MIN_SPARSE_NODES
        build = tree_masks.block_mask if sparse else functools.partial(tree_masks.dense_mask, dtype=self.dtype)
        masks = {kind: build(ends, layout.position_ids[0], window) for kind, window in self._windows.items()}
        return masks if len(masks) > 1 else masks.popitem()[1]

    @torch.no_grad()
    def _check_head(self) -> None:
        """We apply the head ourselves, so make sure that it is all that the model does."""
        hidden, logits = self.backbone.forward({"input_ids": torch.arange(4, device=self.device)[None]})
        expected = whole(logits)[0, -1].float()
        error = (self._head.gathered()(hidden[0, -1:])[0] - expected).abs().max() / expected.abs().max()
        if error > (1e-4 if self.dtype == torch.float32 else 0.03):
            raise InstarError(f"{type(self.model).__name__} transforms its logits in a way that Instar does not know")


def _new_value_head(model: Any) -> torch.nn.Parameter:
    """It starts at 0, so that it cannot disturb the layers below before it has learnt something."""
    like = model.get_output_embeddings().weight
    zeros = torch.zeros(like.shape[1] + 1, device=like.device)
    placed = distribute_tensor(zeros, like.device_mesh, like.placements) if isinstance(like, DTensor) else zeros
    return torch.nn.Parameter(placed)


def _use_automodel(loader: str, device: torch.device, parallel: bool) -> bool:
    if loader not in ("auto", "transformers", "automodel"):
        raise InstarError(f"the loader must be 'auto', 'transformers' or 'automodel', not {loader!r}")
    if loader == "transformers" and parallel:
        raise InstarError("tensor, expert and context parallel training need the AutoModel loader")
    installed = importlib.util.find_spec("nemo_automodel") is not None
    if (loader == "automodel" or parallel) and not (installed and device.type == "cuda"):
        raise InstarError("AutoModel, which parallel sizes above 1 need, runs only on GPUs and must be installed")
    return loader != "transformers" and installed and device.type == "cuda"

"""The model that a run trains: pack a batch, compute log-probs, take a step, save."""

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

from instar.batch import Batch
from instar.models.attention import attention_cap
from instar.models.experts import Routing, expert_blocks, router_of
from instar.models.image_positions import GRID_MODELS, tree_grid_positions
from instar.models.loading import choose_device, choose_dtype, shares_images
from instar.models.saving import check_settings_can_be_saved
from instar.models.settings import check_length, load_processor, sees_images
from instar.policy import checkpoints, tree_masks
from instar.policy.backbone import Backbone, checkpointing_activations, load_backbone, wrap_backbone
from instar.policy.layouts import Layout
from instar.policy.load_balance import load_balance as balance_loss
from instar.policy.logprobs import OutputHead, check_output_head, chosen_logprobs
from instar.policy.lora import Lora, adapter_tensors, without_adapters
from instar.policy.micro_batch import MicroBatch
from instar.policy.model_folder import save_model_folder
from instar.policy.packing import pack
from instar.policy.value_head import new_value_head, predict_values
from instar.sampling.grammar import Grammars
from instar.tokens.chat import ChatFormat
from instar.tokens.given_template import use_chat_template
from instar.tokens.images import image_inputs
from instar.weights import ranks
from instar_protocol.errors import InstarError

log = logging.getLogger("instar.policy")


@dataclass(frozen=True)
class Scores:
    """What the policy says of each trained token. Each tensor has shape [tokens], in float32."""

    logprobs: torch.Tensor  # under the token's own temperature, bias, penalties, grammar and support
    entropy: torch.Tensor | None = None  # of the distribution that the token was drawn from; None unless asked for
    values: torch.Tensor | None = None  # of the context before the token; None without a value head
    load_balance: torch.Tensor | None = None  # the experts' loss for the token's sequence; None unless asked for


class Policy:
    """A language model to train. Make one with `Policy.load` or `Policy.wrap`.

    On several ranks, each runs the same program: all ranks must call each method, with the same arguments.

    Attributes:
        model: the torch module.
        dtype: what the model computes in. Its weights stay in float32, where small updates are not rounded away.
        processor: the tokenizer, or for a model that sees images, the processor that holds the tokenizer.
        backbone: what differs between the loaders, Transformers and AutoModel.
        routing: records and replays the choice of experts. None for a model without experts.
        value_head: [hidden size + 1], weights and then a bias. None unless it was asked for.
        state: all tensors that training can change, by name. A checkpoint holds these.
        trains_on_trees: whether micro-batches are prefix trees. Otherwise they are padded rows, which share no prefix.
        unfinished: whether there are gradients that only `step` can make right.
    """

    def __init__(
        self, backbone: Backbone, processor: Any, value_head: bool = False, template_args: dict[str, Any] | None = None
    ) -> None:
        self.backbone = backbone
        self.model = backbone.model
        self.device = backbone.device
        self.dtype = backbone.dtype
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._template_args = template_args
        self.routing = Routing.of(self.model)
        self.unfinished = False

        self.value_head = new_value_head(self.model) if value_head else None
        beside_model = {} if self.value_head is None else {"value_head": self.value_head}
        adapters = adapter_tensors(self.model)
        self.state = (adapters if adapters else backbone.weights.tensors) | beside_model
        self._parameters = [*self.model.parameters(), *beside_model.values()]

        self._windows = backbone.windows()
        self.trains_on_trees = self._windows is not None
        self._sparse = False  # whether large trees go through FlexAttention
        if self.trains_on_trees and not backbone.native:
            tree_masks.use_tree_attention(self.model)
            self._sparse = tree_masks.fits_sparse_kernel(self.model) and self.device.type == "cuda"
        elif attention_cap(self.model.config) and self.model.config._attn_implementation == "sdpa":
            name = type(self.model).__name__
            raise InstarError(f"{name} caps its attention scores, which needs prefix trees: set context_parallel to 1")

        self._head = OutputHead(self.model, self.dtype)
        check_output_head(self._head, backbone)
        self._grammars = Grammars(self.tokenizer, self._head.width)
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
        chat_template: str | None = None,
    ) -> "Policy":
        """Loads a model or a peft adapter from a hub id or a folder. An adapter is merged into its base model.

        The settings are those of the config's [model] and [train].
        """
        ranks.join()
        torch_device = choose_device(device)
        torch_dtype = choose_dtype(dtype, torch_device)
        sizes = (tensor_parallel, expert_parallel, context_parallel)
        is_parallel = max(sizes) > 1
        if lora or value_head:
            if loader == "automodel" or is_parallel:
                raise InstarError("LoRA and the value head need the Transformers loader, with parallel sizes of 1")
            if loader == "auto":
                loader = "transformers"

        backbone: Backbone
        if _use_automodel(loader, torch_device, is_parallel):
            from instar.policy.automodel import load_automodel  # an optional dependency

            backbone = load_automodel(name, torch_dtype, torch_device, activation_checkpointing, *sizes)
        else:
            backbone = load_backbone(name, torch_dtype, torch_device, activation_checkpointing, lora)
        if lora and backbone.merged_factors is None:
            log.warning("%s is not plain LoRA, so a saved model will be merged and have no adapter/", name)
        processor = load_processor(name, processor_args)
        if chat_template:  # a saved model then has the template, and stops where the template ends a reply
            settings = _generation_settings(backbone.model)
            settings.eos_token_id = use_chat_template(processor, chat_template, settings.eos_token_id)
        check_settings_can_be_saved(backbone.model, processor)
        return cls(backbone, processor, value_head, template_args)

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
        """Takes over a Transformers model of your own. If the model sees images, pass its processor as `tokenizer`."""
        ranks.join()
        backbone = wrap_backbone(model, choose_dtype(dtype, model.device), activation_checkpointing, lora)
        try:
            check_settings_can_be_saved(model, tokenizer)
        except InstarError as error:  # the program may never save
            log.warning("policy.save would fail: %s", error)
        return cls(backbone, tokenizer, value_head)

    @functools.cached_property
    def chat(self) -> ChatFormat:
        """The model's chat template and stop tokens."""
        stop_token_ids = _generation_settings(self.model).eos_token_id
        return ChatFormat(self.processor, stop_token_ids, template_args=self._template_args)

    def parameters(self) -> list[torch.nn.Parameter]:
        """Returns the parameters that train, the value head included. Give these to the optimizer."""
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def freeze_router(self) -> None:
        """Stops the routers of a mixture of experts from training."""
        if self.routing is None:
            raise InstarError(f"there is no router to freeze: {type(self.model).__name__} has no experts")
        for block in expert_blocks(self.model).values():
            router_of(block).requires_grad_(False)

    def freeze_vision(self) -> None:
        """Stops the vision tower from training."""
        if not sees_images(self.model.config):
            raise InstarError(f"there is no vision tower to freeze: {type(self.model).__name__} sees no images")
        self.model.get_encoder(modality="image").requires_grad_(False)

    def check_length(self, length: int) -> None:
        """Raises InstarError if the model cannot be trained exactly on a sequence of so many tokens."""
        check_length(self.model.config, length)

    def check_load_balance(self) -> None:
        """Raises InstarError unless `forward` can give a load-balancing loss."""
        if self.routing is None:
            raise InstarError(f"there is no load to balance: {type(self.model).__name__} has no experts")
        if self.backbone.splits_sequences:
            raise InstarError("the load-balancing loss needs each sequence on one rank: set context_parallel to 1")

    def pack(self, batch: Batch, keep: torch.Tensor | None = None, *, max_tokens: int = 4096) -> Iterator[MicroBatch]:
        """Cuts the batch into micro-batches of at most `max_tokens` inputs, and yields this rank's share.

        A longer segment is never cut. Its micro-batch runs with activation checkpointing, and takes in segments that
        share most of their tokens with it, up to twice its length. AutoModel's own classes do neither.

        Episodes for which `keep` [episodes] is false are not forwarded, but still count in `batch_tokens`.
        Every rank gets equally many micro-batches, so some may have no tokens. Run those like any other.
        """
        is_kept = [True] * len(batch.episodes) if keep is None else keep.tolist()
        if len(is_kept) != len(batch.episodes):
            raise InstarError(f"keep has {len(is_kept)} entries for {len(batch.episodes)} episodes")
        longest = max((len(segment.token_ids) for _, segment in batch.segments()), default=0)
        self.check_length(longest)
        if batch.share and batch.share.count != self.backbone.data_ranks:
            sizes = f"{batch.share.count} shares, and this policy {self.backbone.data_ranks} data-parallel ranks"
            raise InstarError(f"the batch has {sizes}")
        return pack(
            batch,
            is_kept,
            max_tokens,
            as_tree=self.trains_on_trees,
            images_as_tree=self.trains_on_trees and shares_images(self.backbone.architecture),
            device=self.device,
            grammars=self._grammars,
            rank=self.backbone.data_rank,
            ranks=self.backbone.data_ranks,
            gather=self.gather,
            # AutoModel's own classes need a mask of nodes² entries, and safeguards for their experts' recomputation.
            may_recompute=not self.backbone.native,
        )

    def logprobs(self, part: MicroBatch) -> torch.Tensor:
        """Returns the log-probs [tokens] of the micro-batch's trained tokens, under their sampling settings."""
        return self.forward(part).logprobs

    def forward(
        self, part: MicroBatch, *, entropy: bool = False, replay: bool = True, load_balance: bool = False
    ) -> Scores:
        """Runs the model on a micro-batch, and scores its trained tokens with gradients.

        Args:
            part: a micro-batch from `pack`.
            entropy: whether to compute each token's entropy too.
            replay: whether a mixture of experts uses the experts that the engine chose, or else chooses its own.
            load_balance: whether to compute a mixture of experts' load-balancing loss too.
        """
        if load_balance:
            self.check_load_balance()
        layout = part.layout
        if self.routing:
            self.routing.force(layout.experts if replay else None)
        with contextlib.ExitStack() as stack:
            choices = stack.enter_context(self.routing.watching()) if self.routing and load_balance else []
            if layout.recomputes:
                stack.enter_context(checkpointing_activations(self.model))
            hidden = self.backbone.hidden_states(self._model_inputs(layout), self.routing)
        hidden = hidden.flatten(0, 1)  # [inputs, hidden size]

        # All scores are columns of one tensor, so that a single hook sees every gradient on its way into the model.
        head = self._head.gathered()
        columns = chosen_logprobs(
            head, self._head.width, hidden, layout.predictors, part.token_ids, part.temperatures, entropy, part.draws
        )
        names = ["logprobs", "entropy"] if entropy else ["logprobs"]
        if self.value_head is not None:
            names.append("values")
            columns = torch.column_stack([columns, predict_values(self.value_head, hidden[layout.predictors])])
        if load_balance:
            names.append("load_balance")
            columns = torch.column_stack([columns, balance_loss(choices, part)])
        if columns.requires_grad:
            columns.register_hook(self._on_backward)
        return Scores(**{name: columns[:, index] for index, name in enumerate(names)})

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
        """Scores a whole batch without gradients. Every rank gets an entry for each of `batch.tokens()`.

        Args:
            batch: the episodes to score.
            keep: [episodes], which of them to forward. The tokens of the others score 0.
            max_tokens: as for `pack`.
            base: whether to leave the LoRA adapters out.
            replay: as for `forward`. A reference model should choose its own experts, so turn this off for one.
        """
        token_count = len(batch.tokens().episode_ids)
        columns = torch.zeros(token_count, 2)  # log-probs and values
        with without_adapters(self.model) if base else contextlib.nullcontext():
            for micro_batch in self.pack(batch, keep, max_tokens=max_tokens):
                scores = self.forward(micro_batch, replay=replay)
                values = scores.logprobs if scores.values is None else scores.values  # unread without a value head
                columns[micro_batch.token_index.cpu()] = torch.stack([scores.logprobs, values], 1).cpu()
        if not batch.share:
            columns = self.total(columns)  # each rank has filled in other tokens
        columns = columns.to(self.device)
        return Scores(logprobs=columns[:, 0], values=None if self.value_head is None else columns[:, 1])

    def total(self, value: Any) -> Any:
        """Returns the sum of a number or a CPU tensor over the ranks that get different micro-batches."""
        return sum(self.gather(value))

    def gather(self, value: Any) -> list[Any]:
        """Returns the value of each rank that gets different micro-batches, in the order of a batch's shares."""
        return self.backbone.from_each_data_rank(value)

    def step(self, optimizer: torch.optim.Optimizer, max_grad_norm: float = math.inf) -> float:
        """Clips the gradients, takes the optimizer's step and clears the gradients.

        Returns the gradient's norm before clipping. If that is not finite, no step is taken.
        """
        self.backbone.release()
        norm = 0.0
        if any(parameter.grad is not None for parameter in self._parameters):
            norm = self.backbone.clip_gradients(self.parameters(), max_grad_norm)
        if math.isfinite(norm):
            optimizer.step()
        optimizer.zero_grad()
        self.unfinished = False
        return norm

    def save(
        self,
        folder: str | Path,
        *,
        replace: bool = False,
        dtype: str = "float32",
        files: dict[str, bytes] | None = None,
    ) -> None:
        """Writes a Hugging Face model folder and any other `files`, whole or not at all.

        LoRA is merged, and also in `adapter/`. Under a `dtype` of "bfloat16", vectors stay float32, as some must.
        """
        stored_as = choose_dtype(dtype, self.device)
        save_model_folder(Path(folder), self.backbone, self.processor, replace, stored_as, files or {})

    def save_checkpoint(
        self, folder: str | Path, optimizer: torch.optim.Optimizer, files: dict[str, bytes] | None = None
    ) -> None:
        """Writes the weights, the optimizer's state and any other `files`. Any number of ranks can load the result."""
        cuts = checkpoints.cuts_file(self.backbone.weights) if self.backbone.native else {}
        checkpoints.save(Path(folder), self.state, optimizer, (files or {}) | cuts)

    def load_checkpoint(self, folder: str | Path, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Restores the weights and the optimizer's state. The optimizer keeps its settings, such as learning rates."""
        self.backbone.release()
        if optimizer is None and not self.backbone.native and checkpoints.has_cuts(Path(folder)):
            checkpoints.load_by_cuts(Path(folder), self.backbone.weights)
        else:
            checkpoints.load(Path(folder), self.state, optimizer)

    def _on_backward(self, gradient: torch.Tensor) -> torch.Tensor:
        self.unfinished = self.backbone.needs_finishing
        # FSDP averages gradients over the ranks, but the losses of the micro-batches must add up.
        return gradient * self.backbone.data_ranks

    def _model_inputs(self, layout: Layout) -> dict[str, Any]:
        """Returns the keyword arguments for the model's forward pass."""
        inputs = {"input_ids": layout.input_ids}
        positions = layout.position_ids
        if layout.images:
            if self.processor is self.tokenizer:
                raise InstarError("a segment has images, and this policy's model takes none")
            inputs |= image_inputs(self.processor, layout.images, layout.input_ids)
            if self.model.config.model_type in GRID_MODELS:
                # Also for a single sequence: left to itself, AutoModel's Qwen3.5-MoE puts an image's tokens in a row.
                positions = tree_grid_positions(self.model, layout.input_ids, inputs, layout.subtree_ends)
            elif layout.subtree_ends is None:
                return inputs  # other families may give images positions and attention of their own
        return {**inputs, "position_ids": positions, "attention_mask": self._attention_mask(layout)}

    def _attention_mask(self, layout: Layout) -> Any:
        """Returns a tree's mask, or a dict of masks if the model's layers are of several kinds. None means causal."""
        subtree_ends = layout.subtree_ends
        if subtree_ends is None or self._windows is None:
            return None
        positions = layout.position_ids[0]
        masks: dict[str, Any] = {}
        is_small = len(subtree_ends) < tree_masks.MIN_SPARSE_NODES["cuda" if subtree_ends.is_cuda else "cpu"]
        for layer_kind, window in self._windows.items():
            if is_small or self.backbone.native or self.model.config.model_type in tree_masks.NEED_DENSE_MASKS:
                masks[layer_kind] = tree_masks.dense_mask(subtree_ends, positions, window, self.dtype)
            elif self._sparse:
                masks[layer_kind] = tree_masks.block_mask(subtree_ends, positions, window)
            else:
                masks[layer_kind] = tree_masks.compact_mask(subtree_ends, positions, window)
        if len(masks) > 1:
            return masks
        (only_mask,) = masks.values()
        return only_mask


def _generation_settings(model: Any) -> Any:
    """Returns the config that has the model's stop tokens."""
    return getattr(model, "generation_config", None) or model.config.get_text_config()


def _use_automodel(loader: str, device: torch.device, is_parallel: bool) -> bool:
    """Decides between the two loaders, and refuses settings that the chosen loader cannot serve."""
    if loader not in ("auto", "transformers", "automodel"):
        raise InstarError(f"the loader must be 'auto', 'transformers' or 'automodel', not {loader!r}")
    if loader == "transformers":
        if is_parallel:
            raise InstarError("tensor, expert and context parallel training need the AutoModel loader")
        return False
    is_installed = importlib.util.find_spec("nemo_automodel") is not None
    can_run = is_installed and device.type == "cuda"
    is_needed = loader == "automodel" or is_parallel
    if is_needed and not can_run:
        raise InstarError("AutoModel, which parallel sizes above 1 need, runs only on GPUs and must be installed")
    return can_run

"""From a model's hidden states to the log-probs of chosen tokens, without a full logits tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils.checkpoint import checkpoint

from instar.models.linear import linear
from instar.policy.backbone import Backbone
from instar.sampling.draws import Draw, shape_logits
from instar.weights.table import whole
from instar_protocol.errors import InstarError

# Each chunk reads the whole head and adds to its gradient, so on a GPU a chunk needs many rows to be worth that.
LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}

# How far `OutputHead` may be from the model's own logits, as a share of the largest logit.
_FLOAT32_TOLERANCE = 1e-4
_BFLOAT16_TOLERANCE = 0.03
_CHECK_TOKENS = 4

ToLogits = Callable[[torch.Tensor], torch.Tensor]  # from hidden states [rows, hidden size] to [rows, vocabulary]


class OutputHead:
    """The model's last layer, with the scaling and soft-capping that some families apply to its result.

    Attributes:
        width: the number of logits in a row, which is the size of the model's vocabulary.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        config = model.config.get_text_config()
        layer = model.get_output_embeddings()
        self.width: int = layer.weight.shape[0]
        self._parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        self._dtype = dtype
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        self._scale = multiplier / divisor
        self._soft_cap = getattr(config, "final_logit_softcapping", None)

    def gathered(self) -> ToLogits:
        """Returns the head as a function, for use in one forward pass.

        The weights are gathered from all ranks here, once, so the ranks need not call the function equally often.
        """
        parameters = [gather_for_compute(parameter) for parameter in self._parameters]
        rounded = [parameter.detach().to(self._dtype) for parameter in parameters]
        return functools.partial(self._logits, parameters, rounded)

    def _logits(
        self, parameters: list[torch.Tensor], rounded: list[torch.Tensor], hidden: torch.Tensor
    ) -> torch.Tensor:
        weight_and_bias = [_SharedCast.apply(*pair) for pair in zip(parameters, rounded, strict=True)]
        logits = linear(hidden.to(self._dtype), *weight_and_bias)
        if self._scale != 1:
            logits = logits * self._scale
        if self._soft_cap:
            logits = torch.tanh(logits / self._soft_cap) * self._soft_cap
        return logits


class _SharedCast(torch.autograd.Function):
    """Acts as `weight.to(rounded.dtype)`, given the result `rounded` that was computed beforehand.

    Each chunk of logits applies a cast of its own, at no cost. The chunks' gradients therefore add up in the weight's
    float32. Behind a single cast they would add up in bfloat16.
    """

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        ctx.dtype = weight.dtype
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(ctx.dtype), None


@torch.no_grad()
def check_output_head(head: OutputHead, backbone: Backbone) -> None:
    """Checks the head against the model's own logits, since Instar applies the head in the model's stead."""
    input_ids = torch.arange(_CHECK_TOKENS, device=backbone.device)[None]
    output = backbone.forward({"input_ids": input_ids})
    expected = whole(output.last_logits)[0, -1].float()  # [vocabulary]
    to_logits = head.gathered()
    logits = to_logits(output.hidden[0, -1:])[0]
    error = (logits - expected).abs().max() / expected.abs().max()
    tolerance = _FLOAT32_TOLERANCE if backbone.dtype == torch.float32 else _BFLOAT16_TOLERANCE
    if error > tolerance:
        raise InstarError(f"{type(backbone.model).__name__} transforms its logits in a way that Instar does not know")


def gather_for_compute(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole of a parameter that may be sharded over ranks, in a way that gradients pass through.

    The gradient goes back to the shards as it does under FSDP: averaged over the ranks that see different tokens.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    axis_names = mesh.mesh_dim_names or [""] * mesh.ndim
    # Ranks along the tensor-parallel axis see the same tokens, so they have the same gradient.
    # Along any other axis, each rank has one term of a sum.
    placements = [Replicate() if name == "tp" else Partial() for name in axis_names]
    summed_ranks = math.prod(size for name, size in zip(axis_names, mesh.shape, strict=True) if name != "tp")

    def average(gradient: torch.Tensor) -> torch.Tensor:
        return gradient / summed_ranks

    gathered = tensor.full_tensor(grad_placements=placements)
    if gathered.requires_grad:
        gathered.register_hook(average)
    return gathered


def chosen_logprobs(
    head: ToLogits,
    vocabulary: int,
    hidden: torch.Tensor,
    predictors: torch.Tensor,
    token_ids: torch.Tensor,
    temperatures: torch.Tensor,
    entropy: bool = False,
    draws: Sequence[Draw | None] | None = None,
) -> torch.Tensor:
    """Computes log_softmax(head(hidden[predictor]) / temperature)[token_id] for each token, in chunks of logits.

    Args:
        head: turns hidden states into logits.
        vocabulary: the number of logits in a row.
        hidden: [inputs, hidden size], the model's last hidden states.
        predictors: [tokens], the index of the input that predicts each token.
        token_ids: [tokens].
        temperatures: [tokens].
        entropy: whether to compute the entropy of each token's distribution too.
        draws: for each token, what else shaped its distribution, if anything did.

    Returns:
        The log-probs as a column [tokens, 1], in float32. With `entropy`, the entropies are a second column.
    """
    token_rows, row_tokens = _share_rows(predictors, temperatures, draws)
    row_hidden = hidden[predictors[row_tokens]]  # [rows, hidden size]
    row_temperatures = temperatures[row_tokens]  # [rows]
    row_draws = [draws[token] for token in row_tokens.tolist()] if draws else []

    score_rows = functools.partial(_score_rows, head, entropy)
    rows_per_chunk = max(1, LOGITS_PER_CHUNK["cuda" if hidden.is_cuda else "cpu"] // vocabulary)
    if len(row_tokens) <= rows_per_chunk:
        return score_rows(row_draws, row_hidden, row_temperatures, token_rows, token_ids)

    scores = temperatures.new_empty(len(token_ids), 2 if entropy else 1)
    chunks = zip(row_hidden.split(rows_per_chunk), row_temperatures.split(rows_per_chunk), strict=True)
    for index, (chunk_hidden, chunk_temperatures) in enumerate(chunks):
        in_chunk = token_rows // rows_per_chunk == index  # [tokens]
        rows_within_chunk = token_rows[in_chunk] % rows_per_chunk
        score_chunk = functools.partial(score_rows, row_draws[index * rows_per_chunk : (index + 1) * rows_per_chunk])
        # The backward pass computes each chunk's logits again, so only one chunk exists at a time.
        scores[in_chunk] = checkpoint(
            score_chunk, chunk_hidden, chunk_temperatures, rows_within_chunk, token_ids[in_chunk], use_reentrant=False
        )
    return scores


def _share_rows(
    predictors: torch.Tensor, temperatures: torch.Tensor, draws: Sequence[Draw | None] | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's row of logits [tokens], and one of each row's tokens [rows].

    Plain tokens that follow the same input at the same temperature share a row. A shaped token has its own.
    """
    count = len(predictors)
    indexes = torch.arange(count, device=predictors.device)
    _, variants = temperatures.unique(return_inverse=True)  # each is below `count`
    if draws:
        is_shaped = torch.tensor([draw is not None for draw in draws], device=predictors.device)
        variants = torch.where(is_shaped, count + indexes, variants)
    row_keys, token_rows = (predictors * 2 * count + variants).unique(return_inverse=True)
    row_tokens = torch.zeros_like(row_keys).scatter_reduce_(0, token_rows, indexes, "amax")
    return token_rows, row_tokens


def _score_rows(
    head: ToLogits,
    entropy: bool,
    row_draws: list[Draw | None],  # for each row, or empty if none is shaped
    row_hidden: torch.Tensor,  # [rows, hidden size]
    row_temperatures: torch.Tensor,  # [rows]
    token_rows: torch.Tensor,  # [tokens], the row of logits that each token was drawn from
    token_ids: torch.Tensor,  # [tokens]
) -> torch.Tensor:
    """Does the work of `chosen_logprobs` for rows whose logits fit in memory together."""
    shape = functools.partial(shape_logits, draws=row_draws) if row_draws else torch.Tensor.float
    # In one expression, so that each intermediate tensor of [rows, vocabulary] is freed as early as possible.
    logprobs = (shape(head(row_hidden)) / row_temperatures[:, None]).log_softmax(-1)
    if not entropy:
        return torch.stack([logprobs[token_rows, token_ids]], 1)
    finite = logprobs.nan_to_num(nan=math.nan, neginf=0) if row_draws else logprobs  # 0 times -inf would be NaN
    entropies = -(logprobs.exp() * finite).sum(-1)[token_rows]
    return torch.stack([logprobs[token_rows, token_ids], entropies], 1)

"""From a model's hidden states to the log-probs of chosen tokens, without a full logits tensor."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils.checkpoint import checkpoint

from instar.models.linear import linear

# Each chunk reads the whole head and adds to its gradient, so on a GPU it needs many rows to be worth that.
LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}


class OutputHead:
    """The model's last layer, with what some families do to its result."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        config, layer = model.config.get_text_config(), model.get_output_embeddings()
        self.width: int = layer.weight.shape[0]
        self._tensors = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None]
        self._dtype = dtype
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    def gathered(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """Gathers the weights once, so that ranks need not apply the head equally often."""
        weights = [gather_for_compute(tensor) for tensor in self._tensors]
        rounded = [weight.detach().to(self._dtype) for weight in weights]

        def head(hidden: torch.Tensor) -> torch.Tensor:
            tensors = [_Rounded.apply(*pair) for pair in zip(weights, rounded, strict=True)]
            logits = linear(hidden.to(self._dtype), *tensors)
            if self._scale != 1:
                logits = logits * self._scale
            return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

        return head


class _Rounded(torch.autograd.Function):
    """A cast whose result is at hand. With one for each chunk, the chunks' gradients add up in the weight's float32."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        ctx.dtype = weight.dtype
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(ctx.dtype), None


def gather_for_compute(tensor: torch.Tensor) -> torch.Tensor:
    """Its gradient goes back to the shards as FSDP's does: averaged over the ranks that see other tokens."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    same_tokens = [name == "tp" for name in mesh.mesh_dim_names or [""] * mesh.ndim]
    whole = tensor.full_tensor(grad_placements=[Replicate() if same else Partial() for same in same_tokens])
    if whole.requires_grad:
        divisor = math.prod(size for size, same in zip(mesh.shape, same_tokens, strict=True) if not same)
        whole.register_hook(lambda gradient: gradient / divisor)
    return whole


def chosen_logprobs(
    head: Callable[[torch.Tensor], torch.Tensor],
    vocabulary: int,
    hidden: torch.Tensor,  # [inputs, size]
    predictors: torch.Tensor,  # [tokens], like token_ids and temperatures
    token_ids: torch.Tensor,
    temperatures: torch.Tensor,
    entropy: bool = False,
) -> torch.Tensor:
    """A row for each token: its log-prob and, if asked for, the entropy of its distribution."""

    def score(states: torch.Tensor, heat: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logprobs = (head(states).float() / heat[:, None]).log_softmax(-1)
        entropies = [-(logprobs.exp() * logprobs).sum(-1)[rows]] if entropy else []
        return torch.stack([logprobs[rows, ids], *entropies], 1)

    # Tokens that follow the same node at the same temperature share one row of logits.
    heats, heat_ids = temperatures.unique(return_inverse=True)
    kinds = max(len(heats), 1)
    keys, rows = (predictors * kinds + heat_ids).unique(return_inverse=True)
    states, heat = hidden[keys // kinds], heats[keys % kinds]

    size = max(1, LOGITS_PER_CHUNK["cuda" if hidden.is_cuda else "cpu"] // vocabulary)
    if len(keys) <= size:
        return score(states, heat, rows, token_ids)
    logprobs = temperatures.new_empty(len(token_ids), 1 + entropy)
    for index, chunk in enumerate(zip(states.split(size), heat.split(size), strict=True)):
        here = rows // size == index
        # The backward pass computes each chunk's logits again, so only one chunk exists at a time.
        logprobs[here] = checkpoint(score, *chunk, rows[here] % size, token_ids[here], use_reentrant=False)
    return logprobs

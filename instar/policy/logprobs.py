"""From a model's hidden states to the log-probs of chosen tokens, without a full logits tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 2**25


def output_head(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The model's last layer, with what some families do to its result."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def head(hidden: torch.Tensor) -> torch.Tensor:
        logits = model.get_output_embeddings()(hidden)
        if scale != 1:
            logits = logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    return head


def chosen_logprobs(
    head: Callable[[torch.Tensor], torch.Tensor],
    vocabulary: int,
    hidden: torch.Tensor,  # [inputs, size]
    predictors: torch.Tensor,  # [tokens], like token_ids and temperatures
    token_ids: torch.Tensor,
    temperatures: torch.Tensor,
) -> torch.Tensor:
    def score(
        states: torch.Tensor, heat: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        return (head(states).float() / heat[:, None]).log_softmax(-1)[rows, ids]

    # Tokens that follow the same node at the same temperature share one row of logits.
    heats, heat_ids = temperatures.unique(return_inverse=True)
    keys, rows = (predictors * len(heats) + heat_ids).unique(return_inverse=True)
    states, heat = hidden[keys // len(heats)], heats[keys % len(heats)]

    size = max(1, LOGITS_PER_CHUNK // vocabulary)
    if len(keys) <= size:
        return score(states, heat, rows, token_ids)
    logprobs = temperatures.new_empty(len(token_ids))
    for index, chunk in enumerate(zip(states.split(size), heat.split(size), strict=True)):
        here = rows // size == index
        # The backward pass computes each chunk's logits again, so only one chunk exists at a time.
        logprobs[here] = checkpoint(score, *chunk, rows[here] % size, token_ids[here], use_reentrant=False)
    return logprobs

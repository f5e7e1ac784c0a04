"""The value head: a linear layer on the policy's last hidden states, kept as one vector of weights and then a bias."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from instar.policy.logprobs import gather_for_compute


def new_value_head(model: Any) -> torch.nn.Parameter:
    """Returns a value head [hidden size + 1], on the same device as the model's output head and sharded like it.

    It starts at 0, so that it cannot disturb the layers below before it has learnt something.
    """
    output_weight = model.get_output_embeddings().weight  # [vocabulary, hidden size]
    zeros = torch.zeros(output_weight.shape[1] + 1, device=output_weight.device)
    if isinstance(output_weight, DTensor):
        zeros = distribute_tensor(zeros, output_weight.device_mesh, output_weight.placements)
    return torch.nn.Parameter(zeros)


def predict_values(value_head: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """Returns a value [tokens] in float32 for each hidden state [tokens, hidden size]."""
    whole = gather_for_compute(value_head)
    weights = whole[:-1]
    bias = whole[-1]
    return hidden.float() @ weights + bias

"""The load-balancing loss of a mixture of experts, for each sequence, so that packing cannot change it."""

import torch

from instar.models.experts import RouterChoice
from instar.policy.micro_batch import MicroBatch


def load_balance(choices: list[RouterChoice], micro_batch: MicroBatch) -> torch.Tensor:
    """Returns, for each trained token [tokens], its sequence's loss as a mean over the layers.

    A layer's loss is E * sum(f * p) over its E experts. f is an expert's share of the sequence's choices, and p is
    its mean probability. So even use gives 1.
    """
    input_weights = _input_weights(micro_batch)  # [sequences, inputs]
    by_layer = []
    for choice in choices:
        probabilities = choice.probabilities()  # [inputs, experts]
        top_k = choice.experts.shape[1]
        chosen = torch.zeros_like(probabilities).scatter_(1, choice.experts, 1 / top_k)
        products = (input_weights @ chosen) * (input_weights @ probabilities)  # [sequences, experts]
        by_layer.append(probabilities.shape[1] * products.sum(1))
    return torch.stack(by_layer).mean(0)[micro_batch.sequence_ids]


def _input_weights(micro_batch: MicroBatch) -> torch.Tensor:
    """Returns the matrix that takes the mean over each sequence's inputs, be they in a row or on a tree's path."""
    layout = micro_batch.layout
    _, lengths = micro_batch.sequence_ids.unique_consecutive(return_counts=True)
    last_inputs = layout.predictors[lengths.cumsum(0) - 1, None]  # [sequences, 1]

    inputs = torch.arange(layout.input_ids.numel(), device=last_inputs.device)
    row_length = layout.input_ids.shape[1]
    row_ends = (inputs // row_length + 1) * row_length
    ends = row_ends if layout.subtree_ends is None else layout.subtree_ends
    is_in_sequence = (inputs <= last_inputs) & (last_inputs < ends)
    return is_in_sequence / is_in_sequence.sum(1, keepdim=True)

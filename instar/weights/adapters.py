"""LoRA in a push. The adapters travel apart from the frozen weights, and each engine rank merges the two.

So an engine that keeps a copy of the frozen weights needs only the adapters of each later version.
"""

import itertools

import torch

from instar.weights.shards import Piece, Pieces, plan_buckets, whole_tensors
from instar_protocol.messages import TensorSpec, VersionReady


def factor_names(weight_name: str) -> tuple[str, str]:
    """Returns the names under which an adapted weight's A [rank, inputs] and B [outputs, rank] travel."""
    return f"{weight_name}.lora_A", f"{weight_name}.lora_B"


def adapter_buckets(offer: VersionReady) -> list[list[Piece]]:
    """Lays out A and B of each of the offer's adapters, in the dtype of the weight that they adapt."""
    weights = {spec.name: spec for spec in offer.tensors}
    factors = []
    for adapter in offer.adapters:
        weight = weights[adapter.name]
        outputs, inputs = weight.shape
        name_a, name_b = factor_names(adapter.name)
        factors.append(TensorSpec(name_a, weight.dtype, [adapter.rank, inputs]))
        factors.append(TensorSpec(name_b, weight.dtype, [outputs, adapter.rank]))
    return plan_buckets(factors)


def push_layout(offer: VersionReady) -> list[list[Piece]]:
    """Returns the pieces of each of a push's buckets. Adapters come first, so that weights are merged as they come."""
    return adapter_buckets(offer) + plan_buckets(offer.tensors)


def merged(pieces: Pieces, offer: VersionReady) -> Pieces:
    """Takes the pieces of all buckets of a push, and yields those of the model's weights with the adapters added."""
    factor_count = sum(map(len, adapter_buckets(offer)))
    factors = dict(whole_tensors(itertools.islice(pieces, factor_count)))
    adapters = {adapter.name: adapter for adapter in offer.adapters}
    for piece, rows in pieces:
        if adapter := adapters.get(piece.spec.name):
            matrix_a, matrix_b = (factors[name].float() for name in factor_names(adapter.name))
            rows_of_b = matrix_b[piece.first_row : piece.first_row + len(rows)]
            rows = torch.addmm(rows.float(), rows_of_b, matrix_a, alpha=adapter.scale).to(rows.dtype)
        yield piece, rows

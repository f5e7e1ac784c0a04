"""Rotary positions for Qwen's vision models, in which an image's tokens lie on a grid and not in a row.

Each token has three positions: in time, height and width.
"""

from typing import Any

import torch

GRID_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def grid_positions(model: Any, input_ids: torch.Tensor, inputs: dict[str, Any], path: torch.Tensor) -> torch.Tensor:
    """Returns the positions [3, path length] of one sequence's tokens, which lie somewhere in a row of inputs.

    Args:
        model: one of `GRID_MODELS`.
        input_ids: [1, length], the row.
        inputs: the row's `image_inputs`.
        path: [path length], the indexes of the sequence's tokens in the row. It has all or none of an image's tokens.
    """
    grids = inputs["image_grid_thw"]  # [images, 3], each image's size in patches
    token_types = inputs["mm_token_type_ids"]  # [1, length], 0 for text
    patches_per_token = model.config.vision_config.spatial_merge_size**2
    token_counts = grids.prod(-1) // patches_per_token  # [images]
    image_tokens = token_types[0].nonzero()[:, 0]  # the indexes in the row of all images' tokens
    image_starts = image_tokens[token_counts.cumsum(0) - token_counts]  # [images]
    is_on_path = torch.isin(image_starts, path)
    positions, _ = model.model.get_rope_index(
        input_ids[:, path], mm_token_type_ids=token_types[:, path], image_grid_thw=grids[is_on_path]
    )
    return positions[:, 0]


def tree_grid_positions(
    model: Any, input_ids: torch.Tensor, inputs: dict[str, Any], subtree_ends: torch.Tensor | None
) -> torch.Tensor:
    """Returns the positions [3, 1, nodes] of all nodes of a prefix tree, by `grid_positions` of each path to a leaf.

    `subtree_ends` [nodes] is as in a micro-batch's layout. None stands for a single sequence.
    """
    nodes = torch.arange(input_ids.shape[1], device=input_ids.device)
    if subtree_ends is None:
        subtree_ends = torch.full_like(nodes, len(nodes))
    positions = nodes.new_empty(3, 1, len(nodes))
    leaves = nodes[subtree_ends == nodes + 1]
    for leaf in leaves:
        path = nodes[(nodes <= leaf) & (leaf < subtree_ends)]
        positions[:, 0, path] = grid_positions(model, input_ids, inputs, path)
    return positions

"""Rotary positions for Qwen's vision models, in which an image's tokens lie on a grid and not in a row."""

from typing import Any

import torch

GRID_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def grid_positions(model: Any, input_ids: torch.Tensor, inputs: dict[str, Any], path: torch.Tensor) -> torch.Tensor:
    """Time, height and width of the tokens along one path through a row: [3, len(path)].

    `inputs` are the row's `image_inputs`, and `path` indexes a sequence's tokens in it, with each image whole.
    """
    grids, token_types = inputs["image_grid_thw"], inputs["mm_token_type_ids"]
    sizes = grids.prod(-1) // model.config.vision_config.spatial_merge_size**2
    first_tokens = token_types[0].nonzero()[:, 0][sizes.cumsum(0) - sizes]
    on_path = torch.isin(first_tokens, path)
    positions, _ = model.model.get_rope_index(
        input_ids[:, path], mm_token_type_ids=token_types[:, path], image_grid_thw=grids[on_path]
    )
    return positions[:, 0]


def tree_grid_positions(
    model: Any, input_ids: torch.Tensor, inputs: dict[str, Any], ends: torch.Tensor | None
) -> torch.Tensor:
    """The same for each node of a prefix tree with these `subtree_ends`, or of one sequence: [3, 1, nodes]."""
    nodes = torch.arange(input_ids.shape[1], device=input_ids.device)
    ends = torch.full_like(nodes, len(nodes)) if ends is None else ends
    positions = nodes.new_empty(3, 1, len(nodes))
    for leaf in nodes[ends == nodes + 1]:
        path = nodes[(nodes <= leaf) & (leaf < ends)]
        positions[:, 0, path] = grid_positions(model, input_ids, inputs, path)
    return positions

"""The two forms in which a micro-batch's sequences enter the model: a prefix tree, or padded rows.

Take the segments `A B C D` and `A B E F`, in which the last two tokens train. D and F predict nothing that trains, so
they are no inputs. Padded rows compute the shared prefix `A B` twice, and a tree computes it once:

                    padded rows         prefix tree
    input_ids       A B C               A B C E
                    A B E
    position_ids    0 1 2               0 1 2 2
                    0 1 2
    subtree_ends    None                4 4 3 4
    predictors      1 2 4 5             1 2 1 3         (of the tokens C, D, E and F)
"""

from dataclasses import dataclass

import numpy as np
import torch

from instar.policy.sequences import TrainingSequence, shared_prefix_lengths
from instar_protocol.messages import Image


@dataclass
class Layout:
    """The model's inputs for one micro-batch. Below, `inputs` is rows times length.

    Attributes:
        input_ids: [rows, length]. A prefix tree is a single row, with its nodes in depth-first order.
        position_ids: [rows, length], each input's position in its own segment.
        subtree_ends: [inputs], the index just past each node's last descendant. So node i attends to node j if
            j <= i < subtree_ends[j]. None if plain causal attention is right: for rows, and for a tree with no branch.
        predictors: [tokens], for each trained token the index of the input that predicts it, in the flattened rows.
        experts: [inputs, layers, top-k], the routes to replay. None if the engine recorded none.
        images: the images among the inputs, in order.
        recomputes: whether the pass needs activation checkpointing, since some rank has more inputs than the budget.
    """

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    subtree_ends: torch.Tensor | None
    predictors: torch.Tensor
    experts: torch.Tensor | None
    images: list[Image]
    recomputes: bool = False


def tree_layout(sequences: list[TrainingSequence], device: torch.device) -> Layout:
    """Merges the sequences into one prefix tree. They must be sorted, so that those with a common prefix are adjacent.

    Each sequence reuses the nodes that it shares with the sequence before it, and appends the rest as new nodes.
    """
    input_ids = []
    positions = []
    predictors = []
    routes = []
    images = []
    subtree_ends = np.zeros(sum(sequence.length for sequence in sequences), np.int64)  # room for a tree with no sharing
    node_count = 0
    path = np.empty(0, np.int64)  # [length], the node of each input of the latest sequence

    for sequence, shared in zip(sequences, shared_prefix_lengths(sequences), strict=True):
        new_nodes = node_count + np.arange(sequence.length - shared)
        node_count += len(new_nodes)
        path = np.concatenate([path[:shared], new_nodes])
        subtree_ends[path] = node_count  # each node on the path is an ancestor of the newest node
        predictors.append(path[sequence.trained - 1])

        input_ids.append(sequence.input_ids[shared:])
        positions.append(np.arange(shared, sequence.length))
        images += [image for image in sequence.images if image.start >= shared]
        sequence_routes = sequence.routes
        if sequence_routes is not None:
            routes.append(sequence_routes[shared:].astype(np.int64))

    has_branches = len(path) < node_count
    return Layout(
        input_ids=join_to_tensor(input_ids, device).long()[None],
        position_ids=join_to_tensor(positions, device)[None],
        subtree_ends=join_to_tensor([subtree_ends[:node_count]], device) if has_branches else None,
        predictors=join_to_tensor(predictors, device),
        experts=join_to_tensor(routes, device) if routes else None,
        images=images,
    )


def padded_layout(sequences: list[TrainingSequence], device: torch.device) -> Layout:
    """Gives each sequence a row. The first sequence must be the longest, and a sequence with images must be alone."""
    length = sequences[0].length
    rows = []
    predictors = []
    routes = []
    for row, sequence in enumerate(sequences):
        # Padding repeats the last input. It comes after the real inputs, where a causal model cannot see it.
        padded = np.minimum(np.arange(length), sequence.length - 1)  # [length], indexes into the sequence's inputs
        rows.append(sequence.input_ids[padded][None])
        predictors.append(row * length + sequence.trained - 1)
        sequence_routes = sequence.routes
        if sequence_routes is not None:
            routes.append(sequence_routes[padded].astype(np.int64))

    input_ids = join_to_tensor(rows, device).long()
    return Layout(
        input_ids=input_ids,
        position_ids=torch.arange(length, device=device).expand_as(input_ids),
        subtree_ends=None,
        predictors=join_to_tensor(predictors, device),
        experts=join_to_tensor(routes, device) if routes else None,
        images=sequences[0].images,
    )


def join_to_tensor(arrays: list[np.ndarray], device: torch.device) -> torch.Tensor:
    """Concatenates the arrays along their first axis, into a tensor on the device."""
    return torch.from_numpy(np.concatenate(arrays)).to(device)

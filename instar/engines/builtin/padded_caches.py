"""Joins the caches of Transformers' models along their rows. Shorter rows are padded on the left."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

_PADDABLE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
)
_STATES = ("conv_states", "recurrent_states")  # of a recurrent layer: dicts of tensors [rows, ...], or of None


def can_pad(model: Any, cache: Any) -> bool:
    """Returns whether all of the model's state is in a cache that this module knows, and padding changes nothing."""
    takes_padding = {"attention_mask", "position_ids"} <= inspect.signature(model.forward).parameters.keys()
    has_chunks = getattr(model.config.get_text_config(), "attention_chunk_size", None)  # which count from the left
    if not takes_padding or has_chunks or type(cache) is not DynamicCache:
        return False
    return all(type(layer) in _PADDABLE_LAYERS for layer in cache.layers)


def join_caches(caches: list[Any]) -> None:
    """Appends the other caches' rows to the first cache."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        first = layers[0]
        if getattr(first, "keys", None) is not None:
            first.keys = _join_padded([layer.keys for layer in layers])
            first.values = _join_padded([layer.values for layer in layers])
        if hasattr(first, "cumulative_length"):  # a sliding window's count of all that it has seen
            first.cumulative_length = max(layer.cumulative_length for layer in layers)
        for name in _STATES:
            states = getattr(first, name, {})
            for index in [index for index, state in states.items() if state is not None]:
                states[index] = torch.cat([getattr(layer, name)[index] for layer in layers])


def keep_rows(cache: Any, rows: torch.Tensor, length: int) -> None:
    """Leaves the cache with these rows, which may repeat. None of them may have more than `length` tokens."""
    cache.reorder_cache(rows)
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            layer.keys = layer.keys[:, :, -length:]
            layer.values = layer.values[:, :, -length:]
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = length


def _join_padded(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each tensor is [rows, heads, tokens, head size]."""
    length = max(tensor.shape[2] for tensor in tensors)
    return torch.cat([torch.nn.functional.pad(tensor, (0, 0, length - tensor.shape[2], 0)) for tensor in tensors])

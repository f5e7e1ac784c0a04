"""The difference between two versions of a bucket. Values are copied and never added, so no bit can drift."""

import torch

_LONGEST_GAP = 255  # fits a byte


def changes(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The 16-bit words that differ, then a byte for each one's distance from the last. If that is no less: `new`."""
    words = new.view(torch.int16)
    differs = old.view(torch.int16) != words
    differs[::_LONGEST_GAP] = True
    places = differs.nonzero()[:, 0]
    if 3 * len(places) >= len(new):
        return new
    return torch.cat([words[places].view(torch.uint8), places.diff(prepend=places[:1]).to(torch.uint8)])


def apply_changes(bucket: torch.Tensor, delta: torch.Tensor) -> None:
    if len(delta) == len(bucket):
        bucket.copy_(delta)
    else:
        words, gaps = delta.to(bucket.device).tensor_split([len(delta) // 3 * 2])
        bucket.view(torch.int16)[gaps.cumsum(0)] = words.view(torch.int16)

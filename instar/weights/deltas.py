"""The difference between two versions of a bucket. Values are copied and never added, so no bit can drift.

A delta is a uint8 tensor: n 16-bit words, and then n bytes that each give a word's distance from the word before.
Where that would save nothing, the delta is the new bucket itself. Its length tells the two forms apart.
"""

import torch

_LONGEST_GAP = 255  # fits a byte
_WORD_BYTES = 2
_BYTES_PER_CHANGE = _WORD_BYTES + 1  # the word and its distance


def changes(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Returns the delta that turns `old` into `new`. Both are uint8 buckets of the same shape [bytes]."""
    words = new.view(torch.int16)
    is_sent = old.view(torch.int16) != words
    is_sent[::_LONGEST_GAP] = True
    places = is_sent.nonzero()[:, 0]
    if _BYTES_PER_CHANGE * len(places) >= len(new):
        return new
    sent_words = words[places].view(torch.uint8)
    gaps = places.diff(prepend=places[:1]).to(torch.uint8)
    return torch.cat([sent_words, gaps])


def apply_changes(bucket: torch.Tensor, delta: torch.Tensor) -> None:
    """Turns the old bucket into the new one, in place."""
    if len(delta) == len(bucket):
        bucket.copy_(delta)
        return
    count = len(delta) // _BYTES_PER_CHANGE
    words, gaps = delta.to(bucket.device).tensor_split([count * _WORD_BYTES])
    places = gaps.cumsum(0)
    bucket.view(torch.int16)[places] = words.view(torch.int16)

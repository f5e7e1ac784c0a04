"""Shows that an engine holds the very bits that the trainer pushed.

The trainer states a checksum for each bucket, which the engine compares with what arrived. After loading, the engine
reads its own parameters back and compares them with what arrived, tensor by tensor.
"""

import functools

import torch

from instar_protocol.errors import InstarError

# A prime, so that rows or tensors which swap places land in other columns.
_COLUMNS = 509
_WORD_BYTES = 8
_MIXING_SHIFT = 29
_NAMES_SHOWN = 5


class WrongWeights(InstarError):
    """An engine received a whole push, and its model has other weights. That is a bug, so a retry would not help."""


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an int64 scalar of the tensor's bits and their order, made in one pass on the tensor's own device.

    A plain sum would not do. An update moves a few bfloat16 values by one step, as many up as down.
    """
    sums = _column_sums(tensor)
    mixed = sums ^ (sums >> _MIXING_SHIFT)  # the product carries a change only upwards, so bring high bits down too
    return (mixed * _column_weights(tensor.device)).sum()


def _column_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Lays the tensor's 64-bit words out in rows of `_COLUMNS`, and returns the sum of the rows: [_COLUMNS]."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if len(data) % _WORD_BYTES or data.storage_offset() % _WORD_BYTES or not len(data):
        data = torch.cat([data, data.new_zeros(_WORD_BYTES - len(data) % _WORD_BYTES)])
    words = data.view(torch.int64)
    in_whole_rows = len(words) - len(words) % _COLUMNS
    sums = words[:in_whole_rows].view(-1, _COLUMNS).sum(0)
    sums[: len(words) - in_whole_rows] += words[in_whole_rows:]
    return sums


@functools.cache
def _column_weights(device: torch.device) -> torch.Tensor:
    """Returns odd numbers [_COLUMNS] that are the same in every process."""
    weights = torch.randint(2**62, (_COLUMNS,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * weights + 1).to(device)


class ReadBack:
    """Notes what each part of an engine's weights should hold while a push streams by, and then looks."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._targets: list[torch.Tensor] = []
        self._expected: list[torch.Tensor] = []

    def expect(self, name: str, pushed: torch.Tensor, target: torch.Tensor) -> None:
        """`target` is a view of the engine's weights, and `pushed` the values of the same shape that belong there."""
        self._names.append(name)
        self._targets.append(target)
        self._expected.append(_column_sums(pushed.to(target.device, target.dtype)))

    def matches(self) -> list[bool]:
        """Returns for each call of `expect`, in order, whether its target now has the pushed values."""
        if not self._targets:
            return []
        # All are compared at once, since a mixture of experts has tens of thousands and each GPU kernel costs a launch.
        device = self._targets[0].device  # offloaded weights may lie on another one than the rest
        found = torch.stack([_column_sums(target).to(device) for target in self._targets])
        expected = torch.stack([sums.to(device) for sums in self._expected])
        return (found == expected).all(1).tolist()

    def verify(self) -> None:
        """Raises WrongWeights with the names of the tensors that differ."""
        if wrong := [name for name, matches in zip(self._names, self.matches(), strict=True) if not matches]:
            raise WrongWeights(f"it holds other values than were pushed for {some_of(wrong)}")


def some_of(names: list[str]) -> str:
    """Joins the first few distinct names, for a message."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _NAMES_SHOWN} more" if len(distinct) > _NAMES_SHOWN else ""
    return ", ".join(distinct[:_NAMES_SHOWN]) + more

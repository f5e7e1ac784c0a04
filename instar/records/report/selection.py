"""Chooses the groups that fit into a report.

Three kinds are thinned out separately: training groups, evaluations, and groups with failures. So rare failures stay,
and a held-out prompt stays in all evaluations or in none.
"""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from instar.records.decoding import Decoder
from instar.records.report.groups import View, group_view
from instar.records.subscription import subscribe
from instar_protocol.messages import Group
from instar_protocol.seeds import derive_seed

_MAX_PAGE_BYTES = 10_000_000
_GROUPS_BYTES = _MAX_PAGE_BYTES * 0.6  # compressed, which leaves room for base64 and the curves
# A browser handles so many briskly.
_MAX_GROUPS = 2000
_MAX_TOKENS = 3_000_000
_MAX_GROUP_SHARE = 0.25  # of a run's room


@dataclass(frozen=True)
class GroupSample:
    """An even sample of a run's groups."""

    groups: list[View]
    total: int  # how many groups the run has


@dataclass(frozen=True)
class _FittedGroup:
    view: View
    share: float  # of the page
    position: int  # among all the run's groups


@dataclass
class _Pool:
    """Keeps the groups whose numbers are multiples of `stride`."""

    stride: int = 1
    offered: int = 0
    share: float = 0.0
    kept: list[tuple[int, _FittedGroup]] = field(default_factory=list)

    def add(self, number: int, group: _FittedGroup) -> None:
        self.kept.append((number, group))
        self.share += group.share

    def halve(self) -> None:
        if any(number for number, _ in self.kept):
            self.stride *= 2
            self.kept = [(number, group) for number, group in self.kept if number % self.stride == 0]
        else:  # one prompt's evaluations alone are too many
            self.kept = self.kept[::2]
        self.share = sum(group.share for _, group in self.kept)


def sample_groups(folder: Path, room: float = 1.0) -> GroupSample:
    """Returns every group of the run, or every second, or every fourth: whichever fits that share of the page."""
    decoder = None  # a run with no groups may have no tokenizer yet
    pools = {kind: _Pool() for kind in ("train", "eval", "failed")}
    prompt_numbers: dict[int, int] = {}  # of the held-out prompts, by digest
    total = 0
    for total, record in enumerate(subscribe(folder, follow=False), 1):
        numbers = _numbers(record.group, pools, prompt_numbers)
        wanted_by = [kind for kind, number in numbers.items() if number % pools[kind].stride == 0]
        if not wanted_by:
            continue
        decoder = decoder or Decoder(folder)
        view = group_view(record, decoder) | {"heldOut": numbers.get("eval")}
        group = _FittedGroup(view, _fit(view, _MAX_GROUP_SHARE * room), total)
        for kind in wanted_by:
            pools[kind].add(numbers[kind], group)
        while sum(pool.share for pool in pools.values()) > room:
            max(pools.values(), key=lambda pool: pool.share).halve()

    by_position = {group.position: group.view for pool in pools.values() for _, group in pool.kept}
    return GroupSample([by_position[position] for position in sorted(by_position)], total)


def _numbers(group: Group, pools: dict[str, _Pool], prompt_numbers: dict[int, int]) -> dict[str, int]:
    """Returns the group's number in each pool that it belongs to. An evaluation's is that of its prompt."""
    numbers = {}
    if group.purpose == "eval":
        numbers["eval"] = prompt_numbers.setdefault(derive_seed(group.prompt), len(prompt_numbers))
    if group.failed or not numbers:
        kind = "failed" if group.failed else "train"
        numbers[kind] = pools[kind].offered
        pools[kind].offered += 1
    return numbers


def _fit(group: View, max_share: float) -> float:
    """Halves a group's episodes until it fits, and returns its share of the page. Images go with the last episode."""
    share = _page_share(group)
    while share >= max_share and (group["episodes"] or group["images"]):
        group["episodes"] = group["episodes"][: len(group["episodes"]) // 2]
        if not group["episodes"]:
            group["images"] = []
        share = _page_share(group)
    return min(share, max_share)


def _page_share(group: View) -> float:
    """Returns the group's share of whichever of the page's limits it uses most."""
    tokens = 0
    for episode in group["episodes"]:
        tokens += sum(len(segment["pieces"]) for segment in episode["segments"])
    size = len(zlib.compress(msgspec.json.encode(group), level=1))
    return max(size / _GROUPS_BYTES, tokens / _MAX_TOKENS, 1 / _MAX_GROUPS)

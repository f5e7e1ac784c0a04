"""A batch's shares. tests/policy/test_ranks.py and tests/services/cli train on them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instar import Batch, Episode, Group, InstarError, Policy, Prompt
from instar.run.shares import deal
from tiny import segment, tiny_model, tiny_tokenizer


def group(name, length, rewards, players=("",)):
    played = segment([3] * length, [0] + [1] * (length - 1))
    episodes = [Episode(name, each, each, "done", [played], [], player=who) for who in players for each in rewards]
    return Group(name, "train", Prompt(name), episodes)


@given(st.lists(st.tuples(st.integers(2, 99), st.booleans()), min_size=4, max_size=30), st.integers(2, 4))
def test_each_task_is_in_one_share_and_no_share_has_much_more_to_train(drawn, count):
    groups = [group(f"t{n}", length, [0.0, float(is_varied)], "ab") for n, (length, is_varied) in enumerate(drawn)]
    batch = Batch(7, 6, groups, 8)
    shares = deal(batch, count)
    assert sorted(id(each) for share in shares for each in share.groups) == sorted(map(id, batch.groups))
    assert sum(len({each.task_id for each in share.groups}) for share in shares) == len(groups)
    for index, share in enumerate(shares):
        assert share.groups and share.share.first_group == sum(len(each.groups) for each in shares[:index])

    def trained_length(share):
        varied = [each for each in share.groups if each.episodes[1].reward and each.episodes[1].player == "a"]
        return sum(len(each.episodes[0].segments[0].token_ids) for each in varied)

    lengths = [trained_length(share) for share in shares]
    assert max(lengths) - min(lengths) <= max(length for length, _ in drawn)


def test_a_policy_with_other_ranks_refuses_a_share():
    share, _ = deal(Batch(1, 0, [group("a", 3, [0.0]), group("b", 3, [1.0])], 8), 2)
    with pytest.raises(InstarError, match="2 shares, and this policy 1"):
        Policy.wrap(tiny_model(), tiny_tokenizer()).pack(share, torch.ones(1, dtype=torch.bool))

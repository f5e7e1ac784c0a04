"""A batch's shares. tests/policy/test_ranks.py and tests/services/cli train on them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instar import Batch, Episode, Group, InstarError, Policy, Prompt
from instar.run.shares import deal
from tiny import segment, tiny_model, tiny_tokenizer


def group(name, length, rewards):
    played = segment([3] * length, [0] + [1] * (length - 1))
    episodes = [Episode(name, each, each, "done", [played], []) for each in rewards]
    return Group(name, "train", Prompt(name), episodes)


@given(
    st.lists(st.tuples(st.integers(2, 99), st.booleans()), min_size=4, max_size=40),
    st.integers(2, 4),
    st.integers(1, 3),
)
def test_each_group_keeps_its_number_and_each_minibatch_is_spread_evenly(drawn, count, minibatches):
    batch = Batch(7, 6, [group(f"t{n}", length, [0.0, float(varies)]) for n, (length, varies) in enumerate(drawn)], 8)
    shares = deal(batch, count, minibatches)
    assert sorted(number for share in shares for number in share.share.group_numbers) == list(range(len(drawn)))
    for share in shares:
        assert share.groups and [each.task_id for each in share.groups] == [f"t{n}" for n in share.share.group_numbers]
    for minibatch in range(minibatches):
        numbers = [[n for n in share.share.group_numbers if n % minibatches == minibatch] for share in shares]
        lengths = [sum(drawn[n][0] for n in own if drawn[n][1]) for own in numbers]
        assert max(lengths) - min(lengths) <= 2 * max(length for length, _ in drawn)


def test_a_batch_that_a_loop_has_emptied_has_no_tokens():
    assert Policy.wrap(tiny_model(), tiny_tokenizer()).score(Batch(1, 0, [], 8)).logprobs.shape == (0,)


def test_a_policy_with_other_ranks_refuses_a_share():
    share, _ = deal(Batch(1, 0, [group("a", 3, [0.0]), group("b", 3, [1.0])], 8), 2)
    with pytest.raises(InstarError, match="2 shares, and this policy 1"):
        Policy.wrap(tiny_model(), tiny_tokenizer()).pack(share, torch.ones(1, dtype=torch.bool))

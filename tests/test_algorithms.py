import math

import pytest
import torch

from instar import InstarError
from instar.algorithms import grpo, importance_weights, policy_loss
from instar.policy.packing import pack
from tiny import batch_of, segment


def parts_of(*segments, max_tokens=100):
    return list(
        pack(batch_of(*segments), [True] * len(segments), max_tokens, True, True, torch.device("cpu"))
    )


def test_grpo_uses_the_sample_deviation_within_each_group():
    advantages = grpo(torch.tensor([1.0, 7, 0, 0, 7, 0]), torch.tensor([0, 1, 0, 0, 1, 0]))
    assert advantages.tolist() == pytest.approx([1.5, 0, -0.5, -0.5, 0, -0.5])


@pytest.mark.parametrize("rewards", [[1.0], [1.0, 1.0], [0.35] * 8, [0.1] * 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_give_advantages_of_exactly_zero(rewards, dtype):
    assert not grpo(torch.tensor(rewards, dtype=dtype), torch.zeros(len(rewards))).any()


@pytest.mark.parametrize("max_tokens", [1, 100])
def test_the_loss_is_a_mean_over_the_batchs_tokens_for_any_split(max_tokens):
    parts = parts_of(segment([3, 4], [0, 1]), segment([5, 6, 7, 8], [0, 1, 1, 1]), max_tokens=max_tokens)
    losses = [policy_loss(part.behaviour_logprobs, part, torch.tensor([4.0, 0.0])) for part in parts]
    assert sum(losses).item() == pytest.approx(1.0)


def test_ratios_are_truncated_per_token_behind_a_gate_on_each_sequence():
    (part,) = parts_of(*(segment([first, 4, 5], [0, 1, 1], logprobs=-3.0) for first in (3, 4, 5)))
    ratios = torch.tensor([3.0, 0.25, 0.4, 0.6, 2.5, 1.7])  # geometric means: 0.87, 0.49, 2.06
    logprobs = (ratios.log() - 3).requires_grad_()
    assert importance_weights(logprobs, part).tolist() == pytest.approx([2, 0.25, 0, 0, 0, 0])
    assert (part.tally.gated, part.tally.sequences) == (2, 3)

    policy_loss(logprobs, part, torch.tensor([3.0, 1, 1])).backward()
    assert logprobs.grad.tolist() == pytest.approx([-3 * 2 / 6, -3 * 0.25 / 6, 0, 0, 0, 0])


def test_an_absurd_behaviour_logprob_leaves_loss_and_gradients_finite():
    (part,) = parts_of(segment([3, 4, 5], [0, 1, 1], logprobs=[0, -100, -1]))
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    loss = policy_loss(logprobs, part, torch.ones(1))
    loss.backward()
    assert math.isfinite(loss.item()) and logprobs.grad.isfinite().all()


@pytest.mark.parametrize("advantages", [torch.ones(3), torch.ones(2, 1)])
def test_advantages_of_another_shape_are_refused(advantages):
    (part,) = parts_of(segment([3, 4], [0, 1]), segment([5, 6, 7], [0, 1, 1]))
    with pytest.raises(InstarError, match="for 2 episodes"):
        policy_loss(part.behaviour_logprobs, part, advantages)

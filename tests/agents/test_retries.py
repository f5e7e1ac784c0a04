"""Which requests get an earlier answer again, and which a new sample."""

import asyncio

import pytest

from instar.agents.chat.retries import Attempts


def deliver(attempts, answer, is_retry=False):
    with attempts.new_attempt(is_retry=is_retry) as attempt:
        attempt.set_result(answer)


@pytest.mark.parametrize(
    ("is_retry", "has_seed", "repeated"), [(False, False, None), (True, False, "first"), (False, True, "first")]
)
async def test_only_a_retry_or_a_seed_gets_the_last_answer(is_retry, has_seed, repeated):
    attempts = Attempts()
    assert await attempts.answer_to_repeat(is_retry=is_retry, has_seed=has_seed) is None
    deliver(attempts, "first")
    assert await attempts.answer_to_repeat(is_retry=is_retry, has_seed=has_seed) == repeated


async def test_the_retry_of_a_broken_attempt_does_not_take_another_callers_answer():
    attempts = Attempts()
    with attempts.new_attempt(is_retry=False):
        pass
    deliver(attempts, "another caller's")
    assert await attempts.answer_to_repeat(is_retry=True, has_seed=False) is None
    deliver(attempts, "its own", is_retry=True)
    assert await attempts.answer_to_repeat(is_retry=True, has_seed=False) == "its own"


async def test_a_retry_that_gives_up_does_not_cancel_the_attempt_that_it_waits_for():
    attempts = Attempts()
    with attempts.new_attempt(is_retry=False) as attempt:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(attempts.answer_to_repeat(is_retry=True, has_seed=False), 0.01)
        attempt.set_result("late")
    assert await attempts.answer_to_repeat(is_retry=True, has_seed=False) == "late"

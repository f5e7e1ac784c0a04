"""How far the engines work ahead under "auto"."""

import heapq
import random
import statistics
import time

import pytest

from cluster import Letters
from instar import InstarError, Policy
from instar.run import ahead
from instar.run.ahead import AutoAhead
from instar_services.engine import occupancy
from loops import PROMPTS, SHORT, metrics_of
from tiny import tiny_model, tiny_tokenizer


def settled(step_at, max_lag=8):
    """Returns the value after many steps. `step_at` gives the figures that a value leads to, one step late."""
    auto, earlier = AutoAhead(max_lag), 1.0
    for _ in range(100):
        step = {"seconds": 10, "wait_seconds": 5, "sampled_tokens": 100, "stale_tokens": 0, "max_lag": 1}
        step |= step_at(earlier)
        earlier = auto.batches
        auto.note_step(step)
    return auto.batches


@pytest.mark.parametrize("needed", [1.2, 3, 6])
def test_it_settles_just_where_the_engines_are_full(needed):
    found = settled(lambda batches: {"engine_occupancy": min(1, (1 + batches) / needed)})
    assert 0.95 * needed < 1 + found < 1.03 * needed


def test_it_does_not_pass_max_lag_or_let_tokens_go_stale():
    assert settled(lambda _: {"engine_occupancy": 0.1}, max_lag=3) == 3
    assert 1 < settled(lambda batches: {"engine_occupancy": 0.9, "stale_tokens": 9 * (batches > 2)}) < 2.8


def stale_shares(max_lag, steps=120, groups=64, update_seconds=5):
    """Engines that never fill, so a reply takes as many seconds as it has tokens. A few take eight times the median."""
    rng, auto = random.Random(0), AutoAhead(max_lag)
    now, in_flight, pushes, shares = 0, [], [], []
    for _ in range(steps):
        started = now
        while len(in_flight) < round(groups * (1 + auto.batches)):
            lengths = [min(160, 20 * rng.lognormvariate(0, 1)) for _ in range(8)]
            heapq.heappush(in_flight, (now + max(lengths), now, lengths))
        taken = [heapq.heappop(in_flight) for _ in range(groups)]
        now = max(now, taken[-1][0])
        stale_until = pushes[-max_lag - 1] if len(pushes) > max_lag else 0
        step = {
            "wait_seconds": now - started,
            "seconds": now - started + update_seconds,
            "sampled_tokens": sum(sum(lengths) for _, _, lengths in taken),
            "stale_tokens": sum(max(0, min(n, stale_until - sent)) for _, sent, lengths in taken for n in lengths),
            "max_lag": sum(push > min(sent for _, sent, _ in taken) for push in pushes),
            "engine_occupancy": 0.3,
        }
        now += update_seconds
        pushes.append(now)
        auto.note_step(step)
        shares.append(step["stale_tokens"] / step["sampled_tokens"])
    return shares, auto.batches


@pytest.mark.parametrize("max_lag", [2, 4, 8])
def test_engines_that_never_fill_do_not_make_it_swing_into_stale_tokens(max_lag):
    shares, batches = stale_shares(max_lag)
    assert statistics.fmean(shares) < 0.01 and max(shares) < 0.25 and batches > max_lag / 5


def test_a_passing_delay_does_not_keep_the_engines_empty_for_long():
    auto = AutoAhead(max_lag=8)
    for number in range(25):
        occupancy = min(1, (1 + auto.batches) / 4)
        step = {"seconds": 60, "wait_seconds": 20, "sampled_tokens": 100, "engine_occupancy": occupancy}
        delayed = number == 1
        auto.note_step(step | {"stale_tokens": 5 * delayed, "max_lag": 9 if delayed else round(auto.batches)})
    assert occupancy > 0.95


def test_it_does_not_add_lag_behind_a_trainer_that_never_waits():
    assert settled(lambda batches: {"engine_occupancy": 0.3, "wait_seconds": 1 * (batches < 1)}) < 2.5


def test_occupancy_is_a_mean_over_time_in_which_waiting_requests_add_nothing(monkeypatch):
    clock = iter([0, 1, 2, 3, 4, 4, 4, 8])
    monkeypatch.setattr(occupancy, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))}))
    meter = occupancy.Occupancy(slots=2)
    with meter.request(), meter.request(), meter.request():
        pass
    assert meter.take_mean() == (0.5 + 1 + 1) / 8


def test_a_run_with_empty_engines_works_further_ahead(cluster, monkeypatch):
    monkeypatch.setattr(ahead, "_LEAST_SECONDS", 0)

    class Slow(Letters):
        def step(self, state):
            time.sleep(1.2)
            return super().step(state)

    cluster.start(Slow)
    with cluster.connect() as run:
        run.publish(Policy.wrap(tiny_model(), tiny_tokenizer()))
        with pytest.raises(InstarError, match="ahead"):
            next(run.batches(PROMPTS, **SHORT, ahead="auto", max_lag=0))
        list(run.batches(PROMPTS, **SHORT, ahead="auto", steps=7))
    lines = metrics_of(cluster)
    assert lines[0]["ahead"] == 1 < max(line["ahead"] for line in lines) and lines[0]["engine_occupancy"] < 0.5

"""Rank 0's commands to another rank. Here the ranks are two threads, and a queue carries the pickled commands."""

import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from instar import InstarError
from instar.run.commands import Coordinator, Stopped
from instar.weights import ranks


@pytest.fixture
def rank_one(monkeypatch):
    """An executor whose thread counts as rank 1."""
    sent = queue.Queue()

    def rank():
        return 0 if threading.current_thread() is threading.main_thread() else 1

    def broadcast(value=None):
        if rank() == 0:
            sent.put(pickle.dumps(value))
            return value
        return pickle.loads(sent.get(timeout=60))

    monkeypatch.setattr(ranks, "rank", rank)
    monkeypatch.setattr(ranks, "broadcast", broadcast)
    with ThreadPoolExecutor(1) as executor:
        yield executor


def remember(local, first, *, second):
    local.stateful += (first, second)
    return ranks.rank()


def throw(error):
    raise error


def test_a_command_runs_on_each_ranks_own_state_and_all_get_rank_zeros_result(rank_one):
    zero = Coordinator()
    one = Coordinator()
    waiting = rank_one.submit(one.on_rank_zero, throw, AssertionError("only rank 0 does the work"))
    assert zero.on_rank_zero(zero.on_all_ranks, remember, "a", second="b") == 0
    assert waiting.result() == 0
    assert zero.local.stateful == one.local.stateful == ("a", "b")


@pytest.mark.parametrize("error", [InstarError("no weights"), Stopped()], ids=["error", "stop"])
def test_what_ends_rank_zeros_work_is_raised_on_the_other_rank_too(rank_one, error):
    waiting = rank_one.submit(Coordinator().on_rank_zero, print)
    with pytest.raises(type(error)):
        Coordinator().on_rank_zero(throw, error)
    assert type(waiting.exception()) is type(error) and waiting.exception().args == error.args

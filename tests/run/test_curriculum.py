"""A curriculum rests the prompts that teach nothing, comes back to them, and survives a resume."""

import itertools
from collections import Counter

import torch

from instar import Curriculum, Policy
from instar.agents import Env, Result
from loops import PROMPTS, SHORT, metrics_of
from tiny import tiny_model, tiny_tokenizer

ALWAYS, NEVER, SOMETIMES = range(3)
_turns = itertools.count()


class ByLabel(Env):
    async def step(self, state):
        return Result({ALWAYS: 1, NEVER: 0, SOMETIMES: next(_turns)}[state["label"]])


def labels_trained(cluster, steps, prompts=PROMPTS[:3], folder=None):
    policy = Policy.wrap(tiny_model(), tiny_tokenizer())
    with cluster.connect(dir=folder or cluster.folder, reference_check=False) as run:
        run.resume(policy, torch.optim.SGD(policy.parameters()))
        run.publish(policy)
        settings = SHORT | {"groups": 1, "samples": 2, "ahead": 0, "curriculum": Curriculum(patience=2, rest=3)}
        return [batch.groups[0].prompt.label for batch in run.batches(prompts, **settings, steps=steps)]


def test_solved_and_hopeless_prompts_rest_and_return_also_across_a_resume(cluster, tmp_path):
    cluster.start(ByLabel)
    whole = labels_trained(cluster, steps=18, folder=tmp_path / "unbroken")
    # In ten passes, each of the two comes up in the first, the second, the sixth and the tenth.
    assert Counter(whole) == {ALWAYS: 4, NEVER: 4, SOMETIMES: 10}
    assert labels_trained(cluster, steps=7) + labels_trained(cluster, steps=18) == whole
    assert sum(line["skipped_prompts"] for line in metrics_of(cluster)) == 12


def test_a_run_goes_on_when_every_prompt_rests(cluster):
    cluster.start(ByLabel)
    assert labels_trained(cluster, steps=4, prompts=PROMPTS[:1]) == [ALWAYS] * 4

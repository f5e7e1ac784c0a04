"""What tests of a training loop share: prompts, one update, and the run's files."""

import json

from instar import Prompt, SamplingParams
from instar.algorithms import grpo, policy_loss
from instar.records.export import export

PROMPTS = [Prompt(f"what is {number}", number) for number in range(16)]
SHORT = {"groups": 2, "samples": 4, "sampling": SamplingParams(max_tokens=6)}


def learn(policy, batch, optimizer):
    """Makes one GRPO update."""
    advantages = grpo(batch.rewards, batch.group_ids)
    for micro_batch in policy.pack(batch):
        policy_loss(policy.logprobs(micro_batch), micro_batch, advantages).backward()
    optimizer.step()
    optimizer.zero_grad()


def lines(path):
    """Returns the rows of a JSONL file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics_of(cluster):
    """Returns the lines of the run's metrics.jsonl."""
    return lines(cluster.folder / "metrics.jsonl")


def rows_of(cluster):
    """Exports the run's trajectories, and returns a row for each segment."""
    export(cluster.folder, cluster.folder / "rows.jsonl")
    return lines(cluster.folder / "rows.jsonl")

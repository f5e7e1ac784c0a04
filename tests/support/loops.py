"""What tests of a training loop share: prompts, one update, and the run's files."""

import json

from instar import Prompt, SamplingParams
from instar.algorithms import grpo, policy_loss
from instar.records.export import export

PROMPTS = [Prompt(f"what is {number}", number) for number in range(16)]
SHORT = {"groups": 2, "samples": 4, "sampling": SamplingParams(max_tokens=6)}


def learn(policy, batch, optimizer):
    advantages = grpo(batch.rewards, batch.group_ids)
    for part in policy.pack(batch):
        policy_loss(policy.logprobs(part), part, advantages).backward()
    optimizer.step()
    optimizer.zero_grad()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics_of(cluster):
    return lines(cluster.folder / "metrics.jsonl")


def rows_of(cluster):
    export(cluster.folder, cluster.folder / "rows.jsonl")
    return lines(cluster.folder / "rows.jsonl")

"""`instar.batches_with_forks` against plain GRPO, at equal sampled tokens and three seeds: python benchmarks/forks.py

The task is a corridor of six rooms. Each shows a letter, which stands for one of two doors, and the only reward is 1
for six right doors. The model is tiny and random, so it must learn the letters from that reward alone.
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

import instar
from instar.agents import Env, Result, StepEnvRunner

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

ROOMS, LETTERS, DOORS = 6, "abcdefgh", "01"
BUDGETS = (4_000, 8_000, 12_000)  # sampled tokens, after which the policy is evaluated. A turn has one
SEEDS = (0, 1, 2)
HELD_OUT = 256
SAMPLING = instar.SamplingParams(max_tokens=1, choices=list(DOORS))


class Corridor(Env):
    """The label has the rooms' letters. With the row's `stops`, a wrong door ends the episode at once."""

    room = mistakes = 0

    async def step(self, state: dict) -> Result:
        letters = state["label"]
        self.mistakes += state["action_text"] != DOORS[LETTERS.index(letters[self.room]) % len(DOORS)]
        self.room += 1
        if self.room == ROOMS or (self.mistakes and state["row"]["stops"]):
            return Result(float(not self.mistakes))
        return Result(0, letters[self.room], terminated=False)


AgentRunner = StepEnvRunner(Corridor)


def corridors(stops: bool) -> tuple[list[instar.Prompt], list[instar.Prompt]]:
    rng = random.Random(0)
    labels = list(dict.fromkeys("".join(rng.choices(LETTERS, k=ROOMS)) for _ in range(5000)))
    prompts = [instar.Prompt(label[0], label, row={"stops": stops}) for label in labels]
    return prompts[HELD_OUT:], prompts[:HELD_OUT]


def train(forks: bool, stops: bool, seed: int) -> list[float]:
    """Returns the held-out reward at each budget."""
    import torch  # not at the top, since the agent's workers import this file too

    from instar.algorithms import grpo, policy_loss
    from tiny import saved, tiny_model

    prompts, held_out = corridors(stops)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = saved(tiny_model(seed=seed, initializer_range=0.02), folder / "model")
        (folder / "unused.jsonl").write_text('{"prompt": "a"}')
        (folder / "run.toml").write_text(
            f"run = {{dir = 'run', seed = {seed}}}\nmodel = {{name = '{model}', device = 'cpu'}}\n"
            f"agent.path = '{Path(__file__).resolve()}'\nengine.backend = 'builtin'\n"
            "data = {train = 'unused.jsonl', raw_prompts = true}\n"
        )
        with instar.launch(folder / "run.toml") as run:
            policy = instar.Policy.load(model)
            optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
            run.publish(policy)
            rewards: list[float] = []
            sampled = 0
            mix = instar.Mix([prompts], seed=seed)
            batches = instar.batches_with_forks if forks else instar.Run.batches
            for batch in batches(run, mix, groups=8, samples=8, ahead=0, sampling=SAMPLING):
                advantages = grpo(batch.rewards, batch.group_ids)
                for micro_batch in policy.pack(batch, keep=advantages != 0):
                    policy_loss(policy.logprobs(micro_batch), micro_batch, advantages).backward()
                policy.step(optimizer, max_grad_norm=1.0)
                run.publish(policy)
                sampled += len(batch.tokens().episode_ids)
                if sampled >= BUDGETS[len(rewards)]:
                    rewards.append(run.evaluate(held_out, sampling=SAMPLING))
                if len(rewards) == len(BUDGETS):
                    break
    return rewards


def main() -> None:
    print(f"Held-out reward after {BUDGETS} sampled tokens: the mean, and each seed's")
    for stops in (True, False):
        print("A wrong door ends the episode" if stops else "A wrong door shows only at the end")
        for forks in (False, True):
            by_budget = zip(*(train(forks, stops, seed) for seed in SEEDS), strict=True)
            cells = [f"{statistics.fmean(each):.2f} ({', '.join(f'{x:.2f}' for x in each)})" for each in by_budget]
            print("  With forks" if forks else "  Plain GRPO", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()

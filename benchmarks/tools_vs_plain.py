"""A step of a four-turn tool task behind a 500-token system prompt: Instar, and a plain loop that shares nothing.

TRL's tool loop needs a model with a tool template, and cannot be held to four turns. The plain loop does as TRL does:
`generate` on the whole padded history at each turn, and then a padded update, in the micro-batch size that wins a
trial. The learning rate is 0, so that each step of both samples the same policy. This file is also the run's agent.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from common import MODEL, distinct_prefixes, live_services, profiling_operators, restart_tuned, scrape

import instar
from instar.agents import Env, Result, StepEnvRunner

TURNS, GROUPS, SAMPLES, NEW_TOKENS, SYSTEM_TOKENS = 4, 4, 8, 16, 500
PLAIN_MICRO_BATCHES = (4, 2, 1)


def problem(rng: random.Random) -> tuple[str, list[int]]:
    numbers = [rng.randint(1, 24) for _ in range(TURNS)]
    return f"Add up {', '.join(map(str, numbers))}.", numbers


def system_prompt(tokenizer) -> str:
    text = "You have a calculator. Reply with one call and nothing else, and at last give the answer."
    rng = random.Random(0)
    while len(tokenizer.encode(text)) < SYSTEM_TOKENS:
        question, numbers = problem(rng)
        text += f"\n\nUser: {question}"
        for count in range(1, TURNS):
            text += f"\nYou: add({sum(numbers[:count])}, {numbers[count]})\nUser: Result: {sum(numbers[: count + 1])}"
        text += f"\nYou: Answer: {sum(numbers)}"
    return tokenizer.decode(tokenizer.encode(text)[:SYSTEM_TOKENS])


def respond(reply: str, turn: int, label: int) -> tuple[float, str]:
    """The reward and the tool's message. Short replies earn a little, so that every group has a gradient."""
    numbers = [int(number) for number in re.findall(r"\d+", reply)]
    right = numbers[-1:] == [label] if turn == TURNS else len(numbers) >= 2
    return right - len(reply) / 1000, f"Result: {sum(numbers[:2])}" if len(numbers) >= 2 else "Error: give two numbers."


class Calculator(Env):
    turn = 0

    async def step(self, state):
        self.turn += 1
        reward, text = respond(state["action_message"]["content"], self.turn, state["label"])
        return Result(reward, [{"role": "user", "content": text}], terminated=self.turn == TURNS)


AgentRunner = StepEnvRunner(Calculator)


def plain_episodes(model, tokenizer, rows: list[dict]) -> tuple:
    import torch

    rows = [row for row in rows for _ in range(SAMPLES)]
    ids = tokenizer.apply_chat_template([row["prompt"] for row in rows], add_generation_prompt=True)["input_ids"]
    trained, rewards, end = [[0] * len(row) for row in ids], torch.zeros(len(rows)), tokenizer.eos_token_id
    for turn in range(1, TURNS + 1):
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        outputs = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=end)
        for index, reply in enumerate(outputs[:, inputs["input_ids"].shape[1] :].tolist()):
            reply = reply[: reply.index(end) + 1] if end in reply else reply
            reward, text = respond(tokenizer.decode(reply, skip_special_tokens=True), turn, rows[index]["label"])
            closing = "" if reply[-1] == end else "<|im_end|>"
            more = f"{closing}\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" * (turn < TURNS)
            added = tokenizer.encode(more)
            ids[index] += reply + added
            trained[index] += [1] * len(reply) + [0] * len(added)
            rewards[index] += reward
    return ids, trained, rewards


def plain_update(model, optimizer, episodes: tuple, micro_batch: int) -> float:
    """Returns its seconds."""
    import torch

    from instar.algorithms import grpo

    (ids, trained, rewards), started = episodes, time.monotonic()
    advantages = grpo(rewards, torch.arange(len(ids)) // SAMPLES)
    for part in torch.arange(len(ids)).split(micro_batch):
        # Padding on the right needs no mask, which leaves attention its fastest kernel.
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[i]) for i in part], batch_first=True)
        mask = torch.nn.utils.rnn.pad_sequence([torch.tensor(trained[i][1:]) for i in part], batch_first=True)
        hidden = model.model(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state[mask == 1]
        logprobs = model.lm_head(hidden).log_softmax(-1).gather(-1, tokens[:, 1:][mask == 1][:, None])[:, 0]
        (-(logprobs * advantages[part].repeat_interleave(mask.sum(1))).sum() / sum(map(sum, trained))).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds = time.monotonic() - started
    print(f"  {sum(map(len, ids))} tokens, {sum(map(sum, trained))} sampled, {micro_batch} at a time: {seconds:.1f} s")
    return seconds


def measure_plain(tokenizer, rows: list[dict], steps: int) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    model, seconds = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    trial = partial(plain_update, model, optimizer, plain_episodes(model, tokenizer, rows[-1:]))
    trial(max(PLAIN_MICRO_BATCHES))  # to warm up
    best = min(PLAIN_MICRO_BATCHES, key=trial)
    for step in range(steps):
        started = time.monotonic()
        plain_update(model, optimizer, plain_episodes(model, tokenizer, rows[step * GROUPS :][:GROUPS]), best)
        seconds.append(time.monotonic() - started)
        print(f"Plain loop: {seconds[-1]:.1f} s")
    return statistics.median(seconds)


def measure_instar(rows: list[dict], steps: int, folder: Path) -> float:
    from instar_services.config import load_config
    from instar_services.trainer.update import Learner

    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.toml").write_text(
        f"run.dir = 'run'\nmodel = {{name = '{MODEL}', device = 'cpu'}}\nagent.path = '{Path(__file__).resolve()}'\n"
        "data.train = 'data.jsonl'\nrollout.ahead = 0\ntrain.lr = 0.0\n"
    )
    seconds, sampling = [], instar.SamplingParams(NEW_TOKENS)
    with instar.launch(folder / "run.toml") as run:
        learner = Learner(run, load_config(folder / "run.toml"))
        run.publish(learner.policy)
        engine = live_services(folder / "run")["engine-0"].metrics_url
        before, started = scrape(engine)["computed_tokens_total"], time.monotonic()
        for batch in run.batches(iter(rows), groups=GROUPS, samples=SAMPLES, ahead=0, steps=steps, sampling=sampling):
            computed, sampled_at = scrape(engine)["computed_tokens_total"] - before, time.monotonic()
            assert [len(episode.turns) for episode in batch.episodes] == [TURNS] * GROUPS * SAMPLES
            with profiling_operators():
                learner.learn(batch)
            run.publish(learner.policy)
            seconds.append(time.monotonic() - started)
            print(
                f"Instar: {seconds[-1]:.1f} s, {sampled_at - started:.1f} of them to sample "
                f"{len(batch.tokens().episode_ids)} tokens. The engine computed {computed:.0f} inputs for "
                f"{distinct_prefixes(batch.groups)} distinct prefixes, and the trainer {batch.tally.forwarded_tokens}"
            )
            before, started = scrape(engine)["computed_tokens_total"], time.monotonic()
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--plain-steps", type=int, default=1, help="each takes minutes")
    arguments = parser.parse_args()
    restart_tuned()
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(1)
    system = {"role": "system", "content": system_prompt(tokenizer)}
    problems = [problem(rng) for _ in range(GROUPS * max(arguments.steps, arguments.plain_steps))]
    rows = [{"prompt": [system, {"role": "user", "content": text}], "label": sum(terms)} for text, terms in problems]
    with tempfile.TemporaryDirectory() as scratch:
        ours = measure_instar(rows, arguments.steps, Path(scratch))
    if arguments.plain_steps:
        plain = measure_plain(tokenizer, rows, arguments.plain_steps)
        print(f"A step: plain loop {plain:.1f} s, Instar {ours:.1f} s, {plain / ours:.1f} times")


if __name__ == "__main__":
    main()

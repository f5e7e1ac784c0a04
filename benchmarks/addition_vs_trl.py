"""The addition task with TRL's GRPOTrainer and with Instar: the median step, and the time to held-out reward 0.5.

Both read examples/addition/addition.toml, so model, precision, prompts, batch and lengths are the same. TRL is
measured with the fastest of its candidate settings. The clock starts with the process, and leaves evaluation out:
TRL's stops for it, and Instar's weights are rebuilt from the recorded batches after the run. TRL ends once it
has the reward: it pads each batch to its longest reply, so its steps do not get shorter.
"""

import argparse
import json
import math
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from common import ADDITION, INSTAR, distinct_prefixes, restart_tuned, sample_all

import instar
from instar_protocol.messages import Sampling
from instar_services.config import load_config

TRL_CANDIDATES = [
    {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1},
    {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
    {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1, "cache_implementation": "static"},
]
TRIAL_STEPS = 2
GOAL, EVAL_EVERY = 0.5, 2
CONFIG = load_config(ADDITION)
is_correct = runpy.run_path(CONFIG.agent.path)["is_correct"]


def held_out_reward(model, tokenizer) -> float:
    from instar.engines.builtin.engine import BuiltinEngine
    from instar.models.loading import load_model

    plain = load_model(CONFIG.model.name, model.dtype, model.device)  # TRL patches its model's forward
    plain.load_state_dict(model.state_dict())
    engine = BuiltinEngine(plain, tokenizer)
    engine.version, prompts = 0, instar.read_prompts(CONFIG.data.eval)
    chats = [[{"role": "user", "content": prompt.content}] for prompt in prompts]
    contexts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    sampling = Sampling(CONFIG.rollout.max_new_tokens, stop_token_ids=[tokenizer.eos_token_id])
    replies = tokenizer.batch_decode(sample_all(engine, contexts, [sampling] * len(prompts)), skip_special_tokens=True)
    return statistics.fmean(is_correct(reply, prompt.label) for reply, prompt in zip(replies, prompts, strict=True))


def train_with_trl(settings: dict, launched: float, folder: str) -> dict:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    prompts = instar.read_prompts(CONFIG.data.train)
    rows = [{"prompt": [{"role": "user", "content": prompt.content}], "label": prompt.label} for prompt in prompts]
    result, borrows_kernels = (
        {"seconds": [], "start": 0.0, "goal_step": None, "held_out": []},
        settings.pop("borrows_kernels", False),
    )

    def reward(completions, label, **_) -> list[float]:
        return [float(is_correct(c[0]["content"], answer)) for c, answer in zip(completions, label, strict=True)]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__) -> None:
            result["start"], self.since = time.time() - launched, time.monotonic()

        def on_step_end(self, _, state, control, **__) -> None:
            result["seconds"].append(time.monotonic() - self.since)
            if state.max_steps > TRIAL_STEPS and state.global_step % EVAL_EVERY == 0:
                result["held_out"].append(held_out_reward(trainer.model, trainer.processing_class))
                if result["held_out"][-1] >= GOAL:
                    result["goal_step"], control.should_training_stop = state.global_step, True
            self.since = time.monotonic()

    arguments = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=CONFIG.train.lr,
        lr_scheduler_type="constant",
        max_grad_norm=CONFIG.train.max_grad_norm,
        beta=0.0,  # no reference model
        num_generations=CONFIG.rollout.samples_per_prompt,
        max_completion_length=CONFIG.rollout.max_new_tokens,
        temperature=CONFIG.rollout.temperature,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    assert arguments.generation_batch_size == CONFIG.rollout.groups_per_step * CONFIG.rollout.samples_per_prompt
    trainer = GRPOTrainer(CONFIG.model.name, reward, arguments, Dataset.from_list(rows), callbacks=[Clock()])
    if borrows_kernels:
        from instar.models.linear import speed_up_linear_layers

        speed_up_linear_layers(trainer.model, trainer.model.device)
    trainer.train()
    return result


def measure_trl(settings: dict) -> dict:
    command = [sys.executable, __file__, "--trl", json.dumps([settings, time.time()])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=7200)
    if done.returncode:
        sys.exit(f"TRL failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def measure_instar(seed: int, steps: int, folder: Path) -> dict:
    settings = ["model.device=cpu", "data.eval=", f"train.steps={steps}", f"run.seed={seed}", f"run.dir={folder}"]
    launched, metrics = time.monotonic(), folder / "metrics.jsonl"
    with subprocess.Popen([*INSTAR, "run", ADDITION, *settings], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.1)
        first_step = time.monotonic() - launched
        if run.wait(7200):
            sys.exit("Instar failed")
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    seconds = [line["seconds"] for line in lines]
    phases = {name: statistics.fmean(line[f"{name}_seconds"] for line in lines) for name in ("wait", "train", "push")}
    print("  mean seconds by phase:", ", ".join(f"{name} {value:.2f}" for name, value in phases.items()))

    from instar_services.trainer.update import Learner

    learner = Learner(SimpleNamespace(log=lambda **_: None), load_config(folder / "config.toml"))
    policy, goal_step, held_out, inputs, prompts = learner.policy, None, [], 0, 0
    for batch in instar.recorded_batches(folder):
        inputs += distinct_prefixes(batch.groups)
        prompts += distinct_prefixes(batch.groups, prompts_only=True)
        if not goal_step:
            learner.learn(batch)
            if batch.step % EVAL_EVERY == 0:
                held_out.append(held_out_reward(policy.model, policy.tokenizer))
                goal_step = batch.step if held_out[-1] >= GOAL else None
    # Two operations for each weight and token forward, and four backward. Prompts need no output head.
    head, passes = policy.model.lm_head.weight.numel(), 2 * inputs + 6 * sum(line["forwarded_tokens"] for line in lines)
    operations = (policy.model.num_parameters() - head * prompts / inputs) * passes
    rate = matmul_rate()
    floor = operations / rate
    print(f"  arithmetic at {rate / 1e9:.0f} GFLOP/s: {floor / steps:.2f} s a step, {floor / sum(seconds):.0%} of it")
    return {"seconds": seconds, "start": first_step - seconds[0], "goal_step": goal_step, "held_out": held_out}


def matmul_rate() -> float:
    import torch

    from instar.models.linear import linear

    square = torch.randn(2048, 2048)
    timings = [timeit.repeat(partial(product, square, square), number=1, repeat=11) for product in (torch.mm, linear)]
    return 2 * 2048**3 / min(map(statistics.median, timings))


def summarize(name: str, result: dict) -> tuple[float, float]:
    seconds, step = result["seconds"], result["goal_step"]
    median, to_goal = statistics.median(seconds), result["start"] + sum(seconds[:step]) if step else math.inf
    print(
        f"{name}: start {result['start']:.1f} s, median step {median:.2f} s, mean {statistics.fmean(seconds):.2f} s, "
        f"reward {GOAL} at step {step}, after {to_goal:.0f} s. Held out, each {EVAL_EVERY} steps:",
        *(f"{reward:.2f}" for reward in result["held_out"]),
    )
    return median, to_goal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trl", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    restart_tuned()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.trl:
            print(json.dumps(train_with_trl(*arguments.trl, scratch)))
            return
        trials = [measure_trl(settings | {"max_steps": TRIAL_STEPS})["seconds"][-1] for settings in TRL_CANDIDATES]
        best = TRL_CANDIDATES[trials.index(min(trials))]
        print(f"TRL's trials: {', '.join(f'{seconds:.1f} s' for seconds in trials)}. It runs with {best}")
        borrowed = measure_trl(best | {"max_steps": TRIAL_STEPS, "borrows_kernels": True})["seconds"][-1]
        print(f"The same trial with Instar's linear layers patched in, which is no setting of TRL's: {borrowed:.1f} s")
        theirs, ours = [], []
        for seed in range(arguments.seeds):
            theirs.append(summarize(f"TRL {seed}", measure_trl(best | {"max_steps": arguments.steps, "seed": seed})))
            ours.append(summarize(f"Instar {seed}", measure_instar(seed, arguments.steps, Path(scratch, str(seed)))))
    for index, name in enumerate(["Median step", f"Time to reward {GOAL}"]):
        trl, own = (statistics.median(figures[index] for figures in side) for side in (theirs, ours))
        print(f"{name}, median of the seeds: TRL {trl:.1f} s, Instar {own:.1f} s, {trl / own:.1f} times")


if __name__ == "__main__":
    main()

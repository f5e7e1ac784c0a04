"""The addition task with TRL's GRPOTrainer and with Instar: the median step, and the time to held-out reward 0.5.

All read examples/addition/addition.toml, so model, precision, prompts, batch and lengths are the same. TRL is measured
on its own and with vLLM, each with the fastest of its candidate settings. The clock starts with the process, and leaves
evaluation out: TRL's stops for it, and Instar's weights are rebuilt from the recorded batches after the run. TRL ends
once it has the reward. Instar's later steps are shorter, so the steps that all have run are also compared on their own.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from addition_task import EVAL_EVERY, GOAL, held_out_reward
from common import ADDITION, INSTAR, ROOT, VLLM, distinct_prefixes, restart_tuned

import instar
from instar_services.config import load_config

WHOLE = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1}
IN_FOUR = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
CONTINUOUS = {"use_transformers_continuous_batching": True}
WITH_VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 128}
NO_CORRECTION = {"vllm_importance_sampling_correction": False}  # which saves a forward pass
PEERS = {
    "TRL": [WHOLE, IN_FOUR, WHOLE | {"cache_implementation": "static"}, IN_FOUR | CONTINUOUS],
    "TRL with vLLM": [WHOLE | WITH_VLLM | NO_CORRECTION, IN_FOUR | WITH_VLLM | NO_CORRECTION],
}
TRIAL_STEPS = 2


def measure_trl(settings: dict, to_goal: bool = False) -> dict:
    python = ROOT / ".venv-stack/bin/python" if settings.get("use_vllm") else sys.executable
    command = [python, Path(__file__).with_name("trl_peer.py"), json.dumps([settings, to_goal, time.time()])]
    done = subprocess.run(command, env=VLLM | os.environ, capture_output=True, text=True, timeout=7200)
    if done.returncode:
        sys.exit(f"TRL failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.rpartition("\nresult ")[2].splitlines()[0])


def fastest_settings(peer: str, precision: dict) -> dict:
    candidates = [settings | precision for settings in PEERS[peer]]
    trials = [measure_trl(settings | {"max_steps": TRIAL_STEPS})["seconds"][-1] for settings in candidates]
    best = candidates[trials.index(min(trials))]
    print(f"{peer}'s trials: {', '.join(f'{seconds:.1f} s' for seconds in trials)}. It runs with {best}")
    return best


def measure_instar(seed: int, steps: int, dtype: str, folder: Path) -> dict:
    settings = ["model.device=cpu", "data.eval=", f"train.steps={steps}", f"run.seed={seed}", f"run.dir={folder}"]
    settings.append(f"model.dtype={dtype}")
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


def summarize(name: str, result: dict, common_steps: int) -> tuple[float, float, float]:
    seconds, step = result["seconds"], result["goal_step"]
    median, to_goal = statistics.median(seconds), result["start"] + sum(seconds[:step]) if step else math.inf
    early = statistics.median(seconds[:common_steps])
    print(
        f"{name}: start {result['start']:.1f} s, median step {median:.2f} s, mean {statistics.fmean(seconds):.2f} s, "
        f"median of the first {common_steps} {early:.2f} s, "
        f"reward {GOAL} at step {step}, after {to_goal:.0f} s. Held out, each {EVAL_EVERY} steps:",
        *(f"{reward:.2f}" for reward in result["held_out"]),
    )
    return median, early, to_goal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    restart_tuned()
    best = {peer: fastest_settings(peer, {"bf16": arguments.dtype == "bfloat16"}) for peer in PEERS}
    borrowed = measure_trl(best["TRL"] | {"max_steps": TRIAL_STEPS, "borrows_kernels": True})["seconds"][-1]
    print(f"TRL's trial with Instar's linear layers patched in, which is no setting of TRL's: {borrowed:.1f} s")
    compiled = measure_trl(best["TRL with vLLM"] | {"max_steps": TRIAL_STEPS, "compiles_vllm": True})
    print(f"The trial with vLLM compiled: {compiled['seconds'][-1]:.1f} s, after a start of {compiled['start']:.0f} s")
    checked = best["TRL with vLLM"] | {"max_steps": TRIAL_STEPS, "vllm_importance_sampling_correction": True}
    print(f"After an update, vLLM's log-probs differ from TRL's by {measure_trl(checked)['gaps'][-1]:.1g}")

    figures = {name: [] for name in [*PEERS, "Instar"]}
    for seed in range(arguments.seeds):
        results = {}
        for peer, settings in best.items():
            results[peer] = measure_trl(settings | {"max_steps": arguments.steps, "seed": seed}, to_goal=True)
        with tempfile.TemporaryDirectory() as scratch:
            results["Instar"] = measure_instar(seed, arguments.steps, arguments.dtype, Path(scratch, "run"))
        common_steps = min(len(result["seconds"]) for result in results.values())
        for name, result in results.items():
            figures[name].append(summarize(f"{name}, seed {seed}", result, common_steps))

    for index, what in enumerate(["Median step", "Median of the steps that all have run", f"Time to reward {GOAL}"]):
        medians = {name: statistics.median(each[index] for each in seeds) for name, seeds in figures.items()}
        own = medians.pop("Instar")
        for peer, theirs in medians.items():
            print(f"{what}, median of the seeds: {peer} {theirs:.1f} s, Instar {own:.1f} s, {theirs / own:.1f} times")


if __name__ == "__main__":
    main()

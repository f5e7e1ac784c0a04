"""Seconds for a training step on the addition task: TRL's GRPOTrainer, then Instar, on the same CPU cores.

Both read examples/addition/addition.toml, so model, precision, prompts, batch and lengths are the same.
TRL first tries each of its candidate settings for a few steps, and is then measured with the fastest.
"""

import argparse
import itertools
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from instar import read_prompts
from instar_services.config import load_config
from instar_services.launch.machine import KEEP_FREED_MEMORY
from instar_services.launch.plan import this_node

CONFIG = Path(__file__).parents[1] / "examples" / "addition" / "addition.toml"
TRL_CANDIDATES = [
    {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1},
    {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
    {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1, "cache_implementation": "static"},
]
TRIAL_STEPS = 3


def train_with_trl(settings: dict[str, Any], folder: Path) -> None:
    """Leaves a metrics.jsonl like Instar's in the folder."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    config = load_config(CONFIG)
    is_correct = runpy.run_path(config.agent.path)["is_correct"]
    rows = [
        {"prompt": [{"role": "user", "content": prompt.content}], "label": prompt.label}
        for prompt in read_prompts(config.data.train)
    ]
    ends: list[float] = []

    def reward(completions: list[Any], label: list[str], **_: Any) -> list[float]:
        return [float(is_correct(c[0]["content"], answer)) for c, answer in zip(completions, label, strict=True)]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())

        on_train_begin = on_step_end

    arguments = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=config.train.lr,
        lr_scheduler_type="constant",
        max_grad_norm=config.train.max_grad_norm,
        beta=0.0,  # no reference model
        num_generations=config.rollout.samples_per_prompt,
        max_completion_length=config.rollout.max_new_tokens,
        temperature=config.rollout.temperature,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    assert arguments.generation_batch_size == config.rollout.groups_per_step * config.rollout.samples_per_prompt
    trainer = GRPOTrainer(config.model.name, reward, arguments, Dataset.from_list(rows), callbacks=[Clock()])
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    steps = zip(itertools.pairwise(ends), rewards, strict=True)
    lines = [json.dumps({"seconds": end - start, "reward": mean}) + "\n" for (start, end), mean in steps]
    (folder / "metrics.jsonl").write_text("".join(lines))


def measure(name: str, command: list[str], environment: dict[str, str]) -> float:
    """Runs the command with a fresh folder as its last argument, and returns its median step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *command[:-1], command[-1] + folder]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=7200)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
        steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    seconds = [step["seconds"] for step in steps]
    median, reward = statistics.median(seconds), statistics.fmean(step["reward"] for step in steps[-5:])
    print(
        f"{name}: median step {median:.2f} s, mean {statistics.fmean(seconds):.2f} s, "
        f"over {len(steps)} steps; final reward {reward:.2f}",
        flush=True,
    )
    return median


def measure_trl(name: str, settings: dict[str, Any], steps: int) -> float:
    command = [__file__, "--trl", json.dumps(settings | {"max_steps": steps}), "--folder="]
    environment = KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": str(this_node().cores), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return measure(f"{name} {settings}", command, environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--trl", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trl:
        train_with_trl(arguments.trl, arguments.folder)
        return

    print(f"{this_node().cores} cores", flush=True)
    best = min(TRL_CANDIDATES, key=lambda settings: measure_trl("TRL trial", settings, TRIAL_STEPS))
    trl = measure_trl("TRL", best, arguments.steps)
    overrides = ["model.device=cpu", "data.eval=", f"train.steps={arguments.steps}", "run.dir="]
    instar = measure("Instar", ["-m", "instar_services", "run", str(CONFIG), *overrides], {})
    print(f"Instar's median step is {trl / instar:.1f} times faster")


if __name__ == "__main__":
    main()

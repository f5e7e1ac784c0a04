"""Trains one step of a task that is given as a config and files, and reads back what was recorded."""

import json
import sys
from pathlib import Path

import instar
from instar_services.config import load_config

SMALL = [
    "model.device=cpu",
    "engine.backend=builtin",
    "train.steps=1",
    "train.reference_check=false",
    "data.epochs=1",
    "rollout.ahead=0",
    "rollout.groups_per_step=2",
    "rollout.samples_per_prompt=4",
    "rollout.max_new_tokens=6",
]
ROWS = [{"prompt": f"what is {number}", "label": number, "level": 10 * number} for number in range(2)]


def task_config(folder, model_folder, code, *overrides, rows=ROWS):
    """Writes `code` as task.py and `rows` as the training data, and returns a config with these overrides."""
    sys.modules.pop("task", None)  # another test's file of that name
    Path(folder, "task.py").write_text(code)
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder, "task.toml").write_text(f"model.name = '{model_folder}'\ndata.train = 'rows.jsonl'\n")
    return load_config(Path(folder, "task.toml"), [*SMALL, *overrides])


def groups_of(cluster):
    """Returns each group that the run has recorded."""
    return [record.group for record in instar.subscribe(cluster.folder, follow=False)]

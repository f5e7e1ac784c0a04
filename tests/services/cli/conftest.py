import subprocess

import pytest

from command import INSTAR, THREE_TURNS


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    (tmp_path / "agent.py").write_text(THREE_TURNS)
    (tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "what is {n}", "label": {n}}}\n' for n in range(6)))
    (tmp_path / "run.toml").write_text(
        f"run.dir = 'run'\nmodel = {{name = '{model_folder}', dtype = 'float32'}}\nagent.path = 'agent.py'\n"
        "data = {train = 'data.jsonl', eval = 'data.jsonl'}\ntrain.steps = 6\n"
        "rollout = {groups_per_step = 4, samples_per_prompt = 4, max_new_tokens = 6}\n"
    )
    (tmp_path / "hold").touch()  # episodes wait after the second step, until a test removes this
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def start(project):
    launchers = []

    def start(*overrides):
        command = [*INSTAR, "run", "run.toml", *overrides]
        launchers.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.kill()
        launcher.communicate(timeout=30)

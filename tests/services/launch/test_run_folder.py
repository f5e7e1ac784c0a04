"""What a start may do with the run that its folder holds. The tests write what a trainer would."""

import json
import shutil
from pathlib import Path

import pytest

from adapters import saved_adapter
from instar import InstarError
from instar.records import history
from instar_services.config import load_config
from instar_services.launch.run_folder import claim, is_finished, mark_finished, start_of_step
from tiny import saved, tiny_model

RUN = Path("run")


@pytest.fixture(autouse=True)
def project(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "model")
    Path("agent.py").write_text("# the first version")
    Path("data.jsonl").write_text('{"prompt": "what is 1"}\n')
    Path("run.toml").write_text(
        "run.dir = 'run'\nmodel.name = 'model'\nagent.path = 'agent.py'\ndata.train = 'data.jsonl'\ntrain.steps = 2\n"
    )


def config(*overrides):
    return load_config(Path("run.toml"), overrides)


def train(*overrides, steps=(1, 2), finish=False):
    """Leaves the files of a start that made these steps, and returns its warnings."""
    warnings = []
    settings = config(f"train.steps={steps[-1]}", *overrides)
    with claim(settings, warnings.append):
        history.record(RUN, first_step=steps[0])
        with (RUN / "metrics.jsonl").open("a") as metrics:
            metrics.writelines(json.dumps({"step": step, "reward": 0}) + "\n" for step in steps)
        (RUN / "checkpoints" / f"step-{steps[-1]}").mkdir(parents=True)
        if finish:
            (RUN / "final").mkdir(exist_ok=True)
            mark_finished(RUN, steps[-1], out_of_prompts=steps[-1] < settings.train.steps)
    return warnings


def contents():
    return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}


def test_a_finished_run_stays_finished_until_it_is_given_more_steps():
    train(finish=True)
    assert is_finished(config()) and is_finished(config("engine.replicas=2"))
    assert not is_finished(config("train.steps=3", "train.lr=1e-3"))
    with pytest.raises(InstarError, match=r"train\.lr \(.*, now 0\.001\).*run\.dir"):
        is_finished(config("train.lr=1e-3"))
    Path("agent.py").write_text("# another reward")
    with pytest.raises(InstarError, match=r"the content of .*agent\.py"):
        is_finished(config())


def test_a_run_whose_final_model_is_older_than_its_checkpoint_is_not_finished():
    train(finish=True)
    train(steps=(3, 4))
    assert not is_finished(config("train.steps=4"))


def test_a_run_that_ran_out_of_prompts_goes_on_only_with_more_epochs():
    train("train.steps=100", "data.epochs=1", finish=True)
    assert is_finished(config("train.steps=200", "data.epochs=1"))
    assert not is_finished(config("train.steps=100", "data.epochs=2"))


def test_a_refused_start_leaves_the_folder_as_it_was():
    train()
    before = contents()
    with pytest.raises(InstarError, match=r"run\.seed"), claim(config("run.seed=1")):
        pass
    assert contents() == before
    with pytest.raises(InstarError, match="by the trainer"), claim(config("train.lr=1e-3")):
        raise InstarError("refused by the trainer")
    assert contents() == before


@pytest.mark.parametrize("has_history", [True, False], ids=["today's folder", "the first release's"])
def test_each_step_keeps_the_settings_that_made_it(has_history):
    train("train.lr=1e-5")
    if not has_history:
        shutil.rmtree(RUN / "history")
        (RUN / "inputs.json").unlink()
    (warning,) = train("train.lr=1e-3", "train.steps=5", steps=(3, 4))
    assert "after step 2" in warning and "train.lr (1e-05, now 0.001)" in warning
    assert train("train.lr=1e-3", steps=(5,)) == []
    assert [entry.first_step for entry in history.entries(RUN)] == [1, 3]
    assert [start_of_step(RUN, step).config.train.lr for step in range(1, 6)] == [1e-5, 1e-5, 1e-3, 1e-3, 1e-3]


def test_a_model_may_move_but_not_change():
    train("lora.rank=2")
    Path("model").rename("moved")
    assert train("lora.rank=2", "model.name=moved", steps=(3,)) == []

    saved(tiny_model(seed=5), Path("other"))
    with pytest.raises(InstarError, match=r"model\.name"):
        train("lora.rank=2", "model.name=other", steps=(4,))
    shutil.copy("other/model.safetensors", "moved")
    with pytest.raises(InstarError, match="other weights"):
        train("lora.rank=2", "model.name=moved", steps=(4,))


def test_training_in_an_evaluations_folder_keeps_the_evaluation():
    with claim(config()):
        (RUN / "eval.json").write_text("{}")
        (RUN / "trajectories.msgpack").write_bytes(b"transcripts")
    train()
    assert (RUN / "evals/1/trajectories.msgpack").read_bytes() == b"transcripts"
    assert not (RUN / "eval.json").exists()


def test_a_users_own_eval_json_does_not_make_a_run_start_over():
    train()
    (RUN / "eval.json").write_text("{}")
    train(steps=(3,))
    assert not (RUN / "evals").exists() and (RUN / "checkpoints" / "step-2").exists()


def test_a_run_that_was_ended_early_can_be_extended():
    train("train.steps=100")
    with claim(config("train.steps=2")):
        (RUN / "final").mkdir()
        mark_finished(RUN, 2, out_of_prompts=False)
    assert is_finished(config("train.steps=2")) and not is_finished(config("train.steps=100"))


def test_a_model_may_move_beside_a_teacher_that_is_its_copy_but_must_keep_its_template():
    shutil.copytree("model", "teacher")
    train("frozen.model=teacher")
    Path("model").rename("moved")
    assert train("frozen.model=teacher", "model.name=moved", steps=(3,)) == []
    Path("moved").rename("retemplated")
    Path("retemplated/chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(InstarError, match=r"model\.name"):
        train("frozen.model=teacher", "model.name=retemplated", steps=(4,))


def test_more_steps_change_a_decays_course_and_a_damaged_digest_file_is_named():
    train("train.lr_decay=linear")
    (warning,) = train("train.lr_decay=linear", steps=(3,))
    assert "train.steps (2, now 3)" in warning
    (RUN / "history/from-step-3/inputs.json").write_text("{")
    with pytest.raises(InstarError, match=r"inputs\.json is damaged"):
        train("train.lr_decay=linear", steps=(4,))


def test_an_adapters_base_must_not_change():
    saved_adapter(str(Path("model").absolute()), Path("adapter"))
    train("model.name=adapter", "lora.rank=2")
    saved(tiny_model(seed=5), Path("model"))
    with pytest.raises(InstarError, match="other weights"):
        train("model.name=adapter", "lora.rank=2", steps=(3,))

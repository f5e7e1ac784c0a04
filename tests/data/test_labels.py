"""Keys that lead into nested columns, and data with no labels."""

import json

import pandas as pd
import pytest

from instar import InstarError, read_prompts
from instar_services.config import load_config
from instar_services.config.sources import evaluation_prompts, training_prompts
from instar_services.launch.preflight import check_files

VERL_ROWS = [
    {
        "prompt": [{"role": "user", "content": f"what is {number}"}],
        "reward_model": {"style": "rule", "ground_truth": f"00{number}"},
        "extra_info": {"question": f"just {number}", "answers": [number, 9]},
    }
    for number in range(2)
]


def write(path, rows):
    frame = pd.DataFrame(rows)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".csv":
        frame.to_csv(path)
    else:
        path.write_text(json.dumps({"data": rows}))
    return path


@pytest.mark.parametrize("suffix", ["parquet", "json", "csv"])
def test_dotted_keys_lead_into_nested_columns(tmp_path, suffix):
    path = write(tmp_path / f"rows.{suffix}", VERL_ROWS)
    assert [prompt.label for prompt in read_prompts(path, label_key="reward_model.ground_truth")] == ["000", "001"]
    prompts = read_prompts(path, "extra_info.question", "Extra_Info.answers.0")
    assert [(prompt.content, prompt.label) for prompt in prompts] == [("just 0", 0), ("just 1", 1)]


def test_a_column_with_a_dot_in_its_name_comes_first_and_a_row_may_lack_the_label():
    columns = [{"a.b": 1, "a": {"b": 2}}, {"a": {"b": 0}}, {"a": None}, {"a": "text"}, {}]
    prompts = read_prompts([{"prompt": "hi", **others} for others in columns], label_key="a.b")
    assert [prompt.label for prompt in prompts] == [1, 0, None, None, None]


@pytest.mark.parametrize("key", ["prompt_key", "label_key"])
def test_a_wrong_path_is_refused_with_the_paths_that_exist(key):
    with pytest.raises(InstarError, match=r"no column 'reward_model\.truth'.*reward_model\.ground_truth"):
        read_prompts(VERL_ROWS, **{key: "reward_model.truth"})


def test_a_file_with_no_label_is_mentioned_once(tmp_path, caplog):
    path = write(tmp_path / "rows.parquet", VERL_ROWS)
    assert [read_prompts(path)[0].label for _ in range(2)] == [None, None]
    (message,) = caplog.messages
    assert "rows.parquet" in message and "label_key" in message and "reward_model.ground_truth" in message


def test_conversations_and_files_with_some_labels_are_not_mentioned(tmp_path, caplog):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    read_prompts(write(tmp_path / "chats.json", [{"messages": chat}]), "messages")
    read_prompts(write(tmp_path / "some.json", [{"prompt": "a"}, {"prompt": "b", "label": 0}]))
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("source", "overrides", "mentions"),
    [
        ("rows.parquet", [], 1),
        ("make.py:listed", [], 1),
        ("make.py:yielded", [], 1),
        ("rows.parquet", ["data.label_key=reward_model.ground_truth"], 0),
        ("rows.parquet", ["train.estimator=on_policy_distill", "frozen.model=teacher"], 0),
    ],
)
def test_a_run_mentions_a_source_once_however_often_it_reads_it(tmp_path, caplog, source, overrides, mentions):
    write(tmp_path / "rows.parquet", VERL_ROWS)
    (tmp_path / "make.py").write_text("def listed(): return ['a']\ndef yielded(): yield 'a'\n")
    (tmp_path / "run.toml").write_text(
        f"model.name = 'model'\nagent.path = 'make.py'\ndata = {{train = '{source}', eval = '{source}'}}\n"
    )
    config = load_config(tmp_path / "run.toml", overrides)
    check_files(config)  # in the launcher, whose warning would come on top of the trainer's
    assert caplog.messages == []
    next(iter(training_prompts(config)))
    evaluation_prompts(config)
    evaluation_prompts(config)
    assert len(caplog.messages) == mentions

"""`model.chat_template`, for a base model whose tokenizer has no template and does not stop at the end of a turn."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

import instar
from chats import END, user
from instar import InstarError
from instar.tokens.chat import ChatFormat
from instar.tokens.conversation import Conversation
from instar_services.config import check_resume, load_config
from instar_services.launch.preflight import check_files
from tiny import CHATML, saved, tiny_model, tiny_tokenizer

RENDERED = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
BOS_ID, END_ID = 0, 2
AGENT = """
from instar.agents import Env, Result, StepEnvRunner

class Length(Env):
    def step(self, state):
        return Result(len(state["action_text"]) % 3)

AgentRunner = StepEnvRunner(Length)
"""


@pytest.fixture
def configure(tmp_path, model_folder):
    tokenizer = tiny_tokenizer(None)
    tokenizer.eos_token = "<|bos|>"
    saved(tiny_model(eos_token_id=BOS_ID), tmp_path / "base", tokenizer)
    (tmp_path / "instruct").symlink_to(model_folder)
    (tmp_path / "chatml.jinja").write_text(CHATML)
    (tmp_path / "chatml.json").write_text(json.dumps({"chat_template": CHATML}))
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": [user("hi")], "label": 1}))
    chat = [user("hi"), {"role": "assistant", "content": "the answer"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))

    def configure(template, *overrides):
        setting = f", chat_template = '{template}'" if template else ""
        (tmp_path / "run.toml").write_text(
            f"model = {{name = 'base', device = 'cpu'{setting}}}\nagent.path = 'agent.py'\ndata.train = 'data.jsonl'\n"
            "engine.backend = 'builtin'\nrollout = {groups_per_step = 1, max_new_tokens = 4}\ntrain.steps = 1\n"
        )
        return load_config(tmp_path / "run.toml", overrides)

    return configure


def test_without_a_template_the_error_names_the_setting(configure):
    with pytest.raises(InstarError, match=r"set model\.chat_template"):
        Conversation(ChatFormat.load(**configure(None).model.chat_settings), [user("hi")], None)


@pytest.mark.parametrize("template", ["chatml.jinja", "chatml.json", "instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_file_or_another_model_gives_the_template_and_its_stop_token(configure, template):
    chat = ChatFormat.load(**configure(template).model.chat_settings)
    assert Conversation(chat, [user("hi")], None).text.endswith(RENDERED)
    assert chat.stop_token_ids == [BOS_ID, END_ID]


def test_a_warm_start_the_rollouts_and_the_final_model_all_have_the_template(configure, cluster, tmp_path):
    sft = [f"sft.data={tmp_path}/chats.jsonl", "sft.epochs=30", "sft.lr=1e-2", "rollout.temperature=0.1"]
    cluster.train(configure("chatml.jinja", *sft, "rollout.max_new_tokens=20"))

    tokenizer = AutoTokenizer.from_pretrained(cluster.folder / "final")
    assert tokenizer.chat_template == CHATML
    assert GenerationConfig.from_pretrained(cluster.folder / "final").eos_token_id == [BOS_ID, END_ID]
    (record,) = instar.subscribe(cluster.folder, follow=False, trained=True)
    assert tokenizer.decode(record.group.episodes[0].segments[0].token_ids) == f"{RENDERED}the answer{END}"


def test_a_template_that_ends_a_turn_with_no_token_of_the_model_warns(configure, tmp_path, caplog):
    (tmp_path / "other.jinja").write_text(CHATML.replace(END, "<|eot_id|>"))
    assert ChatFormat.load(**configure("other.jinja").model.chat_settings).stop_token_ids == [BOS_ID]
    assert "<|eot_id|>" in caplog.text and "rollout.stop" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("absent.jinja", None, "there is no file"),
        ("base", None, "has no chat template"),
        ("empty.jinja", "", "holds no template"),
        ("broken.jinja", "{% for m in messages %}", "refuses"),
        ("prose.jinja", "chatml", "does not write the messages"),
        ("other.json", "{}", "holds no template"),
        ("broken.json", "{", "Expecting"),
    ],
)
def test_a_useless_template_is_refused_at_the_start(configure, tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    config = configure(name)
    with pytest.raises(InstarError, match=rf"model\.chat_template: .*{cause}"):
        check_files(config)
        ChatFormat.load(**config.model.chat_settings)


@pytest.mark.parametrize("override", ["model.chat_template=other/model", "data.raw_prompts=true"])
def test_a_run_cannot_resume_with_its_prompts_rendered_in_another_way(configure, override):
    with pytest.raises(InstarError, match=override.partition("=")[0]):
        check_resume(configure("chatml.jinja", override), configure("chatml.jinja"), 1)

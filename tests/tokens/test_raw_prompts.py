"""String prompts that have been through a chat template already."""

import pytest
from tokenizers import processors

from chats import END, FAMILIES, chat_format, user
from instar.agents import Env, Result
from instar.tokens.conversation import Conversation
from instar_protocol.messages import Prompt, Sampling, Tokens
from instar_services.agent_pool.loading import load_kit
from instar_services.config import load_config
from scripted_env import run
from tiny import saved, tiny_model, tiny_tokenizer

RENDERED = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
INST = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
AGENT = """
from instar.agents import Env, Result, StepEnvRunner

class Once(Env):
    def step(self, state):
        return Result()

AgentRunner = StepEnvRunner(Once)
"""


class Once(Env):
    async def step(self, state):
        return Result(1)


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_rendered_prompt_gets_a_warning_that_names_the_setting(family, caplog):
    tokenizer = chat_format(family).tokenizer
    rendered = tokenizer.apply_chat_template([user("hi")], tokenize=False, add_generation_prompt=True)
    await run(Once, "a", prompt=Prompt(rendered), tokenizer=tokenizer)
    assert "data.raw_prompts" in caplog.text


async def test_a_template_without_special_tokens_is_recognised_too(caplog):
    await run(Once, "a", prompt=Prompt("[INST] hi [/INST]"), tokenizer=tiny_tokenizer(INST))
    assert "data.raw_prompts" in caplog.text


async def test_there_is_no_warning_for_a_mere_mention_or_a_prompt_that_reset_takes_as_it_is(caplog):
    class AsItIs(Once):
        async def reset(self, state):
            return {"observation": RENDERED}

    await run(Once, "a", prompt=Prompt(f"what does {END} mean?"))
    await run(AsItIs, "a", prompt=Prompt(RENDERED))
    assert caplog.messages == []


@pytest.fixture
def chat_with(tmp_path):
    """Returns a function from overrides to a worker's format, for a model whose tokenizer adds BOS."""
    tokenizer = tiny_tokenizer()
    adds_bos = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    saved(tiny_model(), tmp_path / "model", tokenizer)
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "run.toml").write_text("model.name = 'model'\nagent.path = 'agent.py'\ndata.train = 'unused'\n")
    return lambda *overrides: load_kit(load_config(tmp_path / "run.toml", overrides)).chat


def started(chat, prompt):
    conversation = Conversation(chat, prompt, None)
    conversation.start()
    return conversation


def test_the_warning_comes_once(chat_with, caplog):
    chat = chat_with()
    started(chat, RENDERED)
    started(chat, [user(RENDERED)])
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("prompt", [RENDERED, f"<|bos|>{RENDERED}", "2 + 2 ="])
def test_a_raw_prompt_is_taken_as_it_is_with_one_bos_and_messages_can_follow(chat_with, prompt, caplog):
    chat = chat_with("data.raw_prompts=true")
    conversation = started(chat, prompt)
    plain = prompt.removeprefix("<|bos|>")
    assert conversation.context.token_ids().tolist() == chat.tokenizer.encode(plain)

    reply = chat.encode_more(f"4{END}")
    conversation.add_reply(Tokens("r", 0, reply, [-1.0] * 2, [0] * 2, "stop_token"), Sampling(2))
    conversation.add_messages([user("hi")])
    assert chat.decode(conversation.context.token_ids()) == f"<|bos|>{plain}4{END}\n{RENDERED}"
    assert caplog.messages == []


def test_messages_still_go_through_the_template(chat_with):
    chat = chat_with("data.raw_prompts=true")
    assert chat.decode(started(chat, [user("hi")]).context.token_ids()) == RENDERED

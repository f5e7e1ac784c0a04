"""Plays the agent files of docs/harnesses.md, on Qwen3's chat template."""

import functools
import json
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from trl.chat_template_utils import add_response_schema

from chats import END, episode_of
from instar.agents.runner import load_runner
from instar.tokens.chat import ChatFormat
from instar_protocol.messages import Prompt
from manual import ROOT, blocks
from tiny import tiny_model

PAGE = ROOT / "docs" / "harnesses.md"
FILES = {block.file_name: block.code for block in blocks(PAGE) if block.file_name}
HARNESSES = [Path(name).stem.removeprefix("with_") for name in FILES if name.startswith("with_")]
QUESTION = Prompt("What is 1234 + 4321?", "5555")
MAX_LENGTH = 64_000


@functools.cache
def english_format(**template_args):
    """A coding agent's prompt has 50,000 characters. This tokenizer knows enough English to keep it short."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=["<|bos|>", "<|im_start|>", END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(topics.values(), trainer)
    template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return ChatFormat(add_response_schema(tokenizer), template_args=template_args)


def long_model():
    """A random model for that tokenizer, which is quick on long contexts."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return tiny_model(vocab_size=len(english_format().tokenizer), max_position_embeddings=MAX_LENGTH, **sizes)


def says(text):
    """A reply that reasons first."""
    return f"<think>\nOne step at a time.\n</think>\n\n{text}{END}"


def calls(name, /, **arguments):
    return says(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")


def runner_of(harness):
    """The page's files must be in the working folder."""
    return load_runner(Path(f"with_{harness}.py"))


async def play(harness, *replies, **settings):
    """Returns the episode and the scripted engine."""
    agent = runner_of(harness).agent_cls()
    settings = {"chat": english_format(), "prompt": QUESTION, "max_length": MAX_LENGTH} | settings
    return await episode_of(agent.run, *replies, **settings)

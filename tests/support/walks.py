"""Real chat templates on tokenizers that have their control tokens, and random walks through a reply's grammar."""

import copy
import functools
import re
from importlib.resources import files

import numpy as np
from transformers import AutoTokenizer
from trl.chat_template_utils import add_response_schema

from instar.sampling.grammar import Grammars
from instar.tokens.chat import ChatFormat
from tiny import tiny_tokenizer

THINK = "<think> </think>"
QWEN = f"{THINK} <tool_call> </tool_call>"
GLM = f"{QWEN} <arg_key> </arg_key> <arg_value> </arg_value>"
DEEPSEEK = "<|tool_calls_begin|> <|tool_calls_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_sep|>"
WIDE = str.maketrans("|_", "\uff5c\u2581")  # DeepSeek's own bar and underscore
DEEPSEEK_TOKENS = tuple(
    text.translate(WIDE) for text in ("<|end_of_sentence|>", "<|User|> <|Assistant|>", f"{THINK} {DEEPSEEK}")
)

# By TRL's name for the template: the stop tokens, the other special tokens, and the added tokens that are not special.
MODELS = {
    "qwen2_5": ("<|im_end|>", "", "<tool_call> </tool_call>"),
    "qwen3": ("<|im_end|> <|endoftext|>", "", QWEN),
    "qwen3_thinking_2507": ("<|im_end|>", "", QWEN),
    "qwen3_6": ("<|im_end|>", "", QWEN),
    "qwen3_coder": ("<|im_end|>", "", QWEN),
    "nemotron_3_nano": ("<|im_end|>", "", QWEN),
    "glm4moe": ("<|user|> <|observation|>", "<|assistant|> <|system|>", GLM),
    "glm4_7": ("<|user|> <|observation|>", "<|assistant|> <|system|>", GLM),
    "llama3_1": ("<|eot_id|> <|eom_id|>", "<|start_header_id|> <|end_header_id|>", ""),
    "deepseekv3": DEEPSEEK_TOKENS,
    "deepseekv3_v5": DEEPSEEK_TOKENS,
    "gptoss": ("<|return|> <|call|>", "<|start|> <|channel|> <|message|> <|end|>", ""),
    "gemma3": ("<end_of_turn>", "<start_of_turn>", ""),
    "gemma4_v5": ("<turn|> <|tool_response>", '<|turn> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>', ""),
    "smollm2": ("<|im_end|>", "", ""),
    "lfm2_2_5": ("<|im_end|>", "<|tool_call_start|> <|tool_call_end|>", THINK),
}
WITHOUT_RESPONSE_TEMPLATE = ("gemma3", "smollm2")


@functools.cache
def real_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.cache
def model_chat(name, tags_are_tokens=True, real_vocabulary=False):
    """Without `tags_are_tokens`, a tag such as <think> is plain text."""
    stops, specials, added = (texts.split() for texts in MODELS[name])
    tokenizer = copy.deepcopy(real_tokenizer()) if real_vocabulary else tiny_tokenizer()
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"eos_token": stops[0], "additional_special_tokens": stops + specials})
    tokenizer.add_tokens(added if tags_are_tokens else [])
    if name not in WITHOUT_RESPONSE_TEMPLATE:
        add_response_schema(tokenizer)
    return ChatFormat(tokenizer, tokenizer.convert_tokens_to_ids(stops))


@functools.cache
def _grammars(chat):
    return Grammars(chat.tokenizer)


def _allowed(state):
    return np.flatnonzero(np.unpackbits(np.frombuffer(state.allowed(), np.uint8), bitorder="little"))


def allows(chat, grammar, reply):
    """Returns whether a model could sample the reply, tokenized as usual. The reply ends with its stop token."""
    state = _grammars(chat).start(grammar, chat.stop_token_ids)
    for token in chat.encode_more(reply):
        if token not in _allowed(state):
            return False
        state.add(token)
    return True


def walk(chat, grammar, seed, max_tokens=600):
    """Returns the ids of a random reply within the grammar, or None if it has not ended.

    A uniform choice would hardly ever leave free text, so the walk often heads for a tag or a closing mark.
    """
    random = np.random.default_rng(seed)
    state = _grammars(chat).start(grammar, chat.stop_token_ids)
    tags = sorted(set(re.findall(r"</?\w+>", f"{chat.tokenizer.chat_template}{grammar}")))
    exits = [chat.encode_more(text) for text in (*tags, *(f"\n{tag}" for tag in tags), *'"}],')]
    exits += [[token] for token in chat.tokenizer.added_tokens_decoder]
    ids, planned = [], []
    while len(ids) < max_tokens:
        allowed = _allowed(state)
        if not (planned and planned[0] in allowed):
            planned = [int(random.choice(allowed))]
            if random.random() < 0.4:
                starts = np.isin([tokens[0] for tokens in exits], allowed)
                planned = list(exits[random.choice(np.flatnonzero(starts))]) if starts.any() else planned
        ids.append(planned.pop(0))
        state.add(ids[-1])
        if ids[-1] in chat.stop_token_ids:
            return ids
    return None

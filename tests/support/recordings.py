"""Run folders with chosen contents, written as a trainer writes them."""

import numpy as np

from instar.records import run_files
from instar_protocol.messages import Episode, Group, Prompt, StepEvent, Turn
from tiny import segment, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def conversation(*texts, version=0):
    """A segment of context and replies by turns, and each reply's span."""
    parts = [TOKENIZER.encode(text) for text in texts]
    ids, ends = [token for part in parts for token in part], np.cumsum([*map(len, parts)]).tolist()
    mask = [index % 2 for index, part in enumerate(parts) for _ in part]
    logprobs, versions = -np.linspace(0, 4, len(ids)), version + (np.arange(len(ids)) >= len(ids) - 2)
    return segment(ids, mask, logprobs, versions), list(zip(ends[::2], ends[1::2], strict=False))


def episode(name, reward, *conversations):
    turns = [Turn(n, *span, "stop_token", None) for n, (_, spans) in enumerate(conversations) for span in spans]
    return Episode(name, reward, reward, "done", [segment for segment, _ in conversations], turns)


def group(task, prompt="what is", replies=("wrong", "right"), purpose="train", label=None):
    episodes = [episode(f"{task}-{n}", float(n), conversation(prompt, reply)) for n, reply in enumerate(replies)]
    return Group(task, purpose, Prompt(prompt, label), episodes, [], 0 if purpose == "eval" else None)


def step(number, *trained, **dropped):
    return StepEvent(number, number, list(trained), dropped, {"reward": 0.5}, number - 1)


def record(folder, *messages):
    folder.mkdir(exist_ok=True)
    TOKENIZER.backend_tokenizer.save(str(folder / run_files.TOKENIZER))
    for message in messages:
        run_files.append_message(folder, message)
        if isinstance(message, StepEvent):
            run_files.append_metrics(folder, {"step": message.step, **message.metrics})
    return folder

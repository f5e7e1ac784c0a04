"""Run folders with chosen contents, written as a trainer writes them."""

import numpy as np

from instar.records import run_files
from instar_protocol.messages import Episode, Group, Prompt, StepEvent, Turn
from tiny import segment, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def conversation(*texts, version=0):
    """Returns a segment in which context and replies alternate, and the start and end of each reply in it.

    Its log-probs fall from 0 to -4, and its last two tokens have the next version.
    """
    token_ids = []
    loss_mask = []
    reply_spans = []
    for index, text in enumerate(texts):
        tokens = TOKENIZER.encode(text)
        is_reply = index % 2
        if is_reply:
            reply_spans.append((len(token_ids), len(token_ids) + len(tokens)))
        token_ids += tokens
        loss_mask += [is_reply] * len(tokens)
    logprobs = -np.linspace(0, 4, len(token_ids))
    versions = np.full(len(token_ids), version)
    versions[-2:] += 1
    return segment(token_ids, loss_mask, logprobs, versions), reply_spans


def episode(name, reward, *conversations):
    """Returns an episode with a segment for each conversation."""
    segments = []
    turns = []
    for index, (tokens, reply_spans) in enumerate(conversations):
        segments.append(tokens)
        turns += [Turn(index, start, end, "stop_token", None) for start, end in reply_spans]
    return Episode(name, reward, reward, "done", segments, turns)


def group(task, prompt="what is", replies=("wrong", "right"), purpose="train", label=None):
    """Returns a group with an episode for each reply, whose reward is its index."""
    episodes = [episode(f"{task}-{n}", float(n), conversation(prompt, reply)) for n, reply in enumerate(replies)]
    eval_step = 0 if purpose == "eval" else None
    return Group(task, purpose, Prompt(prompt, label), episodes, [], eval_step)


def step(number, *trained, **dropped):
    """Returns the event of a step that trained on some tasks, and dropped others for the given reasons."""
    return StepEvent(number, number, list(trained), dropped, {"reward": 0.5}, number - 1)


def record(folder, *messages):
    """Appends groups and step events to a run's folder, and returns the folder."""
    folder.mkdir(exist_ok=True)
    TOKENIZER.backend_tokenizer.save(str(folder / run_files.TOKENIZER))
    for message in messages:
        run_files.append_message(folder, message)
        if isinstance(message, StepEvent):
            run_files.append_metrics(folder, {"step": message.step, **message.metrics})
    return folder

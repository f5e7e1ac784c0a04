"""Batches for supervised training: given conversations, tokenized turn by turn just as a rollout would have been."""

import random
from collections.abc import Iterator, Sequence

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.tokens.chat import ChatFormat, Gallery
from instar.tokens.history import History, written_reply
from instar.tokens.replies import Reader
from instar.tokens.token_tree import Exchange, to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Group, Prompt, Sampling, Tokens


def supervised_batches(
    chats: Sequence[Prompt], policy: Policy, *, size: int, epochs: int = 1, seed: int = 0, max_length: int = 4096
) -> Iterator[Batch]:
    """Yields batches in which the assistant's turns train. Each conversation is a group of one episode.

    Args:
        chats: prompts whose content is a whole conversation, as a list of messages.
        policy: gives the chat template and the tokenizer.
        size: the number of conversations in a batch. An epoch's last batch may have fewer.
        epochs: how often to go through the conversations, each time in a new random order.
        seed: for those orders.
        max_length: a conversation with more tokens than this is an error.
    """
    chat = policy.chat
    _check_conversations(policy, chats, max_length)
    step = 0
    for epoch in range(epochs):
        order = list(range(len(chats)))
        random.Random(f"{seed}/{epoch}").shuffle(order)
        for start in range(0, len(order), size):
            step += 1
            groups = [_to_group(chat, chats[index], max_length) for index in order[start : start + size]]
            yield Batch(step=step, version=0, groups=groups, max_lag=0)


def _check_conversations(policy: Policy, conversations: Sequence[Prompt], max_length: int) -> None:
    """Tokenizes all conversations before the first step, so that a bad one cannot end a run halfway."""
    for number, conversation in enumerate(conversations, 1):
        try:
            (episode,) = _to_group(policy.chat, conversation, max_length).episodes
            policy.check_length(max(len(segment.token_ids) for segment in episode.segments))
        except InstarError as error:
            raise InstarError(f"conversation {number}: {error}") from None


def _to_group(chat: ChatFormat, conversation: Prompt, max_length: int) -> Group:
    """Makes an episode of the conversation, as if the policy had sampled each of the assistant's replies."""
    messages = chat.escape([] if isinstance(conversation.content, str) else conversation.content)
    tools = conversation.tools
    history = History(chat)
    gallery: Gallery = {}
    for index, message in enumerate(messages):
        if index == 0 or message["role"] != "assistant":
            continue
        prompt_text, reply_text = written_reply(chat, messages[: index + 1], tools, gallery)
        tokens = _as_if_sampled(chat, reply_text)
        exchange = Exchange(history.context(prompt_text, tools, gallery), tokens, Sampling(len(tokens.token_ids)))
        if exchange.end > max_length:
            raise InstarError(f"it reaches {exchange.end} tokens; the limit is {max_length}")
        reply, _ = Reader(chat, None).finish(tokens)
        history.add(prompt_text, exchange, reply)
    if not history.exchanges:
        raise InstarError("it has no reply of the assistant's to learn from")
    segments, turns = to_segments(history.exchanges)
    episode = Episode(episode_id="chat", reward=0.0, score=0.0, stop_reason="done", segments=segments, turns=turns)
    return Group(task_id=episode.episode_id, purpose="train", prompt=conversation, episodes=[episode])


def _as_if_sampled(chat: ChatFormat, reply_text: str) -> Tokens:
    """Returns what an engine would send for this reply, with log-probs of 0 and policy version 0."""
    token_ids = chat.encode_more(reply_text)
    return Tokens(
        request_id="",
        offset=0,
        token_ids=token_ids,
        logprobs=[0.0] * len(token_ids),
        versions=[0] * len(token_ids),
        finish="stop_token" if token_ids[-1] in chat.stop_token_ids else "length",
    )

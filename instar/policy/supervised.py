"""Batches of given conversations, tokenized turn by turn just as a rollout would have been."""

import random
from collections.abc import Iterator, Sequence

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.tokens.chat import ChatFormat, Gallery
from instar.tokens.history import History, written_reply
from instar.tokens.replies import Reader
from instar.tokens.token_tree import Exchange, to_segments
from instar_protocol.errors import InstarError
from instar_protocol.messages import Episode, Group, Prompt, Tokens


def supervised_batches(
    chats: Sequence[Prompt], policy: Policy, *, size: int, epochs: int = 1, seed: int = 0, max_length: int = 4096
) -> Iterator[Batch]:
    """Each prompt's content is a whole conversation, of which the assistant's turns train."""
    chat, step = policy.chat, 0
    for number, prompt in enumerate(chats, 1):  # before the first step, so that none is in vain
        try:
            _group(chat, prompt, max_length)
        except InstarError as error:
            raise InstarError(f"conversation {number}: {error}") from None
    for epoch in range(epochs):
        order = list(range(len(chats)))
        random.Random(f"{seed}/{epoch}").shuffle(order)
        for start in range(0, len(order), size):
            step += 1
            yield Batch(step, 0, [_group(chat, chats[i], max_length) for i in order[start : start + size]], 0)


def _group(chat: ChatFormat, prompt: Prompt, max_length: int) -> Group:
    messages, history = chat.escape([] if isinstance(prompt.content, str) else prompt.content), History(chat)
    gallery: Gallery = {}
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            before, said = written_reply(chat, messages[: index + 1], prompt.tools, gallery)
            ids = chat.encode_more(said)
            tokens = Tokens("", 0, ids, [0.0] * len(ids), [0] * len(ids))
            tokens.finish = "stop_token" if ids[-1] in chat.stop_token_ids else "length"
            exchange = Exchange(history.context(before, prompt.tools, gallery), tokens, temperature=1.0)
            if exchange.end > max_length:
                raise InstarError(f"it reaches {exchange.end} tokens; the limit is {max_length}")
            history.add(before, exchange, Reader(chat, None).finish(tokens)[0])
    if not history.exchanges:
        raise InstarError("it has no reply of the assistant's to learn from")
    episode = Episode("chat", 0.0, 0.0, "done", *to_segments(history.exchanges))
    return Group(episode.episode_id, "train", prompt, [episode])

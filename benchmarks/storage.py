"""A group's bytes against its turns, and the time to encode and decode it: whole, and with shared prefixes.

"Whole" is how format 1 stores segments. The ids are random, from a vocabulary of Qwen3's size.
"""

import time

import msgspec
import numpy as np

from instar.tokens.token_tree import Context, Exchange, to_segments
from instar_protocol.codec import decode, encode
from instar_protocol.messages import Episode, Group, Image, Prompt, Sampling, Tokens

VOCABULARY = 151_936
SAMPLES = 8
SYSTEM_PROMPT, REASONING, ANSWER, OBSERVATION = 2000, 200, 50, 150  # tokens
LAYERS, TOP_K, EXPERTS = 48, 8, 128  # as in Qwen3-30B-A3B
IMAGE_BYTES = 200_000
SUPPORT = 8  # ids, where the replies have supports
TIMED_SECONDS = 3.0  # for each row

rng = np.random.default_rng(0)


def random_ids(count: int) -> list[int]:
    return rng.integers(VOCABULARY, size=count).tolist()


def exchange(context: Context, reply: list[int], top_k: int = 0) -> Exchange:
    logprobs = (-rng.exponential(size=len(reply))).tolist()
    tokens = Tokens("", 0, reply, logprobs, [0] * len(reply), "stop_token")
    if top_k:
        tokens.supports = [np.array([token, *random_ids(top_k - 1)], np.int32).tobytes() for token in reply]
    return Exchange(context, tokens, Sampling(len(reply), top_k=top_k))


def group_of(episodes: list[list[Exchange]]) -> Group:
    return Group("task", "train", Prompt(""), [Episode("e", 0.0, 0.0, "done", *to_segments(each)) for each in episodes])


def one_turn(images: list[Image] | None = None) -> Group:
    context = Context(random_ids(SYSTEM_PROMPT), images=images)
    return group_of([[exchange(context, random_ids(REASONING + ANSWER))] for _ in range(SAMPLES)])


def rewritten(turns: int, samples: int = SAMPLES, top_k: int = 0, has_clock: bool = False) -> Group:
    """Each turn drops the reasoning of the turn before. With `has_clock`, it also changes the prompt's first token."""
    prompt = random_ids(SYSTEM_PROMPT)
    episodes = []
    for _ in range(samples):
        history = list(prompt)
        exchanges = []
        for turn in range(turns):
            if has_clock:
                history[0] = turn
            answer = random_ids(ANSWER)
            exchanges.append(exchange(Context(history), random_ids(REASONING) + answer, top_k))
            history += answer + random_ids(OBSERVATION)
        episodes.append(exchanges)
    return group_of(episodes)


def with_experts(group: Group) -> Group:
    """Gives the tokens that a segment shares with the one before the same experts, as an engine's cache does."""
    for episode in group.episodes:
        shared = np.zeros((0, LAYERS, TOP_K), np.uint8)
        for segment, turn in zip(episode.segments, episode.turns, strict=True):
            new = rng.integers(EXPERTS, size=(turn.end - 1 - len(shared), LAYERS, TOP_K), dtype=np.uint8)
            segment.experts = np.concatenate([shared, new])
            shared = segment.experts[: turn.start]
    return group


def measure(group: Group) -> tuple[float, float, float]:
    """Returns the megabytes, and the processor's milliseconds to encode and to decode."""
    started = time.process_time()
    data = encode(group)
    encoded = time.process_time()
    decode(data)
    return len(data) / 1e6, 1000 * (encoded - started), 1000 * (time.process_time() - encoded)


def print_row(name: str, group: Group) -> None:
    """Measures both ways by turns, and takes the least times, so that other processes hardly count."""
    whole = msgspec.structs.replace(group, format=1)  # that format has no references
    rounds = []
    deadline = time.process_time() + TIMED_SECONDS
    while time.process_time() < deadline:
        rounds.append([measure(whole), measure(group)])
    cells = [" ".join(f"{figure:7.2f}" for figure in figures) for figures in np.min(rounds, axis=0)]
    print(f"{name:36}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    print("MB, ms to encode and ms to decode: whole | with shared prefixes")
    print_row("one turn", one_turn())
    print_row("one turn with an image", one_turn([Image(rng.bytes(IMAGE_BYTES), 1, 65)]))
    for count in (10, 20, 40, 80):
        print_row(f"{count} turns", rewritten(count))
    print_row("40 turns with supports", rewritten(40, top_k=SUPPORT))
    print_row("40 turns, the first token changes", rewritten(40, has_clock=True))
    print_row("40 turns with experts, one episode", with_experts(rewritten(40, samples=1)))

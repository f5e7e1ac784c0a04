"""Prints a run's groups as they come, for a terminal."""

from pathlib import Path

from instar.records.decoding import Decoder, prompt_line
from instar.records.subscription import Record, Subscription
from instar.records.terminal import printable
from instar_protocol.messages import Episode


def tail(folder: Path, last: int, follow: bool, width: int | None) -> None:
    """Prints the `last` groups of a run, and with `follow` all later ones too.

    With a `width`, each episode gets one line of at most so many characters. With None, episodes are shown whole.
    """
    decoder = None  # a run has no tokenizer in its folder before it has groups
    for record in Subscription(folder, back=last, follow=follow):
        if decoder is None:
            decoder = Decoder(folder)
        if width is None:
            for text in _whole_group(record, decoder):
                print(printable(text))
        else:
            for text in _brief_group(record, decoder):
                print(_one_line(text, width))
        print(flush=True)


def _whole_group(record: Record, decoder: Decoder) -> list[str]:
    texts = [_heading(record)]
    for episode in record.group.episodes:
        segments = [decoder.text(segment.token_ids.tolist()) for segment in episode.segments]
        texts.append(f"--- {episode.episode_id}: reward {episode.reward:g}, {episode.stop_reason}")
        texts.append("\n--- a new segment\n".join(segments))
    for failure in record.group.failed:
        texts.append(f"  failed  {failure.reason}: {failure.error}")
    return texts


def _brief_group(record: Record, decoder: Decoder) -> list[str]:
    texts = [_heading(record)]
    for episode in record.group.episodes:
        replies = " ▸ ".join(_replies(episode, decoder))
        texts.append(f"  {episode.reward:6.3g}  {replies}")
    for failure in record.group.failed:
        last_line = failure.error.rpartition("\n")[2]
        texts.append(f"  failed  {failure.reason}: {last_line}")
    return texts


def _heading(record: Record) -> str:
    """Says what became of the group, and gives its prompt and label."""
    group = record.group
    outcome = "untrained" if record.step_number is None else f"step {record.step_number}"
    if group.purpose == "eval":
        outcome = f"eval at {outcome}"
    if record.dropped:
        outcome += f", {record.dropped}"
    label = "" if group.prompt.label is None else f"  (label {group.prompt.label})"
    return f"{outcome}: {prompt_line(group.prompt)}{label}"


def _replies(episode: Episode, decoder: Decoder) -> list[str]:
    replies = []
    for turn in episode.turns:
        token_ids = episode.segments[turn.segment].token_ids[turn.start : turn.end]
        replies.append(decoder.text(token_ids.tolist()))
    return replies


def _one_line(text: str, width: int) -> str:
    line = printable(text.replace("\n", "⏎"))
    return line if len(line) <= width else line[: width - 1] + "…"

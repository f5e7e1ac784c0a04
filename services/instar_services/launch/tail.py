"""A run's groups as they come, for a terminal."""

from pathlib import Path

from instar.records.decoding import Decoder
from instar.records.logs import FolderLog
from instar.records.report import prompt_line
from instar.records.subscription import Record, Subscription
from instar_services.launch.display import printable


def tail(folder: Path, last: int, follow: bool, width: int | None) -> None:
    """With a width, each episode gets a line. With none, it is shown whole."""
    decoder = None
    for record in Subscription(lambda: FolderLog(folder), back=last, follow=follow):
        decoder = decoder or Decoder(folder)
        for line in _lines(record, decoder, whole=width is None):
            print(printable(line) if width is None else _shortened(printable(line.replace("\n", "⏎")), width))
        print(flush=True)


def _lines(record: Record, decoder: Decoder, whole: bool) -> list[str]:
    group = record.group
    fate = "untrained" if record.step_number is None else f"step {record.step_number}"
    fate = f"eval at {fate}" if group.purpose == "eval" else fate
    fate += f", {record.dropped}" if record.dropped else ""
    label = "" if group.prompt.label is None else f"  (label {group.prompt.label})"
    lines = [f"{fate}: {prompt_line(group.prompt)}{label}"]
    for episode in group.episodes:
        if whole:
            texts = (decoder.text(segment.token_ids.tolist()) for segment in episode.segments)
            lines += [
                f"--- {episode.episode_id}: reward {episode.reward:g}, {episode.stop_reason}",
                "\n--- a new segment\n".join(texts),
            ]
        else:
            replies = (episode.segments[t.segment].token_ids[t.start : t.end].tolist() for t in episode.turns)
            lines.append(f"  {episode.reward:6.3g}  {' ▸ '.join(map(decoder.text, replies))}")
    for failure in group.failed:
        lines.append(f"  failed  {failure.reason}: {failure.error if whole else failure.error.rpartition(chr(10))[2]}")
    return lines


def _shortened(line: str, width: int) -> str:
    return line if len(line) <= width else line[: width - 1] + "…"

"""Puts a line of metrics.jsonl into words, for the terminal. A figure that the line lacks is left out."""

from instar.records.metrics_file import Line

_EVAL = "eval_"
# Each is one line of details: the metrics that it shows, and the form of each.
_DETAILS = (
    {
        "reply_tokens": "reply {:.0f} tokens",
        "cut_replies": "cut {:.0%}",
        "turns": "turns {:.1f}",
        "entropy": "entropy {:.3g}",
        "reward_std": "reward std {:.2f}",
        "uniform_groups": "uniform {:.0%}",
    },
    {
        "episode_queue_seconds": "queue {:.1f} s",
        "episode_sampling_seconds": "sampling {:.1f} s",
        "episode_agent_seconds": "agent {:.1f} s",
        "tool_calls": "tool calls {:.1f}",
        "tool_errors": "tool errors {:.1f}",
        "clipped_fraction": "clipped {:.1%}",
    },
)
_SHOWN_UNLESS_ZERO = ("tool_calls", "tool_errors", "clipped_fraction")
_MAX_NAMES = 8  # of one kind, such as the sources. The report has all.


def step(line: Line) -> str:
    """Returns a training step's main figures."""
    figures = [f"reward {line['reward']:.3f}", *_named(line, "player_reward")]
    if failed := line.get("failed_episodes"):  # which the reward leaves out
        figures.append(f"failed episodes {failed}")
    figures += [f"{line['tokens_per_second']:,.0f} tokens/s", f"lag {line['lag']:.1f}"]
    return "  ".join(figures)


def evaluation(line: Line) -> str:
    """Returns an evaluation's main figures."""
    line = _figures(line)
    text = f"eval at step {line['step']}: reward {line['reward']:.3f}"
    if "reward_stderr" in line:
        text += f" ± {line['reward_stderr']:.3f}"
    text += f" over {line['episodes']} episodes"
    if failed := line.get("failed_episodes"):
        text += f" ({failed} more failed)"
    others = [name for name in line if "/" not in name and name.startswith(("pass@", "reverse_kl"))]
    return ", ".join([text, *(f"{name} {line[name]:.3f}" for name in others), *_named(line, "player_reward")])


def details(line: Line) -> list[str]:
    """Returns a few lines about a step's or an evaluation's replies, time, and parts of the reward."""
    line = _figures(line)
    rows = []
    for forms in _DETAILS:
        shown = [name for name in forms if name in line and (line[name] or name not in _SHOWN_UNLESS_ZERO)]
        rows.append([forms[name].format(line[name]) for name in shown])
    score = [f"score {line['score']:.3f}"] if line.get("score", line["reward"]) != line["reward"] else []
    rows.append([*score, *_named(line, "reward_parts"), *_named(line, "info")])
    rows.append([f"reward/{figure}" for figure in _named(line, "reward")])
    return ["  ".join(row) for row in rows if row]


def other_line(line: Line) -> str:
    """Returns all figures of a line that is neither a step's nor an evaluation's."""
    shown = {name: value for name, value in line.items() if name not in ("step", "version") and value is not None}
    return "  ".join(f"{name} {value:.4g}" for name, value in shown.items())


def _figures(line: Line) -> Line:
    """Returns the values that are not null, and names an evaluation's like a step's."""
    prefix = "" if "reward" in line else _EVAL
    return {name.removeprefix(prefix): value for name, value in line.items() if value is not None}


def _named(line: Line, kind: str) -> list[str]:
    """Returns the figures called KIND/NAME, without those that only repeat one for a single source."""
    sources = tuple(name.removeprefix("reward") for name in line if name.startswith("reward/"))
    figures = []
    for key, value in line.items():
        key_kind, _, name = key.partition("/")
        if key_kind == kind and name and not name.endswith(sources) and value is not None:
            figures.append(f"{name} {value:.3f}")
    return figures[:_MAX_NAMES]

"""Prints a tried episode. A mark in the margin shows the tokens that train, so that it needs no colours."""

from rich.console import Console

from instar.records.decoding import to_text
from instar.records.terminal import printable
from instar.tokens.chat import ChatFormat
from instar_protocol.messages import Episode, FailedEpisode
from instar_services.trying.episodes import Trial, Tried

_TRAINED = "▶"
_CONTEXT = "│"
_FINISHES = {
    "stop_token": "ended by a stop token",
    "stop_string": "ended by a stop string",
    "length": "cut at its limit",
}


class Transcript:
    """Prints to the console what came of a trial."""

    def __init__(self, console: Console, chat: ChatFormat) -> None:
        self._console = console
        self._chat = chat

    def show(self, trial: Trial, tried: Tried) -> None:
        """Prints each player's tokens and rewards, or the failure."""
        label = trial.task.prompt.label
        self._say(f"{trial.name}, label {label!r}" if label is not None else trial.name, "bold")
        old_rewards = {episode.episode_id: episode.reward for episode in trial.recorded}
        for outcome in tried.outcomes:
            if isinstance(outcome, FailedEpisode):
                self._show_failure(outcome, tried)
            else:
                self._show_tokens(outcome)
                self._show_result(outcome, old_rewards.get(outcome.episode_id))
        if tried.unused_replies:
            self._say(f"warning: the episode did not ask for the last {tried.unused_replies} --reply", "yellow")
        if tried.reused_results:
            self._say(f"{tried.reused_results} results of tools, reset or ctx.once are the recorded ones: see --rerun")

    def _show_tokens(self, episode: Episode) -> None:
        player = f"player {episode.player}, " if episode.player else ""
        for index, segment in enumerate(episode.segments):
            ids = segment.token_ids.tolist()
            counts = f"{len(ids)} tokens, of which {segment.loss_mask.sum()} train ({_TRAINED})"
            self._say(f"\n{player}segment {index + 1} of {len(episode.segments)}: {counts}", "bold")
            shown = 0
            turns = [(number, turn) for number, turn in enumerate(episode.turns, 1) if turn.segment == index]
            for number, turn in sorted(turns, key=lambda pair: pair[1].start):
                self._quote(ids[shown : turn.start], _CONTEXT)
                self._quote(ids[turn.start : turn.end], _TRAINED)
                facts = [f"{turn.end - turn.start} tokens", _FINISHES[turn.finish], f"reward {turn.reward:g}"]
                if turn.tool_calls:
                    facts.append(f"tool calls {turn.tool_calls}")
                self._say(f"  turn {number}: {', '.join(facts)}", "cyan")
                shown = turn.end

    def _show_result(self, episode: Episode, old_reward: float | None) -> None:
        recorded = "" if old_reward is None else f" (the run gave {old_reward:g})"
        self._say(f"\nreward {episode.reward:g}{recorded}, score {episode.score:g}, {episode.stop_reason}", "bold")
        if not episode.scored:
            self._say("  a limit came before the agent's reward, so agent.limit_reward applies")
        for name, value in episode.reward_parts.items():
            self._say(f"  reward_parts/{name}: {value:g}")
        for player, reward in episode.untrained_rewards.items():
            self._say(f"  player_reward/{player}: {reward:g}")
        for key, value in episode.info.items():
            self._say(f"  info/{key}: {to_text(value)}")

    def _show_failure(self, failure: FailedEpisode, tried: Tried) -> None:
        if tried.last_call:
            context, reply = tried.last_call
            self._say("\nthe last call to the model", "bold")
            self._quote(context, _CONTEXT)
            self._quote(reply, _TRAINED)
        self._say(f"\nfailed with {failure.reason}", "bold red")
        self._say(failure.error)
        if "requires the PyTorch library" in failure.error:
            self._say("\nTo start quickly, this command hid torch from Transformers. A run does not.", "bold")
            self._say("Add `import torch` at the top of your file, and try again.", "bold")

    def _quote(self, token_ids: list[int], mark: str) -> None:
        """A newline shows as ⏎, since it is a token too, and a new mark also starts a new line."""
        text = self._chat.decode_more(token_ids).replace("\n", "⏎\n")
        for line in filter(None, text.split("\n")):
            self._say(f"{mark} {line}", "green" if mark == _TRAINED else "dim")

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

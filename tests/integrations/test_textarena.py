"""TextArena, against the real package."""

import asyncio
import random
import re
from pathlib import Path

import nltk
import pytest
import textarena

from instar import InstarError
from instar.integrations.textarena import REMOTE_GAMES
from library_envs import play, runner_of

NIM = "textarena:Nim-v0-train"
TIC_TAC_TOE = "textarena:TicTacToe-v0-train"


def first_listed(prompt):
    return re.search(r"\[\w+\]", re.split("Available Moves:|available actions are:", prompt)[-1])[0]


async def test_self_play_gives_each_seat_its_own_replies_and_reward(tmp_path):
    runner = runner_of(tmp_path, NIM, "agent.env_args = {piles = [3], system_prompt = 'Move.'}")
    played = await play(runner, lambda prompt: "[0 1]" if "Nim, Player 0" in prompt else "[0 2]")
    assert played.rewards == {"player_0": -1, "player_1": 1}
    assert played.prompts[0].startswith("<|im_start|>system\nMove.<|im_end|>\n<|im_start|>user\nWelcome to Nim")
    assert [len(episode.turns) for episode in played.episodes.values()] == [1, 1]


async def test_a_forfeit_trains_the_seat_that_has_moved(tmp_path):
    played = await play(runner_of(tmp_path, NIM), "no idea")
    assert played.rewards == {"player_0": -1}
    assert (played.episode.untrained_rewards, played.episode.info["invalid_move"]) == ({"player_1": 1}, True)


async def test_evaluations_meet_the_random_opponent_from_each_seat_in_turn(tmp_path):
    runner = runner_of(tmp_path, TIC_TAC_TOE)
    games = [await play(runner, first_listed, seed, "eval") for seed in range(8)]
    for seed, game in enumerate(games):
        assert all(f"You are Player {seed % 2}" in prompt for prompt in game.prompts)
        episode = game.episode
        assert (episode.player, episode.untrained_rewards) == ("policy", {"opponent": -episode.reward})
        assert (episode.info["won"], episode.info["lost"]) == (episode.reward == 1, episode.reward == -1)
        assert "invalid move" not in "".join(game.prompts)
    assert {1, -1} <= {game.episode.reward for game in games}
    assert (await play(runner, first_listed, 3, "eval")).prompts == games[3].prompts
    assert set((await play(runner, first_listed)).rewards) == {"player_0", "player_1"}


async def test_a_function_or_the_frozen_model_can_be_the_opponent(tmp_path):
    (tmp_path / "nim.py").write_text("def one(observation):\n    assert 'pile 0' in observation\n    return '[0 1]'\n")
    text = "agent.env_args.piles = [3]\nagent.opponent = 'nim.py:one'\neval.opponent = 'frozen'\nfrozen.model = 'other'"
    runner = runner_of(tmp_path, NIM, text)
    assert [(await play(runner, "[0 1]", seed)).rewards for seed in (0, 1)] == [{"policy": 1}, {"policy": -1}]
    against_frozen = await play(runner, "[0 1]", 0, "eval", frozen="[0 2]")
    assert (against_frozen.rewards, len(against_frozen.episode.turns)) == ({"policy": -1}, 1)


async def test_games_at_the_same_time_keep_their_own_cards(tmp_path):
    runner = runner_of(tmp_path, "textarena:KuhnPoker-v0-train", "agent.env_args.max_rounds = 4")

    def cards(prompts):
        return re.findall(r"Your card is: '(\w)'", "".join(prompts))

    env = textarena.make("KuhnPoker-v0-train", max_rounds=4)
    env.reset(num_players=2, seed=5)
    alone = []
    while not alone or not env.step("[check]")[0]:
        alone.append(env.get_observation()[1])

    before = random.getstate()
    together = await asyncio.gather(*(play(runner, "[check]", seed) for seed in [5, 6, 7] * 3))
    assert [cards(game.prompts) for game in together[::3]] == [cards(alone)] * 3
    assert cards(together[1].prompts) != cards(alone)
    assert random.getstate() == before


async def test_games_of_one_and_of_three_players(tmp_path):
    alone = await play(runner_of(tmp_path, "textarena:GuessTheNumber-v0"), "[1000]")
    assert (alone.episode.player, alone.episode.info["invalid_move"]) == ("", True)
    three = await play(runner_of(tmp_path, "textarena:ThreePlayerTicTacToe-v0-train"), first_listed)
    assert set(three.rewards) == {"player_0", "player_1", "player_2"}


async def test_a_game_that_passes_the_turn_limit_is_not_scored(tmp_path):
    played = await play(runner_of(tmp_path, TIC_TAC_TOE), first_listed, max_turns=2)
    assert [(each.stop_reason, each.scored) for each in played.episodes.values()] == [("max_turns", False)] * 2


def test_a_word_game_downloads_nothing(tmp_path, monkeypatch):
    downloads = []
    monkeypatch.setattr(nltk, "download", lambda *names, **_: downloads.append(names))
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    with pytest.raises(InstarError, match=r"(?s)Resource.*words.*not found"):
        runner_of(tmp_path, "textarena:Hangman-v0")
    assert not downloads


def test_all_games_with_a_remote_judge_are_known():
    sources = Path(textarena.__file__).parent.glob("envs/*/env.py")
    assert {source.parent.name for source in sources if "OpenRouter" in source.read_text()} == set(REMOTE_GAMES)


def test_an_evaluation_with_no_fixed_opponent_is_mentioned(tmp_path, caplog):
    runner_of(tmp_path, NIM)
    assert "set eval.opponent" in caplog.text


@pytest.mark.parametrize(
    ("game", "text", "message"),
    [
        ("TicTacToe", "", "The closest are TicTacToe-v0"),
        ("Nim-v0", "agent.env_args.pile = [1]", "unexpected keyword argument 'pile'"),
        ("Nim-v0", "agent.env_args.num_players = 3", "has to be 2"),
        ("Nim-v0-raw", "", "without -raw"),
        ("Nim-v0", "eval.opponent = 'random'", "lists no legal moves"),
        ("IndianPoker-v0", "eval.opponent = 'random'", "lists no legal moves"),
        ("Nim-v0", "agent.opponent = 'none.py:move'", "none.py failed to load"),
        ("Nim-v0", "agent.opponent = 'frozen'", "needs frozen.model"),
        ("Nim-v0", "agent.opponent = 'best'", "agent.opponent cannot be"),
        ("GuessTheNumber-v0", "agent.opponent = 'random'", "one player"),
        ("Debate-v0", "", "allow_remote"),
    ],
)
def test_a_mistake_is_named_on_loading(tmp_path, monkeypatch, game, text, message):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    with pytest.raises(InstarError, match=message):
        runner_of(tmp_path, f"textarena:{game}", text)


async def test_an_opponents_bug_after_a_cut_reply_fails_the_episode(tmp_path):
    (tmp_path / "rival.py").write_text("def move(observation): raise KeyError('my bug')")
    runner = runner_of(tmp_path, NIM, "agent.opponent = 'rival.py:move'")
    played = await play(runner, "[0 1]" + " and so on" * 200, 0)
    assert "my bug" in played.error

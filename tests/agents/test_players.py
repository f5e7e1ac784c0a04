"""Several players in one episode: each has its own tokens, reward and baseline."""

import pickle

import openai
import pytest
import torch

import instar
from chats import END, episode_of
from instar.agents import Result
from instar.algorithms import grpo, has_varied_scores
from instar_services.trainer.advantages import estimate_advantages
from loops import rows_of
from tasks import groups_of, task_config
from tiny import tiny_tokenizer

GAME = """
import asyncio
import anthropic, openai
from instar.agents import ChatAgent, ChatAgentRunner, Result

class LongerWins(ChatAgent):
    def run(self, ctx):
        seller, buyer = ctx.player("seller"), ctx.player("buyer")
        watcher = ctx.player("watcher", model=ctx.untrained_model)
        assert ctx.player("seller") == seller

        def say(player, *messages):
            client = openai.OpenAI(base_url=player.base_url, api_key=player.api_key)
            return client.chat.completions.create(model="any", messages=messages).choices[0].message.content

        offer = say(seller, {"role": "user", "content": "you sell"})
        say(watcher, {"role": "user", "content": "you watch"})
        client = anthropic.Anthropic(base_url=buyer.session_url, api_key=buyer.api_key)
        answer = client.messages.create(model="any", max_tokens=6, messages=[{"role": "user", "content": "you buy"}])
        margin = len(offer) - sum(len(block.text) for block in answer.content)
        # The seller's seat is worth 100, which its baseline must take away.
        return Result(rewards={"seller": 100 + margin, "buyer": -100 - margin, "watcher": 7})

AgentRunner = ChatAgentRunner(LongerWins)
"""


def test_each_players_tokens_get_that_players_advantage_and_a_zero_sum_game_has_a_gradient(
    cluster, tmp_path, model_folder
):
    config = task_config(tmp_path, model_folder, GAME, f"agent.path={tmp_path}/task.py", "train.estimator=dr_grpo")
    (step,) = cluster.train(config)
    assert step["reward"] == 0 and step["grad_norm"] > 0 and step["episodes"] == 16
    assert step["player_reward/seller"] == -step["player_reward/buyer"] > 50 and step["player_reward/watcher"] == 7

    expected = {}
    for group in groups_of(cluster):
        for player, words in {"seller": "you sell", "buyer": "you buy"}.items():
            own = [episode for episode in group.episodes if episode.player == player]
            assert len(own) == 4 and all(words in tiny_tokenizer().decode(e.segments[0].token_ids) for e in own)
            mean = sum(episode.reward for episode in own) / 4
            expected |= {episode.episode_id: episode.reward - mean for episode in own}
    assert len(expected) == 16 and 0 < max(expected.values()) < 50

    (batch,) = instar.recorded_batches(cluster.folder)
    advantages = estimate_advantages(batch, config.train, instar.algorithms.dr_grpo, None, None, torch.device("cpu"))
    owners = [batch.episodes[index].episode_id for index in batch.tokens().episode_ids]
    assert advantages.by_token.tolist() == pytest.approx([expected[owner] for owner in owners])
    assert {row["player"] for row in rows_of(cluster) if row["trained_step"] == 1} == {"seller", "buyer"}


def test_a_game_that_one_seat_always_wins_has_no_signal():
    sides = [instar.Episode("e", r, r, "done", [], [], player=p) for p, r in [("x", 1), ("o", -1)] * 3]
    group = instar.Group("t", "train", instar.Prompt("play"), sides)
    batch = instar.Batch(1, 0, [group], max_lag=0)
    assert not has_varied_scores(group) and not grpo(batch.rewards, batch.group_ids).any()


def ask(player, **settings):
    client = openai.OpenAI(base_url=player.base_url, api_key=player.api_key, max_retries=0)
    client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}], **settings)


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        (Result(2), 2),
        (Result(2, rewards={"critic": 5}), 2),
        (Result(2, rewards={"solver": 5}), 5),
        (Result(rewards={"sovler": 5}), "nothing for the player 'solver'"),
        (Result(rewards={"solver": "high"}), "reward of solver must be one finite number"),
        (Result(rewards=[5]), "must be a dict"),
    ],
)
async def test_a_player_gets_its_own_reward_or_else_the_shared_one(result, outcome):
    def script(ctx):
        ask(ctx.player("solver"))
        return result

    episode, _ = await episode_of(script, f"a{END}")
    assert outcome in episode.error if isinstance(outcome, str) else episode.reward == outcome


async def test_a_player_has_its_own_key_and_turn_limit_and_ends_with_its_episode():
    players = []

    def script(ctx):
        players.extend([ctx.player("a"), ctx.player("b")])
        with pytest.raises(openai.AuthenticationError):
            ask(instar.agents.Player("a", players[0].base_url, "", players[1].api_key))
        with pytest.raises(instar.InstarError, match="a player's name"):
            ctx.player("a/b")
        with pytest.raises(instar.InstarError, match="another model"):
            ctx.player("a", model=ctx.untrained_model)
        for player in (*players, players[1]):
            ask(player)

    episode, engine = await episode_of(script, f"a{END}", f"b{END}", max_turns=1)
    assert len(engine.served) == 2 and (episode.stop_reason, episode.scored) == ("max_turns", False)
    with pytest.raises(openai.NotFoundError):
        ask(players[0])


async def test_a_bug_after_another_players_cut_reply_is_no_limit():
    def script(ctx):
        assert pickle.loads(pickle.dumps(ctx)).base_url == ctx.base_url
        ask(ctx.player("a"), max_tokens=1)
        ask(ctx.player("b"))
        raise KeyError("my bug")

    episode, _ = await episode_of(script, "a long reply", f"b{END}")
    assert episode.reason == "agent_error" and "my bug" in episode.error


def test_a_reward_function_sees_each_of_a_players_chats(cluster, tmp_path, model_folder):
    code = """
from instar.agents import ChatAgent, ChatAgentRunner, Result
from instar.agents.chat.client import complete

def user(text):
    return {"role": "user", "content": text}

class Chats(ChatAgent):
    async def run(self, ctx):
        first = await complete(ctx.player("a"), [user("one")])
        await complete(ctx.player("a"), [user("one"), {"role": "assistant", "content": first}, user("two")])
        await complete(ctx.player("a"), [user("three")])
        return Result()

AgentRunner = ChatAgentRunner(Chats)

def is_whole(messages, opening, player):
    questions = [user("one"), user("two"), user("three")]
    return (len(messages), messages[::2], opening, player) == (6, questions, questions[:1], "a")
"""
    task = [f"agent.path={tmp_path}/task.py", f"agent.rewards=['{tmp_path}/task.py:is_whole']"]
    (step,) = cluster.train(task_config(tmp_path, model_folder, code, *task))
    assert step["player_reward/a"] == 1

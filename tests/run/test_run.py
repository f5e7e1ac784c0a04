"""Training loops over the public library, against all the services."""

import asyncio
import copy
import itertools
import threading
import time

import numpy as np
import openai
import pytest
import torch

from cluster import Letters, metric, wait_until
from instar import InstarError, Policy, Prompt, SamplingParams, algorithms
from instar.agents import ChatAgent, Env, Result
from instar.algorithms import token_mean
from instar.engines.builtin.engine import BuiltinEngine
from instar.tokens.conversation import Conversation
from instar_protocol import bus, generation, roster
from instar_protocol.messages import PushPlan, Sampling, Task, Tokens, VersionReady
from instar_services.agent_pool import service as agent_pool
from instar_services.config import EngineConfig, load_config
from instar_services.engine import service as engine_service
from instar_services.trainer import loop as trainer
from loops import PROMPTS, SHORT, learn, metrics_of, rows_of
from misreporting import misreport_logprobs
from tiny import plain_logprobs, tiny_model, tiny_tokenizer


@pytest.fixture
def policy():
    return Policy.wrap(tiny_model(), tiny_tokenizer())


def test_a_plain_loop_learns_and_every_token_matches_its_own_version(cluster, policy):
    cluster.start(Letters)
    optimizer, versions = torch.optim.AdamW(policy.parameters(), lr=1e-2), {}
    with cluster.connect() as run:
        versions[run.publish(policy)] = copy.deepcopy(policy.model)
        before = run.evaluate(PROMPTS, samples=4, sampling=SHORT["sampling"])
        for batch in run.batches(PROMPTS, **SHORT | {"samples": 16}, steps=16):
            learn(policy, batch, optimizer)
            versions[run.publish(policy)] = copy.deepcopy(policy.model)
        after = run.evaluate(PROMPTS, samples=4, sampling=SHORT["sampling"])
    assert after > before + 0.1
    assert [line["step"] for line in metrics_of(cluster)] == [0, *range(1, 17), 16]

    rows = [row for row in rows_of(cluster) if row["purpose"] == "train"]
    assert len(rows) == 16 * 32 and all(row["trained_step"] for row in rows)
    assert len({row["prompt"] for row in rows[: 14 * 16]}) == 14  # no prompt returns within its epoch
    for row in rows[::7]:
        for version in set(row["versions"]) - {-1}:
            own = np.array(row["versions"]) == version
            expected = plain_logprobs(versions[version], row["token_ids"]).detach().numpy()
            np.testing.assert_allclose(np.array(row["logprobs"])[own], expected[own], atol=1e-4)


def test_engines_generate_while_the_trainer_trains(cluster, policy):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT, ahead=1, steps=4):
            # The loop is in mid-step and asks for nothing, yet the whole next batch gets done.
            done = 8 * min(batch.step + 1, 4)
            wait_until(lambda n=done: metric(cluster.actors["pool"], "episodes_total", outcome="done") == n)
            run.publish(policy)
    assert [line["lag"] for line in metrics_of(cluster)] == [0, 1, 1, 1]


def test_with_nothing_ahead_a_run_is_on_policy_and_repeats_from_its_seed(cluster, tmp_path):
    cluster.start(Letters)
    sampled, first_versions = [], []
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        policy = Policy.wrap(tiny_model(), tiny_tokenizer())
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
        with cluster.connect(dir=tmp_path / name, seed=seed) as run:
            first_versions.append(run.publish(policy))
            for batch in run.batches(PROMPTS, **SHORT, ahead=0, steps=2):
                assert all(set(s.versions[s.loss_mask]) == {batch.version} for _, s in batch.segments())
                learn(policy, batch, optimizer)
                run.publish(policy)
        sampled.append(sorted(s.token_ids.tolist() for _, s in batch.segments()))
    assert sampled[0] == sampled[1] != sampled[2]
    assert first_versions == [0, 3, 6]  # the engine has seen the earlier numbers, with other weights


def test_a_push_lands_under_running_episodes_and_loses_no_token(cluster, policy):
    (engine,) = cluster.start(Letters)
    old, stop = copy.deepcopy(policy.model), policy.tokenizer.eos_token_id
    with cluster.connect(timeout=240) as run:  # 1,500 tokens take long on a busy machine
        run.publish(policy)
        prompts = [Prompt("short"), Prompt("long")]

        class Long(Env):
            turns = 0

            async def step(self, state):
                self.turns += 1
                last = "short" in state["observation_text"] or self.turns == 2
                return Result(terminated=last, sampling_params={"max_tokens": 1500, "temperature": 0.3})

        cluster.kit.runner.env_cls = Long
        for batch in run.batches(iter(prompts), groups=1, samples=1, sampling=SamplingParams(1)):
            if batch.step == 1:
                seen = engine.stats.computed_tokens
                wait_until(lambda seen=seen: engine.stats.computed_tokens > seen + 40)
                policy.model.load_state_dict(tiny_model(seed=1).state_dict())
                run.publish(policy)
    (segment,), turn = batch.episodes[0].segments, batch.episodes[0].turns[1]
    assert set(segment.versions[turn.start :]) == {0, 1}
    assert turn.end - turn.start == 1500 or segment.token_ids[-1] == stop
    for version, model in enumerate([old, policy.model]):
        own = segment.versions == version
        expected = plain_logprobs(model, segment.token_ids, segment.temperatures).detach().numpy()
        np.testing.assert_allclose(segment.logprobs[own], expected[own], atol=1e-3)


def test_a_group_sticks_to_one_of_two_engines_that_share_the_load(cluster, policy):
    cluster.start(Letters, engines=2)
    with cluster.connect(engines=2) as run:
        run.publish(policy)
        wait_until(lambda: sum(b.engine.version == 0 for b in cluster.actors["router"].roster.up("engine")) == 2)
        next(run.batches(PROMPTS, groups=4, samples=7, ahead=0, sampling=SamplingParams(30)))
    sent = [metric(cluster.actors["router"], "requests_sent_total", to=f"engine-{i}") for i in (0, 1)]
    assert sum(sent) == 28 and all(count and count % 7 == 0 for count in sent)


@pytest.mark.parametrize("stream", [True, False])
def test_tokens_travel_in_parts_only_while_an_agent_reads_along(stream, cluster, policy, monkeypatch):
    monkeypatch.setattr(generation, "STREAM_SECONDS", 0)
    monkeypatch.setattr(generation, "CHUNK_SECONDS", 600)

    class Reader(ChatAgent):
        def run(self, ctx):
            with openai.OpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
                reply = client.chat.completions.create(model=ctx.model_name, messages=ctx.messages, stream=stream)
                return Result(sum(bool(chunk.choices[0].delta.content) for chunk in reply) if stream else 1)

    cluster.start(Reader)
    engine, parts = cluster.actors["engine-0"], []

    async def counted(subject, message, send=engine.send):
        parts.append(isinstance(message, Tokens))
        await send(subject, message)

    with cluster.connect() as run:
        run.publish(policy)
        monkeypatch.setattr(engine, "send", counted)
        batch = next(run.batches(PROMPTS, groups=1, samples=1, ahead=0, steps=1, sampling=SamplingParams(200)))
    ((_, segment),) = batch.segments()
    assert sum(parts) == (segment.loss_mask.sum() if stream else 1)
    assert (batch.rewards[0] > 2) == stream


def test_a_request_goes_on_elsewhere_when_its_engine_dies(cluster, policy, monkeypatch):
    monkeypatch.setattr(roster, "MISSED_BEATS", 2)
    monkeypatch.setattr(generation, "CHUNK_SECONDS", 0)
    cluster.start(Letters)
    router, sampling = cluster.actors["router"], SamplingParams(600, temperature=0.2)
    with cluster.connect() as run:
        run.publish(policy)

        def replace_engine():
            wait_until(lambda: metric(router, "generated_tokens_total") > 20)
            cluster.kill("engine-0")
            cluster.add_engine("engine-1")  # it gets its weights while the trainer waits for data

        threading.Thread(target=replace_engine).start()
        batch = next(run.batches(PROMPTS, groups=1, samples=1, ahead=0, sampling=sampling))
    ((_, segment),) = batch.segments()
    assert metric(router, "requests_retried_total") == 1
    assert metric(router, "generated_tokens_total") == segment.loss_mask.sum()
    expected = plain_logprobs(policy.model, segment.token_ids, 0.2).detach().numpy()
    np.testing.assert_allclose(segment.logprobs[segment.loss_mask], expected[segment.loss_mask], atol=1e-3)


def test_a_catch_up_never_sends_changed_weights_under_an_old_number(cluster, policy):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        policy.model.model.norm.weight.data *= 1.5
        late = cluster.add_engine("engine-1")
        wait_until(
            lambda: len(run._actor.roster.up("engine")) == len(cluster.actors["broadcaster"].roster.up("engine")) == 2
        )
        batch = next(run.batches(PROMPTS, **SHORT))
    assert late.version == batch.version == 1


def test_failed_episodes_are_left_out_and_counted(cluster, policy, caplog):
    count = itertools.count()

    class Flaky(Env):
        async def step(self, state):
            if state["label"] == "hopeless":
                raise ValueError("no")
            if (number := next(count)) == 0:
                await asyncio.sleep(3600)
            return Result(float("nan") if number == 1 else 5)

    cluster.start(Flaky, timeout=2)
    prompts = [Prompt("a", "hopeless"), Prompt("b"), Prompt("c " * 100)]
    with cluster.connect() as run:
        run.publish(policy)
        (batch,) = run.batches(iter(prompts), **SHORT, max_length=50)
    assert batch.rewards.tolist() == [5, 5]
    assert sorted(failure.reason for failure in batch.groups[0].failed) == ["bad_reward", "timeout"]
    (line,) = metrics_of(cluster)
    assert (line["reward"], line["failed_episodes"], line["dropped_groups"]) == (5, 10, 2)
    assert caplog.text.count("with agent_error") == caplog.text.count("with prompt_too_long") == 1


def test_requests_that_always_fail_are_retried_a_bounded_number_of_times(cluster, policy):
    cluster.start(Letters, engines=0)
    cluster.add_engine(cache_tokens=100)
    with cluster.connect() as run:
        run.publish(policy)
        with pytest.raises(InstarError, match=r"1 engine_error(.|\n)*cache_tokens is 100"):
            run.evaluate(PROMPTS[:1], sampling=SamplingParams(200))
    assert metric(cluster.actors["engine-0"], "requests_total", outcome="failed") <= generation.ATTEMPTS**2
    assert metric(cluster.actors["router"], "open_requests") == 0


def test_an_engine_that_ignores_temperature_stops_the_run(cluster, policy, monkeypatch):
    misreport_logprobs(monkeypatch, lambda logits, sampling: logits)
    cluster.start(Letters)
    with cluster.connect() as run, pytest.raises(InstarError, match="sampling temperature"):
        run.publish(policy)


def test_an_engine_with_another_model_config_stops_the_run(cluster, policy):
    cluster.start(Letters, engines=0)
    cluster.add_engine(model=tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 10.0}))
    with cluster.connect() as run, pytest.raises(InstarError, match=r"engine-0 .* run the model differently"):
        run.publish(policy)


def test_an_engine_that_goes_back_on_a_proved_push_stops_the_run(cluster, policy):
    class Forgetful(BuiltinEngine):
        async def load_weights(self, plan, first_rank):
            kept = self._model.model.norm.weight.data.clone()
            await super().load_weights(plan, first_rank)
            self._model.model.norm.weight.data.copy_(kept)

    cluster.start(Letters)
    cluster.add_engine("engine-1", kind=Forgetful)
    with cluster.connect(engines=2) as run:
        run.publish(policy)
        policy.model.model.norm.weight.data *= 1.05
        with pytest.raises(InstarError, match=r"engine-1 .* still uses something"):
            run.publish(policy)


def test_an_engine_with_other_tensors_is_refused_by_name(cluster, policy):
    cluster.start(Letters, engines=0)
    cluster.add_engine(model=tiny_model(tie_word_embeddings=False))
    with cluster.connect() as run, pytest.raises(InstarError, match=r"lm_head\.weight is missing"):
        run.publish(policy)
    assert "lm_head.weight is missing" in str(cluster.lives.pop("engine-0").exception(10))


def test_a_joiner_with_another_model_fails_alone(cluster, policy):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        cluster.add_engine("stranger", model=tiny_model(hidden_size=16))
        for _ in run.batches(PROMPTS, **SHORT, steps=2):
            run.publish(policy)
        assert "does not fit" in str(cluster.lives.pop("stranger").exception(10))


def test_an_engine_that_leaves_before_its_probe_holds_nothing_up(cluster, policy):
    class Leaving(BuiltinEngine):
        async def resume(self):
            await super().resume()
            cluster.actors["leaver"].state = "draining"

    cluster.start(Letters)
    cluster.add_engine("leaver", kind=Leaving)
    with cluster.connect(engines=2) as run:
        run.publish(policy)
        assert len(next(run.batches(PROMPTS, **SHORT)).episodes) == 8


def test_a_second_loop_goes_on_with_the_prompts_and_gets_none_of_the_firsts_tasks(cluster, policy):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        first = run.batches(PROMPTS, **SHORT, ahead=3)
        batches = [next(first), *run.batches(PROMPTS, **SHORT | {"samples": 3}, steps=8)]
        assert sorted(group.prompt.label for batch in batches for group in batch.groups) == list(range(16))
        assert [len(batch.episodes) for batch in batches] == [8, *[6] * 7]
        with pytest.raises(InstarError, match="has replaced this one"):
            next(first)


@pytest.mark.parametrize("mistake", [{"prompts": [Prompt({"role": "user"})]}, {"prompts": [5]}, {"max_length": 4e3}])
def test_a_task_that_no_pool_could_read_is_refused_at_once(cluster, policy, mistake):
    cluster.start(Letters)
    with cluster.connect() as run, pytest.raises(InstarError, match=r"cannot be sent|a row must be"):
        run.publish(policy)
        next(run.batches(**{"prompts": PROMPTS, **SHORT} | mistake))


def test_a_loop_may_publish_every_other_step(cluster, policy):
    cluster.start(Letters)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT, ahead=0, steps=4):
            learn(policy, batch, optimizer)
            if batch.step % 2 == 0:
                run.publish(policy)
    assert [line["version"] for line in metrics_of(cluster)] == [0, 1, 1, 2]


def test_a_timeout_shows_where_an_agent_blocks_the_pool(cluster, policy):
    release = threading.Event()

    class Blocking(Env):
        async def step(self, state):
            release.wait(30)

    cluster.start(Blocking, timeout=1)
    with cluster.connect() as run, pytest.raises(InstarError, match=r"release\.wait\(30\)"):
        run.publish(policy)
        run.evaluate(PROMPTS[:1], sampling=SamplingParams(1))
    release.set()


def test_ids_that_differ_from_what_the_engine_saw_stop_the_run(cluster, policy):
    cluster.start(Letters)
    add_reply = Conversation.add_reply

    def retokenize(conversation, *arguments):
        conversation.context.added[1] += 1
        return add_reply(conversation, *arguments)

    with cluster.connect() as run, pytest.MonkeyPatch.context() as patch:
        run.publish(policy)
        patch.setattr(Conversation, "add_reply", retokenize)
        with pytest.raises(InstarError, match="other token ids than its engine saw"):
            next(run.batches(PROMPTS, **SHORT))

    with cluster.connect() as run:  # the same run, whose journals have those episodes
        run.publish(policy)
        next(run.batches(PROMPTS, **SHORT))

    with pytest.raises(InstarError, match="differ in log-prob"), cluster.connect(dir=cluster.folder / "new") as run:
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT, steps=1):
            for _, segment in batch.segments():
                segment.token_ids = np.where(segment.loss_mask, segment.token_ids, 7).astype(np.int32)
            learn(policy, batch, torch.optim.SGD(policy.parameters(), lr=0))
            run.publish(policy)


def test_a_gate_that_rejects_most_of_the_data_says_so(cluster, policy, caplog):
    (engine,) = cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        for batch in run.batches(PROMPTS, **SHORT, steps=2):
            wait_until(lambda: metric(cluster.actors["pool"], "episodes_total", outcome="done") == 16)
            learn(policy, batch, torch.optim.SGD(policy.parameters(), lr=10))
            run.publish(policy)
    assert [line["gated_fraction"] > 0.5 for line in metrics_of(cluster)] == [False, True]
    assert "step 2: the gate rejected" in caplog.text

    policy.model.model.norm.weight.data[0] = torch.inf
    with cluster.connect(dir=cluster.folder / "next") as run, pytest.raises(InstarError, match="not finite"):
        run.publish(policy)
    assert engine.version == 2


def test_the_stock_trainer_skips_a_step_whose_gradient_is_not_finite(cluster, model_folder, tmp_path, monkeypatch):
    def poisoned(losses, part):
        return token_mean(losses, part) * (torch.nan if next(calls) == 1 else 1)

    calls = itertools.count()
    monkeypatch.setattr(algorithms, "token_mean", poisoned)
    (tmp_path / "data.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "run.toml").write_text(
        f"model = {{name = '{model_folder}', device = 'cpu'}}\nagent.path = 'unused'\neval.every = 2\n"
        "data = {train = 'data.jsonl', eval = 'data.jsonl'}\nrollout.max_new_tokens = 6\ntrain.steps = 3"
    )
    cluster.start(Letters)
    with cluster.connect() as run:
        trainer.train(run, load_config(tmp_path / "run.toml"))
    steps = [(line["skipped"], line["version"]) for line in metrics_of(cluster) if "reward" in line]
    assert steps == [(0, 1), (1, 1), (0, 2)]
    assert [line["step"] for line in metrics_of(cluster) if "eval_reward" in line] == [0, 2, 3]


def test_a_request_that_is_lost_on_the_way_is_sent_again(cluster, policy, monkeypatch):
    monkeypatch.setattr(generation, "SILENT_BEATS", 2)
    monkeypatch.setattr(generation, "KEEPALIVE_SECONDS", 0.3)
    cluster.start(Letters)
    engine, lost = cluster.actors["engine-0"], []
    with cluster.connect() as run:
        run.publish(policy)
        monkeypatch.setattr(engine, "receive", lambda m, receive=engine.receive: receive(m) if lost else lost.append(m))
        assert len(next(run.batches(PROMPTS, **SHORT, ahead=0)).episodes) == 8
    assert metric(cluster.actors["router"], "requests_retried_total") == 1
    assert metric(cluster.actors["pool"], "requests_retried_total") == 0  # the router said that it was still at it


def test_an_engine_whose_model_hangs_ends_itself(cluster, policy):
    cluster.start(Letters, engines=0)
    stuck, release = BuiltinEngine(tiny_model(), tiny_tokenizer()), threading.Event()
    cluster.add("stuck", engine_service.EngineService, lambda: stuck, "train", EngineConfig(stall_timeout=2))
    with cluster.connect() as run:
        run.publish(policy)
        stuck._step = lambda *_: release.wait(60)
        life = cluster.lives.pop("stuck")
        life.add_done_callback(lambda _: threading.Thread(target=cluster.add_engine, args=["stuck"]).start())
        assert len(next(run.batches(PROMPTS, **SHORT)).episodes) == 8
    assert "stall_timeout" in str(life.exception())
    release.set()


def test_a_group_that_comes_late_or_twice_is_ignored_and_counted(cluster, policy):
    cluster.start(Letters)
    with cluster.connect() as run:
        run.publish(policy)
        batches, actor = run.batches(PROMPTS, **SHORT, ahead=0), run._actor
        first = next(batches)
        actor.call(actor.bus.append("trajectories", first.groups[0], "another attempt"))
        assert first.groups[0].task_id not in [group.task_id for group in next(batches).groups]
        assert metric(actor, "groups_ignored_total") == 1


def test_an_engine_that_hangs_in_a_push_ends_alone(cluster, policy):
    cluster.start(Letters)
    stuck, release = cluster.add_engine("stuck"), threading.Event()
    with cluster.connect(engines=2, push_timeout=1) as run:
        run.publish(policy)
        stuck._weights.write = lambda *_: release.wait(60)
        for _ in run.batches(PROMPTS, **SHORT, steps=2):
            run.publish(policy)
        assert "hangs" in str(cluster.lives.pop("stuck").exception(30))
    release.set()


def test_episodes_outlast_their_timeout_and_the_ack_wait_while_there_is_no_engine(cluster, policy, monkeypatch):
    monkeypatch.setattr(roster, "MISSED_BEATS", 2)
    for module in (bus, agent_pool):
        monkeypatch.setattr(module, "ACK_WAIT", 2.0)
    cluster.start(Letters, timeout=5)
    with cluster.connect() as run:
        run.publish(policy)
        cluster.kill("engine-0")
        threading.Timer(7, cluster.add_engine, ["engine-1"]).start()
        batch = next(run.batches(PROMPTS, **SHORT, ahead=0))
    assert metric(cluster.actors["pool"], "episode_seconds_count") == len(batch.episodes) == 8


def test_messages_that_are_well_formed_but_wrong_kill_no_service(cluster, policy, monkeypatch):
    class Wordy(Env):
        async def step(self, state):
            return Result(info={"text": "x" * 2**21 * (state["label"] == 0)})

    monkeypatch.setattr(bus, "MAX_MESSAGE_BYTES", 2**21)
    cluster.start(Wordy)
    with cluster.connect() as run:
        run.publish(policy)
        actor = run._actor
        with pytest.raises(InstarError, match="does not fit"):
            actor.call(actor.bus.request("broadcaster", VersionReady(5, [], "127.0.0.1", 1, None, 1), PushPlan))
        actor.call(actor.bus.append("tasks", Task("x" * 70_000, "train", PROMPTS[0], 1, Sampling(1), 99, 0, 0), "long"))
        (batch,) = run.batches(iter(PROMPTS[:2]), **SHORT)
        time.sleep(1.2)
    assert [group.prompt.label for group in batch.groups] == [1] and cluster.actors["pool"].bus.malformed == 1
    assert not any(life.done() for life in cluster.lives.values())

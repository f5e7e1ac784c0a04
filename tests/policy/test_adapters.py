"""peft's adapters as a run's start, and ours in peft's auto classes."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import instar
from adapters import saved_adapter
from instar import InstarError, Lora, Policy
from instar.models.loading import load_model
from instar.tokens.chat import ChatFormat
from instar_services.config import load_config
from instar_services.launch.preflight import check_model
from tiny import CHATML, batch_of, plain_logprobs, saved, segment, tiny_model, tiny_vision_model

TOKENS = [3, 4, 5, 6, 7]
BATCH = batch_of(segment(TOKENS, [0, 1, 1, 1, 1]))
KINDS = {
    "lora": lambda: None,
    "rslora": lambda: peft.LoraConfig(r=4, use_rslora=True, target_modules="all-linear", rank_pattern={"k_proj": 3}),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, target_modules=["v_proj"]),
    "whole norms": lambda: peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["norm"]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
}


def assert_scores_as(policy, model, **settings):
    expected = plain_logprobs(model, TOKENS)[1:]
    torch.testing.assert_close(policy.score(BATCH, **settings).logprobs, expected, atol=1e-4, rtol=0)
    assert (expected - plain_logprobs(tiny_model(), TOKENS)[1:]).abs().max() > 0.01


def perturbed(policy):
    for parameter in policy.parameters():
        parameter.data.normal_(std=0.1)
    return policy


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_loads_with_its_base_and_all_weights_train(model_folder, tmp_path, kind):
    name, expected = saved_adapter(model_folder, tmp_path / "adapter", KINDS[kind]())
    policy = Policy.load(name, device="cpu")
    assert_scores_as(policy, expected)
    assert len(policy.parameters()) == len(list(tiny_model().parameters()))
    policy.save(tmp_path / "final")
    assert_scores_as(policy, AutoModelForCausalLM.from_pretrained(tmp_path / "final"))


def test_an_engine_in_bfloat16_gets_what_a_load_of_the_merged_model_gives(model_folder, tmp_path):
    name, expected = saved_adapter(model_folder, tmp_path / "adapter")
    merged = saved(expected.merge_and_unload(), tmp_path / "merged")
    ours, theirs = (load_model(each, torch.bfloat16, torch.device("cpu")) for each in (name, merged))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), atol=0, rtol=0)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight and ours.config.name_or_path == model_folder


def test_our_adapter_loads_the_standard_way_from_any_working_folder(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(model_folder).parent)
    policy = perturbed(Policy.load(Path(model_folder).name, device="cpu", lora=Lora(2, 4)))
    policy.save(tmp_path / "final")
    monkeypatch.chdir(tmp_path)
    assert_scores_as(policy, peft.AutoPeftModelForCausalLM.from_pretrained("final/adapter"))
    assert_scores_as(policy, AutoModelForCausalLM.from_pretrained("final/adapter"))


def test_a_vision_models_adapter_loads_in_peft_and_in_instar(tmp_path):
    model, processor = tiny_vision_model()
    policy = perturbed(Policy.load(saved(model, tmp_path / "base", processor), device="cpu", lora=Lora(2, 4)))
    policy.save(tmp_path / "final")
    loaded = peft.AutoPeftModel.from_pretrained(str(tmp_path / "final" / "adapter"))
    assert_scores_as(policy, loaded)
    assert_scores_as(Policy.load(str(tmp_path / "final" / "adapter"), device="cpu"), loaded)


@pytest.mark.parametrize("kind", ["lora", "rslora"])
def test_lora_on_an_adapter_saves_both_as_one_and_has_the_first_as_its_reference(model_folder, tmp_path, kind):
    name, start = saved_adapter(model_folder, tmp_path / "adapter", KINDS[kind]())
    policy = perturbed(Policy.load(name, device="cpu", lora=Lora(3, 12, ["q_proj", "up_proj"])))
    assert_scores_as(policy, start, base=True)
    policy.save(tmp_path / "final")
    shutil.rmtree(name)
    assert_scores_as(policy, peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "final" / "adapter")))


@pytest.mark.parametrize("kind", ["dora", "whole norms", "ia3"])
def test_lora_on_another_kind_of_adapter_warns_and_saves_no_adapter_that_lacks_it(model_folder, tmp_path, kind, caplog):
    name, _ = saved_adapter(model_folder, tmp_path / "adapter", KINDS[kind]())
    policy = perturbed(Policy.load(name, device="cpu", lora=Lora(2, 4)))
    assert "no adapter/" in caplog.text
    policy.save(tmp_path / "final")
    assert not (tmp_path / "final" / "adapter").exists()
    assert_scores_as(policy, AutoModelForCausalLM.from_pretrained(tmp_path / "final"))


def test_our_adapter_keeps_the_template_that_it_trained_with(model_folder, tmp_path):
    template = CHATML.replace("<|im_end|>", "<|bos|>")
    (tmp_path / "other.jinja").write_text(template)
    Policy.load(model_folder, lora=Lora(2, 4), chat_template=str(tmp_path / "other.jinja")).save(tmp_path / "final")
    chat = ChatFormat.load(str(tmp_path / "final" / "adapter"))
    assert (chat.tokenizer.chat_template, chat.stop_token_ids) == (template, [0, 2])


def test_a_run_and_its_teacher_start_from_adapters(model_folder, tmp_path, cluster):
    name, expected = saved_adapter(model_folder, tmp_path / "adapter")
    (tmp_path / "data.jsonl").write_text('{"prompt": "what is"}')
    (tmp_path / "run.toml").write_text(
        "model = {name = 'adapter', device = 'cpu'}\nfrozen.model = 'adapter'\ndata.train = 'data.jsonl'\n"
        "engine.backend = 'builtin'\nrollout = {groups_per_step = 1, max_new_tokens = 4}\n"
        "train = {steps = 1, estimator = 'on_policy_distill'}\n"
    )
    check_model(name, "model.name")
    (metrics,) = cluster.train(load_config(tmp_path / "run.toml"))
    assert metrics["reverse_kl"] == pytest.approx(0, abs=1e-4)
    (record,) = instar.subscribe(cluster.folder, follow=False)
    (sampled,) = record.group.episodes[0].segments
    by_peft = plain_logprobs(expected, sampled.token_ids)[sampled.loss_mask]
    torch.testing.assert_close(torch.tensor(sampled.logprobs[sampled.loss_mask]), by_peft, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "needs the model '/no/such/folder'"),
        ({"revision": "v2"}, "needs a revision"),
        ({"target_modules": ["q_proj"]}, r"do not fit.*o_proj"),
        ({"target_modules": ["q_proj", "o_proj", "v_proj"]}, r"do not fit.*v_proj"),
        ({"r": 5}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model_folder, tmp_path, changes, cause):
    name, _ = saved_adapter(model_folder, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InstarError, match=cause):
        Policy.load(name, device="cpu")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (peft.LoraConfig(r=2, target_modules=["lm_head"]), "tied embeddings"),
        (peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]), "tied embeddings"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "learned prompt"),
    ],
)
def test_an_adapter_whose_merge_would_be_another_model_is_refused(model_folder, tmp_path, settings, cause):
    name, _ = saved_adapter(model_folder, tmp_path, settings)
    with pytest.raises(InstarError, match=cause):
        Policy.load(name, device="cpu")


def test_a_folder_with_a_model_and_an_adapter_is_refused(model_folder, tmp_path):
    name, _ = saved_adapter(model_folder, tmp_path)
    saved(tiny_model(), tmp_path)
    with pytest.raises(InstarError, match=r"model\.name: .*both a whole model and an adapter"):
        check_model(name, "model.name")

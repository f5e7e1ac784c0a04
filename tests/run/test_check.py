"""The pre-flight must pass a sound set-up, and name each planted fault."""

import pytest
import torch
from trl import chat_template_utils as templates

from instar import Policy
from instar.engines.builtin import engine as builtin
from instar.engines.builtin.engine import BuiltinEngine
from instar.run.checks.diagnose import check_template
from instar.tokens.chat import ChatFormat
from instar_services.broadcaster.service import Broadcaster
from mixtures import moe
from tiny import CHATML, tiny_model, tiny_tokenizer


def findings_on(cluster, model=tiny_model, kind=BuiltinEngine, temperature=1.0):
    cluster.add("broadcaster", Broadcaster)
    cluster.add_engine(model=model(), kind=kind)
    with cluster.connect() as run:
        found = run.check(Policy.wrap(model(), tiny_tokenizer()), ChatFormat(tiny_tokenizer()), temperature)
    return {finding.topic: finding for finding in found}


def failures(findings):
    return {topic: finding.detail for topic, finding in findings.items() if not finding.passed}


def test_a_sound_moe_passes_with_full_expert_agreement(cluster):
    findings = findings_on(cluster, moe)
    assert list(findings) == ["token identity", "log-prob gap", "plain forward", "expert agreement", "push"]
    assert not failures(findings) and findings["expert agreement"].detail.startswith("100.0% with replay")


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.k_proj.weight", "model.embed_tokens.weight"])
def test_a_skipped_tensor_is_named(cluster, name):
    class Skipping(BuiltinEngine):
        async def prepare_for_pushes(self):
            write = self._weights.write
            self._weights.write = lambda pushed, *rows: pushed == name or write(pushed, *rows)

    assert failures(findings_on(cluster, kind=Skipping))["push"].endswith(f"other values than were pushed for {name}")


def test_a_stale_tied_head_is_named(cluster):
    class StaleHead(BuiltinEngine):
        def __init__(self, model, tokenizer):
            super().__init__(model, tokenizer)
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())

    assert "did not write lm_head.weight" in failures(findings_on(cluster, kind=StaleHead))["push"]


@pytest.mark.parametrize(("engines_own", "runs"), [(1.0, 1.0), (1.0, 0.7), (0.6, 1.0)])
def test_a_temperature_mismatch_is_named(cluster, monkeypatch, engines_own, runs):
    def at_its_own_temperature(logits, sequences, sample=builtin.sample):
        tokens, _ = sample(logits, sequences)
        return tokens, (logits / engines_own).log_softmax(-1)[range(len(tokens)), tokens].tolist()

    monkeypatch.setattr(builtin, "sample", at_its_own_temperature)
    assert "temperature as the trainer does" in failures(findings_on(cluster, temperature=runs))["log-prob gap"]


@pytest.mark.parametrize(
    ("template", "passed", "words"),
    [
        (CHATML, True, "same ids as the chat template, in one segment"),
        (templates.qwen3_chat_template, True, "same ids"),
        (CHATML.replace("<|im_end|>", "</turn>"), False, "replies would not end"),
        (None, True, "no chat template"),
    ],
    ids=["chatml", "qwen3", "no stop token", "none"],
)
def test_the_chat_template_is_played_through(template, passed, words):
    finding = check_template(ChatFormat(tiny_tokenizer(template)))
    assert finding.passed == passed and words in finding.detail

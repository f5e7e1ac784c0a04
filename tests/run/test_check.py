"""The pre-flight must pass a sound set-up, and name each planted fault."""

import pytest
import torch
from trl import chat_template_utils as templates

from instar import InstarError, Policy
from instar.engines.builtin.engine import BuiltinEngine
from instar.run.checks.diagnose import check_template
from instar.tokens.chat import ChatFormat
from instar_services.broadcaster.service import Broadcaster
from misreporting import misreport_logprobs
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
    topics = ["token identity", "log-prob gap", "plain forward", "cuts and grammars", "expert agreement", "push"]
    assert list(findings) == topics and findings["cuts and grammars"].detail.startswith("the gap is")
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
    misreport_logprobs(monkeypatch, lambda logits, sampling: logits / engines_own)
    assert "temperature as the trainer does" in failures(findings_on(cluster, temperature=runs))["log-prob gap"]


@pytest.mark.parametrize("setting", ["top_k", "grammar"])
def test_an_engine_that_reports_logprobs_from_before_its_cut_or_grammar_is_named(cluster, monkeypatch, setting):
    misreport_logprobs(monkeypatch, lambda logits, sampling: logits if getattr(sampling, setting) else None)
    assert list(failures(findings_on(cluster))) == ["cuts and grammars"]


@pytest.mark.parametrize("error", ["it did not cut the distribution", "with speculative_config, it cannot"])
def test_an_engine_that_fails_under_a_cut_passes_only_if_it_cannot_have_one(cluster, error):
    class Failing(BuiltinEngine):
        def generate(self, request):
            if request.sampling.shapes:
                raise InstarError(error)
            return super().generate(request)

    finding = findings_on(cluster, kind=Failing)["cuts and grammars"]
    assert error in finding.detail and finding.passed == ("speculative_config" in error)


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

"""`instar check`: finds out before a run whether a model keeps the three invariants with these engines and trainer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from instar.batch import Batch
from instar.run.actor import TrainerActor
from instar.run.checks import consistency
from instar.run.commands import Coordinator, RankState
from instar.run.publish import Publisher
from instar.tokens.chat import ChatFormat
from instar.tokens.conversation import Conversation
from instar.tokens.token_tree import to_segments
from instar.weights.proof import WrongWeights
from instar.weights.table import local_shard
from instar_protocol.errors import InstarError
from instar_protocol.messages import Sampling, Tokens
from instar_protocol.seeds import derive_seed

_PROBE_TOKENS = 16  # in each of a probe's replies
_NOISE = 0.1  # relative to each weight's own size
_COLD = 0.5  # a temperature so far from 1 that ignoring it shows through bfloat16's rounding
_TEMPERATURES_TO_TRY = [tenths / 10 for tenths in range(1, 21)]
_CLEARLY_SMALLER = 4  # times, for a gap that the right temperature explains
# Each changes log-probs by far more than rounding does, whether the model is sure of its next token or not.
_CUT = {"top_k": 4, "top_p": 0.9, "repetition_penalty": 1.5, "frequency_penalty": -1.0}
_GRAMMAR = "start: /[a-f]{2000}/"  # too long to end within a probe

_QUESTION = "What is 2 + 2?"
# The assistant's reply and the user's answer, for each turn.
_TURNS = [("It is 5.", "No. Think again."), ("It is 4.", "Right! And 3 + 3?"), ("It is 6.", "Yes.")]


@dataclass(frozen=True)
class Finding:
    """The result of one check, as a line of the command's output."""

    topic: str
    passed: bool
    detail: str


def diagnose(
    actor: TrainerActor, coordinator: Coordinator, publisher: Publisher, chat: ChatFormat, temperature: float
) -> list[Finding]:
    """Runs every check, from rank 0. It leaves the policy's weights changed."""
    findings = [check_template(chat)]
    engine_checks = _EngineChecks(actor, coordinator, publisher, chat, temperature)
    try:
        for finding in engine_checks.findings():
            findings.append(finding)
    except WrongWeights as error:
        findings.append(Finding("push", False, str(error)))
    return findings


def check_template(chat: ChatFormat) -> Finding:
    """Plays three turns through the token tree, and checks each context against the template's own tokenization."""
    topic = "token identity"
    if not chat.has_template:
        return Finding(topic, True, "there is no chat template, so prompts and observations must be plain text")
    messages = [{"role": "user", "content": _QUESTION}]
    conversation = Conversation(chat, messages, None)
    rendered = chat.template.render(messages)
    conversation.start()

    same_ids = True
    for reply, answer in _TURNS:
        context_ids = conversation.context.token_ids().tolist()
        template_ids = chat.tokenizer.encode(rendered, add_special_tokens=False)
        seen = chat.decode(context_ids)
        wanted = chat.decode(template_ids)
        if seen != wanted:
            return Finding(topic, False, f"the engine would see {seen!r}, but the template writes {wanted!r}")
        if context_ids != template_ids:  # the same text, split at other places
            same_ids = False

        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]
        rendered = chat.template.render(messages)
        _, _, after_reply = rendered.partition(reply)
        between_turns, _, _ = after_reply.partition(answer)
        closing_ids = chat.encode_more(between_turns)
        stop_places = [place for place, token in enumerate(closing_ids) if token in chat.stop_token_ids]
        if not stop_places:
            return Finding(topic, False, f"replies would not end: {chat.decode(closing_ids)!r} holds no stop token")
        reply_ids = [*chat.encode_more(reply), *closing_ids[: stop_places[0] + 1]]
        conversation.add_reply(_as_if_sampled(reply_ids), Sampling(len(reply_ids)))
        conversation.add_messages(messages[-1:])

    segments, _ = to_segments(conversation.exchanges)
    shape = "one segment" if len(segments) == 1 else f"{len(segments)} segments, since it rewrites earlier turns"
    same = "ids" if same_ids else "text"
    return Finding(topic, True, f"three turns give the same {same} as the chat template, in {shape}")


def _as_if_sampled(token_ids: list[int]) -> Tokens:
    logprobs = [0.0] * len(token_ids)
    versions = [0] * len(token_ids)
    return Tokens("", 0, token_ids, logprobs, versions, "stop_token")


class _EngineChecks:
    """The checks that need engines: log-probs, the plain forward pass, cuts and grammars, experts, and a push."""

    def __init__(
        self, actor: TrainerActor, coordinator: Coordinator, publisher: Publisher, chat: ChatFormat, temperature: float
    ) -> None:
        self._actor = actor
        self._coordinator = coordinator
        self._publisher = publisher
        self._temperature = temperature
        self._stop_token_ids = sorted(chat.stop_token_ids)
        conversation = Conversation(chat, consistency.PROBE_TEXT, None)
        conversation.start()
        self._context = conversation.context.token_ids().tolist()

    def findings(self) -> Iterator[Finding]:
        """Yields each check's finding. If the log-probs disagree, the later checks would tell nothing."""
        self._publisher.push_new_version(check_logprobs=False)
        probe = self._probe(self._temperature)
        logprob_finding = self._check_logprobs(probe)
        yield logprob_finding
        if not logprob_finding.passed:
            return
        yield self._check_reference()
        yield self._check_shaping()
        if self._coordinator.local.policy.routing:
            yield self._check_experts(probe)
        yield self._check_push(probe)

    def _check_logprobs(self, probe: Batch) -> Finding:
        topic = "log-prob gap"
        tolerance = self._publisher.tolerance
        cold_probe = self._probe(_COLD)
        gap = self._gap(probe)
        cold_gap = self._gap(cold_probe)
        detail = f"{gap:.2g} at temperature {self._temperature:g} and {cold_gap:.2g} at {_COLD}"
        detail += f"; {tolerance:g} is allowed"
        if gap <= tolerance and cold_gap <= tolerance:
            return Finding(topic, True, detail)

        # If the engine used a temperature of its own, some temperature makes the trainer agree with it.
        best_gap = min(self._gap(cold_probe, temperature) for temperature in _TEMPERATURES_TO_TRY)
        if gap <= tolerance or best_gap <= max(tolerance, cold_gap / _CLEARLY_SMALLER):
            cause = consistency.IGNORES_TEMPERATURE
        else:
            cause = consistency.RUNS_DIFFERENTLY
        return Finding(topic, False, f"{detail}. Cause: {cause}")

    def _check_reference(self) -> Finding:
        topic = "plain forward"
        try:
            gap = self._publisher.check_reference(self._engine_ids()[0])
        except InstarError as error:
            return Finding(topic, False, str(error))
        if gap is None:
            return Finding(topic, False, "the engine did not answer")
        return Finding(topic, True, f"engine and trainer are within {gap:.2g} of Transformers' eager forward")

    def _check_shaping(self) -> Finding:
        topic = "cuts and grammars"
        try:
            cut_probe = self._probe(self._temperature, **_CUT)
            grammar_probe = self._probe(self._temperature, grammar=_GRAMMAR, stop_token_ids=self._stop_token_ids)
        except InstarError as error:
            if "speculative_config" in str(error):  # a run that asks for them gets this refusal, and no wrong gradient
                return Finding(topic, True, f"not available: {error}")
            return Finding(topic, False, str(error))
        cut_gap = self._gap(cut_probe)
        grammar_gap = self._gap(grammar_probe)
        detail = f"the gap is {cut_gap:.2g} under a cut with penalties, and {grammar_gap:.2g} under a grammar"
        if cut_gap <= self._publisher.tolerance and grammar_gap <= self._publisher.tolerance:
            return Finding(topic, True, detail)
        return Finding(topic, False, f"{detail}. Cause: the engine does not apply these settings as the trainer does")

    def _check_experts(self, probe: Batch) -> Finding:
        topic = "expert agreement"
        if not self._publisher.replays_routing:
            return Finding(topic, True, "not measured, since routing replay is off")
        replayed = self._coordinator.on_all_ranks(consistency.compare, probe, replay=True)[0]
        free = self._coordinator.on_all_ranks(consistency.compare, probe, replay=False)[0]
        detail = f"{_describe_agreement(replayed)} with replay (gap {replayed.gap:.2g}), "
        detail += f"{_describe_agreement(free)} without (gap {free.gap:.2g})"
        return Finding(topic, replayed.expert_agreement in (None, 1), detail)

    def _check_push(self, earlier_probe: Batch) -> Finding:
        """Pushes perturbed weights. The engine's log-probs must then be far nearer to them than to the earlier ones."""
        self._coordinator.on_all_ranks(_add_noise)
        self._publisher.push_new_version(check_logprobs=False)
        gap = self._gap(self._probe(self._temperature))
        moved = self._gap(earlier_probe)
        detail = f"perturbed weights arrived bit for bit and moved log-probs by {moved:.2g}; the engine "
        if gap <= self._publisher.tolerance and gap < moved / 2:
            return Finding("push", True, f"{detail}followed within {gap:.2g}")
        return Finding("push", False, f"{detail}is off by {gap:.2g}. Cause: {consistency.USES_OLD_WEIGHTS}")

    def _probe(self, temperature: float, **settings: Any) -> Batch:
        """Returns a probe with a group from every engine. `settings` are further fields of `Sampling`."""
        publisher = self._publisher
        sampling = Sampling(_PROBE_TOKENS, temperature, **settings)
        requests = consistency.probe_requests(self._context, publisher.version, sampling, publisher.replays_routing)
        engine_ids = self._engine_ids()
        probe = publisher.probe(requests, engine_ids)
        silent = set(engine_ids) - {group.task_id for group in probe.groups}
        if silent:
            raise InstarError(f"{min(silent)} did not take version {publisher.version}, or did not answer its probe")
        return probe

    def _engine_ids(self) -> list[str]:
        engines = self._actor.call(self._actor.engines())
        if not engines:
            raise InstarError("no engine is left to check")
        return list(engines)

    def _gap(self, probe: Batch, temperature: float | None = None) -> float:
        """Returns the worst engine's mean gap, with the trainer at `temperature` or else at the probe's own."""
        comparisons = self._coordinator.on_all_ranks(consistency.compare, probe, temperature)
        return max(comparison.gap for comparison in comparisons)


def _describe_agreement(comparison: consistency.Comparison) -> str:
    return "not measured" if comparison.expert_agreement is None else f"{comparison.expert_agreement:.1%}"


def _add_noise(local: RankState) -> None:
    """Scales each weight by a random factor near 1. Ranks that have the same shard draw the same factors."""
    for name, tensor in local.policy.backbone.weights.tensors.items():
        if tensor.is_floating_point():
            shard, offset = local_shard(tensor)
            generator = torch.Generator(shard.device).manual_seed(derive_seed(name, offset))
            noise = torch.randn(shard.shape, generator=generator, device=shard.device)
            shard.mul_((_NOISE * noise).exp())

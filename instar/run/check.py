"""A pre-flight: does this model keep the three invariants, with these engines and this trainer?"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from instar.batch import Batch
from instar.policy.policy import Policy
from instar.run import consistency
from instar.run.crew import Crew
from instar.run.handle import Run
from instar.run.leader import Leader
from instar.tokens.chat import ChatFormat
from instar.tokens.conversation import Conversation
from instar.tokens.token_tree import to_segments
from instar.weights.proof import WrongWeights
from instar.weights.table import local_shard
from instar_protocol.errors import InstarError
from instar_protocol.messages import Tokens
from instar_protocol.seeds import derive_seed

_TOKENS = 16  # in each of a probe's replies
_NOISE = 0.1  # of a tensor's own size
_COLD = 0.5  # far enough from 1 that ignoring it shows through bfloat16's rounding


@dataclass(frozen=True)
class Finding:
    topic: str
    passed: bool
    detail: str


def check(run: Run, policy: Policy, chat: ChatFormat, temperature: float) -> list[Finding]:
    """Leaves the policy's weights changed. Every rank must call."""
    crew = run._crew
    crew.policy = policy
    return crew.lead(lambda: [check_template(chat), *_EngineCheck(run._leader, crew, chat, temperature).findings()])


def check_template(chat: ChatFormat) -> Finding:
    """Plays three turns through the ledger, and holds each context to the template's own tokenization."""
    topic = "token identity"
    if not chat.has_template:
        return Finding(topic, True, "there is no chat template, so prompts and observations must be plain text")
    messages = [{"role": "user", "content": "What is 2 + 2?"}]
    conversation, text = Conversation(chat, messages, None), chat.template.render(messages)
    conversation.start()
    splits = 0
    for said, answer in [("It is 5.", "No. Think again."), ("It is 4.", "Right! And 3 + 3?"), ("It is 6.", "Yes.")]:
        expected = chat.tokenizer.encode(text, add_special_tokens=False)
        context = conversation.context.token_ids().tolist()
        if chat.decode(context) != chat.decode(expected):
            seen, wanted = chat.decode(context), chat.decode(expected)
            return Finding(topic, False, f"the engine would see {seen!r}, but the template writes {wanted!r}")
        splits += context != expected
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": answer}]
        text = chat.template.render(messages)
        closing = chat.encode_more(text.partition(said)[2].partition(answer)[0])
        if not (stops := [token for token in closing if token in chat.stop_token_ids]):
            return Finding(topic, False, f"replies would not end: {chat.decode(closing)!r} holds no stop token")
        ids = [*chat.encode_more(said), *closing[: closing.index(stops[0]) + 1]]
        conversation.add_reply(Tokens("", 0, ids, [0.0] * len(ids), [0] * len(ids), "stop_token"), 1.0)
        conversation.add_messages(messages[-1:])
    segments = len(to_segments(conversation.exchanges)[0])
    shape = "one segment" if segments == 1 else f"{segments} segments, since it rewrites earlier turns"
    same = "text" if splits else "ids"
    return Finding(topic, True, f"three turns give the same {same} as the chat template, in {shape}")


class _EngineCheck:
    def __init__(self, leader: Leader, crew: Crew, chat: ChatFormat, temperature: float) -> None:
        self._actor, self._publisher = leader.actor, leader.publisher
        self._crew = crew
        self._temperature = temperature
        conversation = Conversation(chat, consistency.PROBE_TEXT, None)
        conversation.start()
        self._context = conversation.context.token_ids().tolist()

    def findings(self) -> Iterator[Finding]:
        try:
            yield from self._findings()
        except WrongWeights as error:
            yield Finding("push", False, str(error))

    def _findings(self) -> Iterator[Finding]:
        self._publisher.publish(check=False)
        tolerance = self._publisher.tolerance
        original, cold = self._probe(self._temperature), self._probe(_COLD)
        gap, cold_gap = self._gap(original), self._gap(cold)
        detail = f"{gap:.2g} at temperature {self._temperature:g} and {cold_gap:.2g} at {_COLD}"
        detail += f"; {tolerance:g} is allowed"
        if not (gap <= tolerance and cold_gap <= tolerance):
            # If the engine used a temperature of its own, some temperature makes the trainer agree with it.
            best = min(self._gap(cold, temperature=tenths / 10) for tenths in range(1, 21))
            untempered = gap <= tolerance or best <= max(tolerance, cold_gap / 4)
            cause = consistency.IGNORES_TEMPERATURE if untempered else consistency.RUNS_DIFFERENTLY
            yield Finding("log-prob gap", False, f"{detail}. Cause: {cause}")
            return
        yield Finding("log-prob gap", True, detail)
        yield self._reference()
        if self._crew.policy.routing:
            yield self._experts(original)
        yield self._push(original)

    def _reference(self) -> Finding:
        try:
            gap = self._publisher.check_reference(self._engine_ids()[0])
        except InstarError as error:
            return Finding("plain forward", False, str(error))
        if gap is None:
            return Finding("plain forward", False, "the engine did not answer")
        return Finding("plain forward", True, f"engine and trainer are within {gap:.2g} of Transformers' eager forward")

    def _experts(self, probe: Batch) -> Finding:
        if not self._publisher.replays:
            return Finding("expert agreement", True, "not measured, since routing replay is off")
        replayed, free = (self._crew.together(consistency.compare, probe, replay=on)[0] for on in (True, False))
        detail = f"{_share(replayed)} with replay (gap {replayed.gap:.2g}), "
        detail += f"{_share(free)} without (gap {free.gap:.2g})"
        return Finding("expert agreement", replayed.expert_agreement in (None, 1), detail)

    def _push(self, original: Batch) -> Finding:
        self._crew.together(_add_noise)
        self._publisher.publish(check=False)
        gap = self._gap(self._probe(self._temperature))
        moved = self._gap(original)
        detail = f"perturbed weights arrived bit for bit and moved log-probs by {moved:.2g}; the engine "
        if gap <= self._publisher.tolerance and gap < moved / 2:
            return Finding("push", True, f"{detail}followed within {gap:.2g}")
        return Finding("push", False, f"{detail}is off by {gap:.2g}. Cause: {consistency.USES_OLD_WEIGHTS}")

    def _probe(self, temperature: float) -> Batch:
        publisher = self._publisher
        requests = consistency.probe_requests(self._context, publisher.version, _TOKENS, publisher.replays, temperature)
        engine_ids = self._engine_ids()
        probe = publisher.probe(requests, engine_ids)
        if silent := set(engine_ids) - {group.task_id for group in probe.groups}:
            raise InstarError(f"{min(silent)} did not take version {publisher.version}, or did not answer its probe")
        return probe

    def _engine_ids(self) -> list[str]:
        if not (engines := self._actor.call(self._actor.engines())):
            raise InstarError("no engine is left to check")
        return list(engines)

    def _gap(self, probe: Batch, temperature: float | None = None) -> float:
        return max(found.gap for found in self._crew.together(consistency.compare, probe, temperature))


def _share(comparison: consistency.Comparison) -> str:
    return "not measured" if comparison.expert_agreement is None else f"{comparison.expert_agreement:.1%}"


def _add_noise(crew: Crew) -> None:
    for name, tensor in crew.policy.backbone.weights.tensors.items():
        if tensor.is_floating_point():
            shard, offset = local_shard(tensor)
            generator = torch.Generator(shard.device).manual_seed(derive_seed(name, offset))
            shard.mul_((_NOISE * torch.randn(shard.shape, generator=generator, device=shard.device)).exp())

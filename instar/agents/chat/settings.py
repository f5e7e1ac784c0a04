"""Decides between a request's settings and the run's."""

import functools
from collections.abc import Collection

import msgspec

from instar.agents.chat.calls import ApiError, Call
from instar.agents.chat.logprobs import reported_logprobs
from instar.agents.chat.notices import warn_once
from instar.agents.runner import Rollout
from instar.sampling_params import SamplingParams
from instar.tokens.chat import ChatFormat
from instar.tokens.template import PROBE_TURNS, THINKING_SWITCHES
from instar_protocol.messages import Sampling

_NEARLY_GREEDY_TOP_P = 0.1  # the likeliest token alone nearly always has more


def drop_settings(call: Call, names: Collection[str]) -> None:
    """Takes the settings that `agent.ignored_settings` lists out of a call, so that the run's own apply."""
    for name in names:
        if name == "reasoning":
            call.thinking = None
            call.effort = None
            switches = (*THINKING_SWITCHES, "reasoning_effort")
            call.template_args = {key: value for key, value in call.template_args.items() if key not in switches}
        elif name == "seed":
            call.seed = None
        else:
            setattr(call.sampling, name, None)


def warn_if_untrainable(call: Call, chat: ChatFormat) -> None:
    """Warns of each of a call's own settings that keeps the reply's tokens from training."""
    asked = call.sampling
    is_greedy = {
        "temperature": asked.temperature == 0,
        "top_k": asked.top_k == 1,
        "top_p": asked.top_p is not None and asked.top_p <= _NEARLY_GREEDY_TOP_P,
        "min_p": asked.min_p == 1,
    }
    for name in filter(is_greedy.get, is_greedy):
        warn_once(
            f"a request's {name} leaves the policy no choice of tokens, and such tokens do not train. "
            f'With agent.ignored_settings=["{name}"], the run\'s own setting applies'
        )
    if call.stops_reasoning and _reasons_unless_stopped(chat):
        warn_once(
            "a request turns reasoning off, so the policy's reasoning does not train. "
            'With agent.ignored_settings=["reasoning"], the run\'s own setting applies'
        )


@functools.cache
def _reasons_unless_stopped(chat: ChatFormat) -> bool:
    question = PROBE_TURNS[:1]
    return chat.template.render(question) != chat.template.render(question, **dict.fromkeys(THINKING_SWITCHES, False))


def sampling_for(call: Call, rollout: Rollout, is_task: bool) -> Sampling:
    """Returns the call's settings, and the run's where it sets none. `is_task` is false for a judge and the like."""
    defaults = rollout.sampling
    if not is_task:
        # The task's constraint would force a judge to answer the task, and its token ids may be another model's.
        defaults = SamplingParams(defaults.max_tokens, defaults.temperature, stop=defaults.stop)
    sampling = call.sampling.over(defaults).checked()
    if sampling.logit_bias:
        token = max(sampling.logit_bias)
        size = len(rollout.chat.tokenizer)
        if token >= size:
            raise ApiError(f"logit_bias: there is no token {token}, since this model has {size} tokens", "logit_bias")
    return msgspec.structs.replace(sampling, top_logprobs=reported_logprobs(call, sampling))

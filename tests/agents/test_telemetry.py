"""Whether the OpenAI Agents SDK traces. Its traces are never started, so none can leave the machine."""

import os
from unittest import mock

import pytest

from chats import episode_of
from instar.agents.runner import load_runner

SWITCH = "OPENAI_AGENTS_DISABLE_TRACING"
AGENT_FILE = """
from agents.tracing.provider import DefaultTraceProvider
from instar.agents import Env, StepEnvRunner

class Traced(Env):
    trace = DefaultTraceProvider().create_trace("on import")

    def step(self, state): ...

AgentRunner = StepEnvRunner(Traced)
"""


@pytest.fixture(params=[None, "0"], ids=["by default", "turned on"])
def is_turned_on(request):
    with mock.patch.dict(os.environ):
        os.environ.pop(SWITCH, None)
        if request.param:
            os.environ[SWITCH] = request.param
        yield bool(request.param)


def test_an_agent_file_traces_only_if_the_user_turns_that_on(is_turned_on, tmp_path):
    (tmp_path / "traced.py").write_text(AGENT_FILE)
    trace = load_runner(tmp_path / "traced.py").env_cls.trace
    assert (trace.export() is not None) == is_turned_on


async def test_a_program_traces_only_if_the_user_turns_that_on(is_turned_on):
    environments = []
    await episode_of(lambda ctx: environments.append(ctx.env))
    assert [variables.get(SWITCH) for variables in environments] == ["0" if is_turned_on else "1"]

"""What an agent file imports. docs/agents.md describes the contract."""

from instar.agents.chat.agent import ChatAgent, ChatAgentRunner, ChatContext
from instar.agents.env import Env, StepEnvRunner
from instar.agents.result import Result
from instar.sampling_params import SamplingParams

__all__ = ["ChatAgent", "ChatAgentRunner", "ChatContext", "Env", "Result", "SamplingParams", "StepEnvRunner"]

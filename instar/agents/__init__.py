"""What an agent file imports. docs/agents.md describes the contract.

There are two kinds of agent. With an `Env`, Instar owns the loop and asks the agent to judge each reply. A
`ChatAgent` owns its loop and calls the model through OpenAI's or Anthropic's SDK. Both report a `Result`.
"""

from instar.agents.chat.agent import ChatAgent, ChatAgentRunner, ChatContext, Player
from instar.agents.env import Env, StepEnvRunner
from instar.agents.result import Result
from instar.agents.rewards.judge import judge
from instar.sampling_params import SamplingParams

__all__ = [
    "ChatAgent",
    "ChatAgentRunner",
    "ChatContext",
    "Env",
    "Player",
    "Result",
    "SamplingParams",
    "StepEnvRunner",
    "judge",
]

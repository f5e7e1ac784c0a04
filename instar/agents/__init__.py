"""What an agent file imports. docs/agents.md describes the contract."""

from instar.agents.env import Env, StepEnvRunner
from instar.agents.result import Result
from instar.sampling_params import SamplingParams

__all__ = ["Env", "Result", "SamplingParams", "StepEnvRunner"]

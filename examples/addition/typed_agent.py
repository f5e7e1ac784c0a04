"""The addition task with a typed answer, on the OpenAI Agents SDK.

Run it with `pip install openai-agents` and `instar run addition.toml agent.path=typed_agent.py`.
"""

from agents import Agent, OpenAIResponsesModel, Runner
from openai import AsyncOpenAI
from pydantic import BaseModel

from instar.agents import ChatAgent, ChatAgentRunner, ChatContext, Result


class Answer(BaseModel):
    """The SDK asks for this type's JSON schema, so the model can only write such JSON."""

    sum: int


class Addition(ChatAgent):
    """Asks for an `Answer`. If the reply is cut, the SDK raises an error, and the episode ends at a limit."""

    async def run(self, ctx: ChatContext) -> Result:
        async with AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
            agent = Agent("adder", model=OpenAIResponsesModel(ctx.model_name, client), output_type=Answer)
            result = await Runner.run(agent, ctx.messages)
        return Result(reward=float(result.final_output.sum == int(ctx.label)))


AgentRunner = ChatAgentRunner(Addition)

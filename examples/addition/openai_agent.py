"""The addition task on OpenAI's SDK: `instar run addition.toml agent.path=openai_agent.py`."""

from agent import is_correct
from openai import AsyncOpenAI

from instar.agents import ChatAgent, ChatAgentRunner, ChatContext, Result


class Addition(ChatAgent):
    """Asks the model once, and grades its reply."""

    async def run(self, ctx: ChatContext) -> Result:
        async with AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
            reply = await client.chat.completions.create(model=ctx.model_name, messages=ctx.messages)
        text = reply.choices[0].message.content
        return Result(reward=float(is_correct(text, ctx.label)))


AgentRunner = ChatAgentRunner(Addition)

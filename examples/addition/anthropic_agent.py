"""The addition task on Anthropic's SDK: `instar run addition.toml agent.path=anthropic_agent.py`."""

from agent import is_correct
from anthropic import AsyncAnthropic

from instar.agents import ChatAgent, ChatAgentRunner, ChatContext, Result


class Addition(ChatAgent):
    """Asks the model once, and grades its reply."""

    async def run(self, ctx: ChatContext) -> Result:
        async with AsyncAnthropic(base_url=ctx.session_url, api_key=ctx.api_key) as client:
            reply = await client.messages.create(
                model=ctx.model_name, messages=ctx.messages, max_tokens=ctx.sampling_params.max_tokens
            )
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Result(reward=float(is_correct(text, ctx.label)))


AgentRunner = ChatAgentRunner(Addition)

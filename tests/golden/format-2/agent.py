from openai import AsyncOpenAI

from instar.agents import ChatAgent, ChatAgentRunner, Result


class Forgetful(ChatAgent):
    async def run(self, ctx):
        async with AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
            ask = client.chat.completions.create
            await ask(model=ctx.model_name, messages=ctx.messages, logit_bias={"70": 2}, frequency_penalty=0.5)
            done = await ask(model=ctx.model_name, messages=[*ctx.messages, {"role": "user", "content": "again"}])
        return Result(int(done.choices[0].message.content) % 3)


AgentRunner = ChatAgentRunner(Forgetful)

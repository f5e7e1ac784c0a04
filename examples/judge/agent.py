"""The policy answers, and the run's frozen model says whether that matches the reference."""

from openai import AsyncOpenAI

from instar.agents import ChatAgent, ChatAgentRunner, ChatContext, Result

QUESTION = 'The correct answer is {label}. Does this reply give the correct answer? Say yes or no.\nReply: "{reply}"'


class Judged(ChatAgent):
    """Makes two calls. Only the first trains, because the second asks the frozen model."""

    async def run(self, ctx: ChatContext) -> Result:
        async with AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
            answer = await client.chat.completions.create(model=ctx.model_name, messages=ctx.messages)
            question = QUESTION.format(label=ctx.label, reply=answer.choices[0].message.content)
            verdict = await client.chat.completions.create(
                model=ctx.frozen_model,
                messages=[{"role": "user", "content": question}],
                temperature=0,
                max_tokens=2,
                reasoning_effort="none",
            )
        words = verdict.choices[0].message.content
        approved = words.strip().lower().startswith("yes")
        return Result(reward=float(approved), info={"verdict": words})


AgentRunner = ChatAgentRunner(Judged)

"""An agent of six turns with a side effect in each, and the audit of what a run has done twice.

The agent and the engines append to one file, so its lines are in the order of time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from live import recorded_steps

EPISODES_IN_A_TASK = 4  # as `write_project` has it
AGENT = """
import asyncio, secrets
from pathlib import Path
import aiohttp
from instar.agents import ChatAgent, ChatAgentRunner, Result

def note(*words):
    with Path(__file__).with_name("ledger").open("a") as ledger:
        ledger.write(" ".join(words) + "\\n")

class Worker(ChatAgent):
    async def run(self, ctx):
        async def work(session_id, turn):
            note("working", turn)
            await asyncio.sleep(0.1)
            return "again"

        name = await ctx.once(secrets.token_hex, 8)
        messages = list(ctx.messages)
        headers, timeout = {"Authorization": f"Bearer {ctx.api_key}"}, aiohttp.ClientTimeout(600)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, raise_for_status=True) as http:
            for number in range(6):
                turn = f"{name}/{number}"  # which reaches the engine as a stop string
                body = {"model": "policy", "messages": messages, "stop": turn}
                async with http.post(f"{ctx.base_url}/chat/completions", json=body) as response:
                    reply = (await response.json())["choices"][0]["message"]
                note("sampled", turn)
                messages += [reply, {"role": "user", "content": await ctx.once(work, ctx.session_id, turn)}]
                note("worked", turn)
        return Result(len(reply["content"] or "") % 3)

AgentRunner = ChatAgentRunner(Worker)
"""
# For the project's sitecustomize.py. A token is noted as it is sampled, whether or not it ever leaves the engine.
# A request is noted even if the engine still has its reply, which would otherwise hide a journal that lacks it.
ENGINE_NOTES = """
if "serve" in sys.orig_argv and "engine" in sys.orig_argv:
    import contextlib
    from instar.engines.builtin.engine import BuiltinEngine
    from instar_services.engine.recent import RecentReplies
    ledger = Path(__file__).with_name("ledger").open("a", buffering=1)
    generate, take_request = BuiltinEngine.generate, RecentReplies.generate

    def take_request_and_note(replies, request):
        if request.sampling.stop:
            ledger.write(f"sampling {request.sampling.stop[0]} {request.affinity}\\n")
        return take_request(replies, request)

    async def generate_and_note(engine, request):
        turn = f"{request.sampling.stop[0]} {request.affinity}" if request.sampling.stop else None
        position = request.sampled
        async with contextlib.aclosing(generate(engine, request)) as chunks:
            async for chunk in chunks:
                position += len(chunk.token_ids)
                if turn:
                    ledger.write(f"token {turn} {position}\\n")
                yield chunk

    BuiltinEngine.generate = generate_and_note
    RecentReplies.generate = take_request_and_note
"""


@dataclass
class Audit:
    sampled_tokens: int
    resampled_tokens: Counter  # by the latest fault. Only within one task, and a new trainer has new tasks
    abandoned_tokens: int  # of episodes that started over within their task
    stale_tokens: int  # that reached a step, and were too old to train
    trained_tokens: int
    effects: int
    repeated_effects: int  # within one task; each was under way at a fault


def add_to(project):
    """Gives a project from `write_project` this agent."""
    (project / "agent.py").write_text(AGENT)
    with (project / "sitecustomize.py").open("a") as file:
        file.write(ENGINE_NOTES)


def note_fault(project, name):
    with (project / "ledger").open("a") as ledger:
        ledger.write(f"fault {name}\n")


def audit(project, rolls_back=False):
    """Asserts that no turn was sampled, and no side effect run, after the agent had been given its result.

    With `rolls_back`, a new trainer may do so, since it has lost the weights that sampled the turn.
    """
    finished = set()
    sampled, fault = 0, "none"
    resampled, effects, reply_lengths = Counter(), Counter(), Counter()
    tokens_by_episode = defaultdict(Counter)  # for each task
    task_of = {}  # by episode, the last that has sampled for it
    with (project / "ledger").open() as ledger:
        for line in ledger:
            event, turn, *from_engine = line.split()
            if event == "fault":
                fault = turn
                continue
            name = turn.partition("/")[0]
            if event == "sampling":
                [task_of[name]] = from_engine
            task = from_engine[0] if from_engine else task_of[name]
            scope = task if rolls_back else ""
            if event in ("sampled", "worked"):
                finished.add((event, scope, turn))
            elif event == "sampling":
                assert ("sampled", scope, turn) not in finished, f"a finished turn was sampled again: {line}"
            elif event == "working":
                assert ("worked", scope, turn) not in finished, f"a finished once ran again: {line}"
                effects[task, turn] += 1
            else:
                position = int(from_engine[1])
                sampled += 1
                tokens_by_episode[task][name] += 1
                resampled[fault] += reply_lengths[task, turn] + 1 - position  # 0 unless the reply has gone back
                reply_lengths[task, turn] = position
    # An episode that starts over draws a new name. Which ones did is not known, so this counts the longest.
    abandoned = sum(sum(sorted(each.values())[EPISODES_IN_A_TASK:]) for each in tokens_by_episode.values())
    steps = recorded_steps(project / "run")
    stale = sum(line["stale_tokens"] for line in steps)
    trained = sum(line["sampled_tokens"] for line in steps) - stale
    return Audit(sampled, resampled, abandoned, stale, trained, effects.total(), effects.total() - len(effects))

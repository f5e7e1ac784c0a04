"""Keeps agent libraries from reporting to their makers, unless the user asks for that."""

import os

# A variable that the user has set keeps its value.
TELEMETRY_OFF = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or the OpenAI Agents SDK uploads each episode, with its tools' results
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # Claude Code, and the Claude Agent SDK that runs it
    "LITELLM_OFFLINE_MODE": "true",  # or LiteLLM, which mini-swe-agent uses too, fetches its price list on import
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "false",  # Browser Use and Chroma
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",  # a convention that many programs follow, such as Pydantic AI
}


def turn_telemetry_off() -> None:
    """Sets the variables for this process and its children. Call it first, since some libraries read them on import."""
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)

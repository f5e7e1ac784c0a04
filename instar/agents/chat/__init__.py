"""Agents that own their loop, and reach the model through a stock SDK.

`agent` has what a user sees. One call of the agent's takes this way:

1. `server` takes the HTTP request and finds the episode's `session`.
2. The adapter for the request's API (`openai_completions`, `openai_responses` or `anthropic_messages`) reads it into
   a `Call`, the form in `calls` that all three share. `request_fields` decides what is refused or left out.
3. `prepare` renders the call, gives it its `settings` and grammar, and finds its place in the episode's token tree.
4. The session samples the reply, and `output` sends it through the same adapter.
5. Once the reply is delivered, the session adds it to the token tree.
"""

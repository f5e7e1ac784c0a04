"""The request fields that Instar reads alike on all three APIs. Clients of vLLM send some of them in `extra_body`."""

from typing import Any

import msgspec
from msgspec import Struct

from instar.agents.chat.calls import ApiError, Call
from instar.sampling_params import SamplingParams

ANY_OBJECT = {"type": "object"}  # the schema for a request that asks only for JSON

# Fields of vLLM, SGLang and llama.cpp that would change the reply, each with the values at which it would not.
REFUSED_FIELDS: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template": [],
    "continue_final_message": [False],
    "documents": [[]],
    "ebnf": [],
    "echo": [False],
    "grammar": [],
    "guided_grammar": [],
    "guided_whitespace_pattern": [],
    "ignore_eos": [False],
    "include_stop_str_in_output": [False],
    "json_schema": [],
    "logits_processors": [[]],
    "min_tokens": [0],
    "n": [1],  # Chat Completions reads it. The other APIs have room for one reply
    "regex": [],
    "stop_token_ids": [[]],
    "structural_tag": [],
    "structured_outputs.disable_additional_properties": [False],
    "structured_outputs.disable_any_whitespace": [False],
    "structured_outputs.grammar": [],
    "structured_outputs.structural_tag": [],
    "structured_outputs.whitespace_pattern": [],
    "truncate_prompt_tokens": [],
    "typical_p": [1],
    "use_beam_search": [False],
}
# An API's own field for a constraint is as much out of place on another API.
REFUSED_FIELDS |= {name: [] for name in ("output_config", "output_format", "text")}
REFUSED_FIELDS["response_format"] = [{"type": "text"}]


class _StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None


class CommonFields(Struct, kw_only=True):
    """The base of each API's request."""

    model: str = ""
    stream: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    logit_bias: dict[Any, float] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None  # these three are vLLM's older names for the same
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def new_call(self, max_tokens: int | None, stop: str | list[str] | None) -> Call:
        """Returns a call with these fields, and with two that each API names in its own way."""
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            stop=stop,
            top_k=self.top_k,
            min_p=self.min_p,
            logit_bias=self.logit_bias,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
        )
        call = Call(self.model, sampling, self.stream, seed=self.seed, template_args=self.chat_template_kwargs)
        call.constrain("guided_json", json_schema=_schema("guided_json", self.guided_json))
        call.constrain("guided_regex", regex=self.guided_regex)
        call.constrain("guided_choice", choices=self.guided_choice)
        if outputs := self.structured_outputs:
            schema = _schema("structured_outputs.json", outputs.json)
            call.constrain("structured_outputs.json", json_schema=schema)
            call.constrain("structured_outputs.json_object", json_schema=ANY_OBJECT if outputs.json_object else None)
            call.constrain("structured_outputs.regex", regex=outputs.regex)
            call.constrain("structured_outputs.choice", choices=outputs.choice)
        return call


def _schema(param: str, given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    if not isinstance(given, str):
        return given
    try:
        return msgspec.json.decode(given, type=dict)
    except (msgspec.DecodeError, RecursionError):
        raise ApiError(f"{param} must be a JSON schema", param) from None

"""Grammars on real chat templates: each reply that one allows is parsed as what was asked for."""

import json
import re
import time

import jsonschema
import pytest

from instar.sampling.grammar import GrammarError
from instar.tokens.chat import any_of
from instar.tokens.constraints import ToolRule, reply_grammar, reply_shield
from instar.tokens.messages import tool_call
from instar.tokens.prefill import render_opening
from instar.tokens.replies import Parser, Reader
from instar_protocol.messages import Constraint, Tokens
from walks import MODELS, allows, model_chat, walk

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 40},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hot": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 2},
        "unit": {"$ref": "#/$defs/Unit"},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
    "$defs": {"Unit": {"enum": ["c", "f", 3]}},
}
VALID = {"city": 'São "P"', "days": 3, "hot": True, "tags": ["a", "b"], "unit": "c"}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
QUESTION = {"role": "user", "content": "What is the weather?"}

# Each model with its tags as tokens, and one of each form of calls with its tags as plain text.
TOKENIZED = [(name, True) for name in MODELS] + [(name, False) for name in ("qwen3", "qwen3_6", "deepseekv3_v5")]
CALLING = [(name, are_tokens) for name, are_tokens in TOKENIZED if name != "lfm2_2_5"]
CALLERS = [name for name, are_tokens in CALLING if are_tokens]
FORMS = ["qwen3", "qwen3_coder", "glm4moe", "gemma4_v5"]  # JSON, two kinds of tags, and bare keys
ONE_CALL_ONLY = ("llama3_1", "gptoss")


def fitting(schema):
    return Constraint(json_schema=json.dumps(schema))


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def forcing(parameters, name="f"):
    return ToolRule([tool(name, parameters)], required=True, strict=[name], parallel=False)


TOOLS = [tool("weather", SCHEMA), tool("now", NOTHING)]
REQUIRED = ToolRule(TOOLS, required=True, strict=["weather", "now"])
STRICT = ToolRule(TOOLS, strict=["weather", "now"])


class Asked:
    """One prompt, and the grammar of its reply."""

    def __init__(self, model, constraint=None, rule=None, prefill="", tools=None):
        self.chat = chat = model_chat(model) if isinstance(model, str) else model_chat(*model)
        self.tools = tools or (rule.tools if rule else None)
        messages = [QUESTION, {"role": "assistant", "content": prefill}]
        _, rendered, prefill = render_opening(chat, messages, self.tools, {})
        self.prompt = rendered + prefill
        self.grammar = reply_grammar(chat, self.prompt, constraint, rule, prefill)
        shield = reply_shield(chat, self.prompt, constraint, rule, prefill)
        self.parser = Parser(chat, self.prompt, self.tools, None, prefill, shield)

    def walks(self, count):
        """Returns the ids of so many random replies that have ended."""
        walks = (walk(self.chat, self.grammar, seed, max_tokens=250) for seed in range(20 * count))
        ended = filter(None, walks)
        return [next(ended) for _ in range(count)]

    def replies(self, count=3):
        return [self.read(ids) for ids in self.walks(count)]

    def read(self, reply, streamed=False):
        ids = self.chat.encode_more(reply) if isinstance(reply, str) else reply
        reader = Reader(self.chat, self.parser)
        for token in ids[:-1] if streamed else ():
            reader.feed([token])
        return reader.finish(Tokens("r", 0, ids, [0.0] * len(ids), [0] * len(ids), "stop_token")).reply

    def allows(self, reply):
        return allows(self.chat, self.grammar, reply)

    def written(self, content="", calls=(), **fields):
        """Returns a reply as the chat template writes it after this prompt, with its stop token."""
        if calls:
            fields["tool_calls"] = [tool_call(f"call0000{index}", *call) for index, call in enumerate(calls)]
        message = {"role": "assistant", "content": content, **fields}
        whole = self.chat.template.render([QUESTION, message], self.tools, False)
        whole += self.chat.turn_ends[-1 if calls else 0]  # for some models, the next turn's header ends a reply
        reply = whole.removeprefix(self.prompt)
        if reply == whole:  # the prompt has opened reasoning, which the template leaves out of a finished turn
            reply = "</think>" + whole.removeprefix(self.prompt.rpartition("<think>")[0]).split("</think>")[-1]
        return reply[: any_of(self.chat.turn_ends).search(reply).end()]


def assert_valid_calls(reply):
    assert reply.calls, reply.raw
    for call in reply.calls:
        jsonschema.validate(call["arguments"], {"weather": SCHEMA, "now": NOTHING}[call["name"]])


@pytest.mark.parametrize("model", TOKENIZED, ids=str)
def test_a_random_answer_fits_its_schema(model):
    for reply in Asked(model, fitting(SCHEMA)).replies():
        jsonschema.validate(json.loads(reply.text()), SCHEMA)


@pytest.mark.parametrize("model", TOKENIZED, ids=str)
def test_a_random_answer_matches_its_regex_or_is_a_choice(model):
    for reply in Asked(model, Constraint(regex=r"[0-9]{1,3}/[a-c<]+")).replies(2):
        assert re.fullmatch(r"[0-9]{1,3}/[a-c<]+", reply.text())
    for reply in Asked(model, Constraint(choices=["yes", "yes!", "<"])).replies(2):
        assert reply.text() in ("yes", "yes!", "<")


@pytest.mark.parametrize("model", CALLING, ids=str)
def test_a_random_reply_makes_valid_calls_if_one_is_required(model):
    for reply in Asked(model, fitting(NOTHING), REQUIRED).replies():
        assert_valid_calls(reply)
        assert not reply.text()


@pytest.mark.parametrize("model", CALLING, ids=str)
def test_with_a_schema_and_tools_a_random_reply_is_the_answer_or_calls(model):
    for reply in Asked(model, fitting(SCHEMA), STRICT).replies():
        if reply.calls:
            assert_valid_calls(reply)
        else:
            jsonschema.validate(json.loads(reply.text()), SCHEMA)


@pytest.mark.parametrize("model", CALLING, ids=str)
def test_a_named_tool_is_called_once_if_parallel_calls_are_off(model):
    for reply in Asked(model, rule=forcing(SCHEMA, "weather"), tools=TOOLS).replies(2):
        assert [call["name"] for call in reply.calls] == ["weather"]
        assert_valid_calls(reply)


@pytest.mark.parametrize("model", MODELS)
def test_the_templates_own_answer_is_allowed_only_if_it_is_valid(model):
    asked = Asked(model, fitting(SCHEMA))
    assert asked.allows(asked.written(json.dumps(VALID, ensure_ascii=False)))
    assert not asked.allows(asked.written(json.dumps(VALID | {"days": 10}, ensure_ascii=False)))


@pytest.mark.parametrize("model", CALLERS)
@pytest.mark.parametrize("rule", [REQUIRED, STRICT], ids=["required", "strict"])
def test_the_templates_own_calls_are_allowed_only_if_they_are_valid(model, rule):
    asked = Asked(model, rule=rule)
    own = asked.written(calls=[("weather", VALID)])
    assert asked.allows(own)
    assert asked.read(own).calls == [{"name": "weather", "arguments": VALID}]
    assert not asked.allows(asked.written(calls=[("weather", VALID | {"days": 10})]))
    assert not asked.allows(asked.written(calls=[("other", {})]))
    assert asked.allows(asked.written("It is sunny.")) == (not rule.required)
    if model not in ONE_CALL_ONLY:
        twice = asked.written(calls=[("weather", VALID), ("now", {})])
        assert asked.allows(twice)
        assert not Asked(model, rule=ToolRule(TOOLS, rule.required, rule.strict, parallel=False)).allows(twice)


@pytest.mark.parametrize("model", ["qwen3", "qwen3_thinking_2507", "qwen3_6", "glm4moe", "gptoss"])
def test_reasoning_is_free_before_an_answer_and_before_a_call(model):
    thought = 'Is it {"a": 1}? Hm, no <b> here.\nMaybe.'
    reasoning = {"reasoning_content": thought, "thinking": thought}
    answer = Asked(model, Constraint(choices=["yes"]))
    call = Asked(model, rule=REQUIRED)
    for asked, reply in ((answer, {"content": "yes"}), (call, {"calls": [("now", {})]})):
        written = asked.written(**reply, **reasoning)
        assert asked.allows(written)
        assert asked.read(written).text("reasoning") == thought
    assert not answer.allows(answer.written("no", **reasoning))


def test_a_reply_cannot_end_within_its_reasoning_or_reason_twice():
    asked = Asked("qwen3", Constraint(choices=["yes"]))
    assert asked.allows("<think>a</think>yes<|im_end|>")
    assert not asked.allows("<think>yes<|im_end|>")
    assert not asked.allows("<think>a</think><think>b</think>yes<|im_end|>")


def test_a_real_vocabulary_gives_valid_answers_and_calls():
    for reply in Asked(("qwen3", True, True), fitting(SCHEMA), STRICT).replies(4):
        if reply.calls:
            assert_valid_calls(reply)
        else:
            jsonschema.validate(json.loads(reply.text()), SCHEMA)


def test_nothing_is_constrained_unless_something_is_asked():
    assert Asked("qwen3").grammar == Asked("qwen3", rule=ToolRule(TOOLS)).grammar == ""


# Users' text stays text.

AWKWARD = ['a" | "b', "/.*/", "\\", "a\nstart: /.*/", "%json {}", "<[2]>", "a<|im_end|>b", "<tool_call>", "é😀"]


@pytest.mark.parametrize("text", AWKWARD)
def test_a_choice_a_regex_or_a_schema_spells_its_text(text):
    literal = re.sub(r"[\\.*|{}\[\]]", r"\\\g<0>", text)
    for constraint in (Constraint(choices=[text]), Constraint(regex=literal), fitting({"const": text})):
        asked = Asked("qwen2_5", constraint)
        for reply in asked.replies(2):
            assert (json.loads(reply.text()) if constraint.json_schema else reply.text()) == text


@pytest.mark.parametrize("model", FORMS)
@pytest.mark.parametrize("text", ['a" | "b', "/.*/", "%json {}", "a\nstart: /.*/"])
def test_an_arguments_constant_is_text(model, text):
    [reply] = Asked(model, rule=forcing(holding({"const": text}))).replies(1)
    assert reply.calls == [{"name": "f", "arguments": {"a": text}}]


@pytest.mark.parametrize("name", ['a" | "b', "a.*", "a\nstart: /.*/"])
def test_a_tools_name_and_an_arguments_name_are_text(name):
    parameters = {"type": "object", "properties": {name: {"const": 1}}, "required": [name]}
    [reply] = Asked("qwen3", rule=forcing(parameters, name)).replies(1)
    assert reply.calls == [{"name": name, "arguments": {name: 1}}]


def test_a_name_that_the_models_calls_cannot_hold_is_refused():
    with pytest.raises(GrammarError, match="cannot hold the tool name 'a>b'"):
        Asked("qwen3_coder", rule=forcing(NOTHING, "a>b"))
    with pytest.raises(GrammarError, match="cannot hold the name 'a b'"):
        Asked("gemma4_v5", rule=forcing({"properties": {"a b": {"type": "integer"}}}))


@pytest.mark.parametrize("model", ["qwen3", ("qwen3_6", False), "glm4moe", "deepseekv3_v5", "gptoss"], ids=str)
def test_tags_that_a_json_string_spells_are_not_parsed_streamed_or_not(model):
    spelled = "<think></think><tool_call></tool_call></parameter></arg_value><|end|><|im_end|>"
    schema = holding({"const": [spelled]}) | {"additionalProperties": False}
    answer = Asked(model, fitting(schema), STRICT)
    answers = Asked(model, fitting(schema)).walks(2)
    call = Asked(model, rule=forcing(schema))
    calls = call.walks(2)
    for streamed in (False, True):
        for ids in answers:
            assert json.loads(answer.read(ids, streamed).text()) == {"a": [spelled]}
        for ids in calls:
            assert call.read(ids, streamed).calls == [{"name": "f", "arguments": {"a": [spelled]}}]
            assert call.read(ids, streamed).pieces == call.read(ids).pieces


@pytest.mark.parametrize("constraint", [Constraint(regex="<think>.*"), Constraint(choices=["a</think>b"])])
def test_a_constraint_cannot_describe_the_reasoning(constraint):
    with pytest.raises(GrammarError, match="for what follows the reasoning"):
        Asked("qwen3", constraint)


# What is refused.


def reference_chain(length):
    definitions = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    return holding({"$ref": "#/$defs/d0"}) | {"$defs": definitions | {f"d{length}": {"type": "integer"}}}


def many_properties(count):
    return {"type": "object", "properties": {f"k{index}": {"type": "integer"} for index in range(count)}}


ALTERNATIVES = [{"anyOf": [{"properties": {f"k{i}{j}": {"const": j}}} for j in range(4)]} for i in range(14)]
BAD_SCHEMAS = {
    "unknown type": (holding({"type": "colour"}), "cannot be"),
    "unknown keyword": (holding({"type": "array", "uniqueItems": True}), "uniqueItems"),
    "no value": (holding({"type": "integer", "minimum": 3, "maximum": 2}), "Unsatisfiable"),
    "outside reference": (holding({"$ref": "other.json"}), "other.json"),
    "look-ahead": (holding({"type": "string", "pattern": "(?=a)b"}), "regex"),
    "long": (holding({"const": "x" * 200_000}), "the limit is 200,000"),
    # The rest are short and costly. With no limit, llguidance would end the process for the first four.
    "minItems": (holding({"type": "array", "minItems": 10**9}), "array items.*the limit is 10,000"),
    "maxItems": (holding({"type": "array", "maxItems": 2**31 - 1}), "array items.*the limit is 10,000"),
    "references": (reference_chain(4000), "references; the limit is 1,000"),
    "properties": (many_properties(2000), "references; the limit is 1,000"),
    "patterns": ({"patternProperties": {f"^k{index}_": True for index in range(1000)}}, "the limit is 100$"),
    "long pattern": (holding({"type": "string", "pattern": "a?" * 60_000}), "its patterns; the limit is 10,000"),
    "product": (holding({"allOf": ALTERNATIVES}), "too large|allOf"),
    "multiple": (holding({"type": "integer", "multipleOf": 999_999_937}), "fuel exhausted"),
}


@pytest.mark.parametrize("case", BAD_SCHEMAS)
def test_a_bad_schema_is_refused_quickly_with_the_reason(case):
    schema, reason = BAD_SCHEMAS[case]
    asks = [("qwen3", fitting(schema), None), *((model, None, forcing(schema)) for model in FORMS)]
    for model, constraint, rule in asks:
        chat = model_chat(model)
        start = time.process_time()
        with pytest.raises(GrammarError, match=reason):
            reply_grammar(chat, "", constraint, rule)
        assert time.process_time() - start < 2


def test_schemas_at_the_limits_compile():
    longest_array = holding({"type": "array", "maxItems": 10_000})
    for schema in (reference_chain(998), many_properties(1000), longest_array):
        assert reply_grammar(model_chat("qwen2_5"), "", fitting(schema))
    assert reply_grammar(model_chat("gemma4_v5"), "", None, forcing(many_properties(1000)))


@pytest.mark.parametrize("model", FORMS)
@pytest.mark.parametrize("limit", [{"minLength": 3, "maxLength": 200}, {"maxLength": 10**6}, {"pattern": "^.{1,500}$"}])
def test_a_string_of_limited_length_can_be_followed_to_its_end(model, limit):
    asked = Asked(model, rule=forcing(holding({"type": "string"} | limit)))
    assert asked.allows(asked.written(calls=[("f", {"a": "São Paulo, in May"})]))
    assert asked.allows(asked.written(calls=[("f", {"a": "x" * 501})])) == (limit == {"maxLength": 10**6})


@pytest.mark.parametrize("model", FORMS)
def test_a_tool_that_is_not_strict_takes_any_arguments_if_its_schema_is_refused(model):
    asked = Asked(model, rule=ToolRule([tool("f", holding({"type": "array", "uniqueItems": True}))], required=True))
    assert asked.allows(asked.written(calls=[("f", {"b": "x"})]))
    assert not asked.allows(asked.written("No call."))


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (Constraint(regex="("), "invalid regex"),
        (Constraint(regex="a\\"), "lone backslash"),
        (Constraint(regex=r"[^\s\S]"), "constraint"),
        (Constraint(choices=["\ud800"]), "surrogate|cannot be compiled"),
        (Constraint(choices=["x" * 1000] * 201), "the limit is 200,000"),
        (Constraint(regex="a?" * 60_000), "the limit is 10,000"),
        (Constraint(json_schema='{"uniqueItems": true}'), r"compiled: [^|]*uniqueItems[^|]*$"),
        (Constraint(json_schema="{"), "cannot be read"),
        (Constraint(json_schema="[" * 5000), "cannot be read"),
    ],
)
def test_a_bad_constraint_is_refused_also_behind_free_reasoning(constraint, reason):
    with pytest.raises(GrammarError, match=reason):
        Asked("qwen3_thinking_2507", constraint)


@pytest.mark.parametrize(("constraint", "rule"), [(None, REQUIRED), (fitting(SCHEMA), ToolRule(TOOLS))])
def test_a_template_with_no_usable_call_syntax_is_refused(constraint, rule):
    with pytest.raises(GrammarError, match="the way in which this model's chat template calls tools"):
        Asked("lfm2_2_5", constraint, rule)


def test_a_required_call_needs_a_tool():
    with pytest.raises(GrammarError, match="no tool to call"):
        Asked("qwen3", rule=ToolRule([], required=True))


# Prefills.


@pytest.mark.parametrize("model", ["qwen2_5", "qwen3", "qwen3_6", "gptoss", "gemma4_v5"])
def test_a_prefill_goes_on_within_the_choices_that_it_starts(model):
    asked = Asked(model, Constraint(choices=["It is red", "It is blue", "No"]), prefill="It is")
    assert {reply.raw for reply in asked.replies(8)} == {" red", " blue"}


@pytest.mark.parametrize("model", ["qwen3", "qwen3_thinking_2507"])
def test_a_prefill_that_opens_the_reasoning_leaves_it_free(model):
    asked = Asked(model, fitting(SCHEMA), prefill="<think>Let me see")
    for reply in asked.replies():
        assert "</think>" in reply.raw
        jsonschema.validate(json.loads(reply.text()), SCHEMA)


def test_a_required_call_follows_a_prefill():
    for reply in Asked("qwen3", rule=REQUIRED, prefill="I will look.").replies():
        assert_valid_calls(reply)


@pytest.mark.parametrize(
    ("model", "constraint", "rule", "prefill", "reason"),
    [
        ("qwen3", fitting(SCHEMA), None, "{", "begun the answer"),
        ("qwen3", Constraint(regex="a+"), None, "a", "begun the answer"),
        ("qwen3", Constraint(choices=["yes"]), None, "n", "none of the choices"),
        ("qwen3", None, REQUIRED, "<tool_call>", "begun a tool call"),
        ("gptoss", None, REQUIRED, "Sure", "cannot call a tool after a prefill"),
    ],
)
def test_a_prefill_that_no_grammar_can_continue_is_refused(model, constraint, rule, prefill, reason):
    with pytest.raises(GrammarError, match=reason):
        Asked(model, constraint, rule, prefill)

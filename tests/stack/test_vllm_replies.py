"""vLLM joins a request's outputs whenever their reader is slow, which changes the layout of their log-probs."""

import math

import pytest
from vllm.logprobs import FlatLogprobs, append_logprobs_for_next_position
from vllm.outputs import CompletionOutput, RequestOutput

from instar.engines.vllm.replies import ReplyReader
from instar.sampling.supports import pack_support
from shaping_contract import asking
from tiny import tiny_tokenizer


def read_joined(request, token, likeliest):
    """Reads two equal outputs of one token, after vLLM has joined them."""

    def output():
        flat = FlatLogprobs()
        token_ids = [token, *likeliest]
        logprobs = [likeliest[each] for each in token_ids]
        append_logprobs_for_next_position(flat, token_ids, logprobs, [None] * len(token_ids), 1, len(likeliest))
        return RequestOutput("r", None, None, None, [CompletionOutput(0, "", [token], None, flat)], False)

    joined = output()
    joined.add(output(), aggregate=True)
    return ReplyReader(request, tiny_tokenizer(), None).read(joined.outputs[0], version=0)


def test_the_sampled_token_stays_in_its_support_and_its_top_logprobs():
    likeliest = {7: math.log(0.625), 8: math.log(0.375), 9: -math.inf}
    chunk = read_joined(asking(top_p=0.7, top_logprobs=2), 8, likeliest)
    assert chunk.logprobs == [likeliest[8]] * 2
    assert chunk.supports == [pack_support([7, 8])] * 2
    assert chunk.top_logprobs == [[(7, likeliest[7]), (8, likeliest[8])]] * 2


def test_a_forced_token_keeps_its_score():
    request = asking(frequency_penalty=1.0)
    request.forced = [8, 8]
    assert read_joined(request, 8, {8: -0.1, 7: -3.1}).logprobs == pytest.approx([-2, -2])

"""The logits processor for vLLM's second model runner. That runner needs a GPU, so the test plays its part."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from engine_contract import PROMPT
from instar.engines.vllm.arguments import sampling_params
from instar.engines.vllm.shaping import add_processor
from shaped import KINDS, shaped
from shaping_contract import asking
from tiny import VOCABULARY, saved, tiny_model, tiny_tokenizer

REPLY = tiny_tokenizer().encode("11=12")
SETTINGS = KINDS["grammar"] | {"frequency_penalty": 1.0}


@pytest.fixture
def processor(tmp_path):
    model = SimpleNamespace(model=saved(tiny_model(), tmp_path), get_vocab_size=lambda: 300, logits_processors=None)
    config = SimpleNamespace(model_config=model, speculative_config=None, use_v2_model_runner=True)
    assert add_processor(config)
    unused = dict.fromkeys(["device", "max_num_reqs", "vocab_size", "prompt_len", "prefill_len", "total_len"])
    states = SimpleNamespace(all_token_ids=SimpleNamespace(gpu=torch.tensor([PROMPT + REPLY] * 4)), **unused)
    (processor,) = build_custom_logits_processors(config, states, False, model.logits_processors)
    return processor


def step(processor, slots, sampled):
    """Returns logits before and after, for requests whose replies have `sampled` tokens."""
    mapping = torch.tensor(slots)
    positions = torch.full_like(mapping, len(PROMPT) + sampled - 1)
    inputs = torch.tensor(PROMPT + REPLY)[positions]
    context = LogitsContext(mapping, mapping, np.array(slots), 0 * mapping, inputs, positions, positions.numpy() + 1)
    logits = torch.randn(len(slots), VOCABULARY, generator=torch.Generator().manual_seed(sampled + 9))
    return logits, processor.apply(logits.clone(), context)


@pytest.mark.parametrize("lengths", [range(6), [-4, 0, 1], [-4, 3, 4]], ids=["plain", "chunked", "preempted"])
def test_each_slot_is_shaped_by_its_own_tokens_whichever_row_it_has(processor, lengths):
    request = asking(**SETTINGS)
    assert processor.add_request(3, sampling_params(request, VOCABULARY))
    assert not processor.add_request(1, sampling_params(asking(), VOCABULARY))
    for sampled in lengths:
        row = sampled % 2
        before, after = step(processor, [1, 3] if row else [3, 1], sampled)
        torch.testing.assert_close(after[1 - row], before[1 - row])
        if sampled >= 0:
            torch.testing.assert_close(after[row], shaped(before[row], request.sampling, PROMPT, REPLY[:sampled]))


def test_a_slot_forgets_its_last_request(processor):
    processor.add_request(0, sampling_params(asking(**SETTINGS), VOCABULARY))
    processor.add_request(0, sampling_params(asking(), VOCABULARY))
    torch.testing.assert_close(*step(processor, [0], 0))

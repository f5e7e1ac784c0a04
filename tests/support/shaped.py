"""A plain masked softmax, one token at a time, that engines and trainer are checked against. It shares no code."""

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tiny import tiny_tokenizer

END = 2
_TOKENIZER = tiny_tokenizer()
_DIGITS = _TOKENIZER.convert_tokens_to_ids(list("0123456789"))
_EQUALS = _TOKENIZER.convert_tokens_to_ids("=")

EQUATION = 'start: /[0-9]{2}/ "=" /[0-9]{1,4}/'
KINDS = {
    "top_p": {"top_p": 0.7},
    "top_k": {"top_k": 5},
    "min_p": {"min_p": 0.2},
    "all cuts": {"top_k": 20, "top_p": 0.8, "min_p": 0.1},
    "bias": {"logit_bias": {7: 6.0, 9: -3.0}},
    "penalties": {"logit_bias": {7: 7.0}, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    "repetition": {"logit_bias": {9: 7.0, 11: 7.0}, "repetition_penalty": 1.5},
    "grammar": {"grammar": EQUATION},
    "everything": {"grammar": EQUATION, "top_p": 0.8, "frequency_penalty": -1.0, "repetition_penalty": 1.3},
}


def allowed_in_equation(reply):
    if len(reply) == 2:
        return [_EQUALS]
    return _DIGITS * (len(reply) < 7) + [END] * (len(reply) > 3)


def only(logits, token_ids):
    return logits.masked_fill(~torch.isin(torch.arange(len(logits)), torch.tensor(token_ids)), -torch.inf)


def shaped(logits, sampling, context, reply):
    """One row of logits after bias, penalties and grammar."""
    logits = logits.cpu()
    tokens = range(len(logits))
    logits = logits + torch.tensor([sampling.logit_bias.get(token, 0.0) for token in tokens])
    scale = torch.tensor([sampling.repetition_penalty if token in (*context, *reply) else 1.0 for token in tokens])
    logits = torch.where(logits > 0, logits / scale, logits * scale)
    counts = torch.tensor([reply.count(token) for token in tokens])
    logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    return only(logits, allowed_in_equation(reply)) if sampling.grammar else logits


def transformers_support(logits, sampling):
    scores = logits[None] / sampling.temperature
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    if sampling.min_p:
        scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    return set(scores[0].isfinite().nonzero().flatten().tolist())


def ids_of(support):
    return np.frombuffer(support, "<i4").tolist()


def shaped_rows(model, sampling, context, reply):
    logits = model(input_ids=torch.tensor([[*context, *reply[:-1]]], device=model.device)).logits[0, len(context) - 1 :]
    return [shaped(row, sampling, context, reply[:index]) for index, row in enumerate(logits)]


def masked_logprobs(model, sampling, context, reply, supports=()):
    """The log-prob of each of the reply's tokens, over the given supports."""
    rows = shaped_rows(model, sampling, context, reply)
    if supports:
        rows = [only(row, ids_of(support)) for row, support in zip(rows, supports, strict=True)]
    logprobs = (torch.stack(rows) / sampling.temperature).log_softmax(-1)
    return logprobs[range(len(reply)), reply]


def as_sampled(logits, segment, position):
    """The row of logits for a segment's token, under the settings and the support that the segment records."""
    ids = segment.token_ids.tolist()
    for reply in segment.shaped:
        if reply.start <= position < reply.end:
            logits = shaped(logits, reply.sampling, ids[: reply.start], ids[reply.start : position])
            return only(logits, ids_of(reply.supports[position - reply.start])) if reply.supports else logits
    return logits


def sampled_logprobs(model, segment, temperature):
    """For each of a segment's tokens, its log-prob after those before it; 0 for the first."""
    ids = segment.token_ids.tolist()
    rows = model(input_ids=torch.tensor([ids[:-1]])).logits[0]
    logits = torch.stack([as_sampled(row, segment, position) for position, row in enumerate(rows, 1)])
    return torch.cat([logits.new_zeros(1), (logits / temperature).log_softmax(-1)[range(len(rows)), ids[1:]]])

"""Draws each sequence's next token from its logits."""

import math

import numpy as np
import torch

from instar.engines.builtin.sequence import Sequence
from instar.sampling.cuts import largest_support, logits_to_draw_from
from instar.sampling.draws import Draw
from instar.sampling.grammar import GrammarError
from instar.sampling.supports import pack_support
from instar_protocol.messages import Tokens
from instar_protocol.seeds import derive_seed


def sample(logits: torch.Tensor, sequences: list[Sequence], version: int) -> list[Tokens]:
    """Returns a chunk of one token for each sequence, or of its error. `logits` is [sequences, vocabulary].

    The random draw depends only on the request's seed and the position, not on what else is in the batch
    or on which engine continues the request.
    """
    chunks = [Tokens(each.request.request_id, each.sampled) for each in sequences]
    logits = _shaped(logits.float(), sequences, chunks)

    temperatures = torch.tensor([[each.request.sampling.temperature] for each in sequences], device=logits.device)
    greedy = temperatures == 0  # [sequences, 1], like `temperatures` and `tokens`
    logprobs = (logits / temperatures.masked_fill(greedy, 1)).log_softmax(-1)  # [sequences, vocabulary]
    tokens = _draw(logprobs, sequences)
    if greedy.any():
        tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), tokens)
    for index, sequence in enumerate(sequences):
        if sequence.request.forced:
            tokens[index] = sequence.request.forced[sequence.sampled]
    token_logprobs = logprobs.gather(-1, tokens) * ~greedy  # a greedy choice is certain; NaN stays NaN

    for chunk, token, logprob in zip(chunks, tokens.tolist(), token_logprobs.tolist(), strict=True):
        chunk.token_ids = token
        chunk.logprobs = logprob
        chunk.versions = [version]
        if not math.isfinite(logprob[0]):
            chunk.error = f"the model's logits are not finite at version {version}"
    _report_candidates(logprobs, sequences, chunks)
    return chunks


def _shaped(logits: torch.Tensor, sequences: list[Sequence], chunks: list[Tokens]) -> torch.Tensor:
    """Shapes the rows whose settings ask for it. A grammar that cannot go on fails its own request alone."""
    draws: dict[int, Draw] = {}
    for row, sequence in enumerate(sequences):
        if sequence.reply is None:
            continue
        try:
            for token in sequence.tokens[sequence.reply.length :]:
                sequence.reply.add(token)
            draws[row] = sequence.reply.next_draw()
        except GrammarError as error:
            chunks[row].error = str(error)
    if draws:
        logits[list(draws)] = logits_to_draw_from(logits[list(draws)], list(draws.values()))
    return logits


def _draw(logprobs: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """Returns a token for each row: [sequences, 1]. It draws a block of the vocabulary, and then a token in that block.

    Each draw is the Gumbel-max trick, which rounding can change only at a near tie of the best two. A cumulative sum
    would have a boundary at each token, so the company of other requests would often change a reply.
    """
    rows, vocabulary = logprobs.shape
    size = math.ceil(math.sqrt(vocabulary))
    probabilities = torch.nn.functional.pad(logprobs.exp(), (0, size * size - vocabulary)).view(rows, size, size)
    generators = [np.random.default_rng(derive_seed(each.request.seed, len(each.tokens))) for each in sequences]
    noise = np.stack([generator.standard_exponential((2, size)) for generator in generators])
    block_noise, token_noise = torch.from_numpy(noise).to(logprobs.device).unbind(1)  # each [sequences, size]
    blocks = (probabilities.sum(-1) / block_noise).argmax(-1)
    in_block = probabilities[torch.arange(rows, device=logprobs.device), blocks]
    places = (in_block / token_noise).argmax(-1)
    return (blocks * size + places)[:, None]


def _report_candidates(logprobs: torch.Tensor, sequences: list[Sequence], chunks: list[Tokens]) -> None:
    """Gives each chunk its support and its top log-probs, as far as its request wants them."""
    vocabulary = logprobs.shape[-1]
    counts: dict[int, int] = {}
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if sampling.cuts:
            counts[row] = largest_support(sampling, vocabulary)
        elif sampling.top_logprobs:
            counts[row] = min(sampling.top_logprobs, vocabulary)
    if not counts:
        return

    best = logprobs[list(counts)].topk(max(counts.values()))
    for row, values, token_ids in zip(counts, best.values.cpu().numpy(), best.indices.cpu().numpy(), strict=True):
        sampling = sequences[row].request.sampling
        possible = token_ids[values > -math.inf]
        if sampling.cuts:
            chunks[row].supports = [pack_support(possible)]
        if sampling.top_logprobs:
            likeliest = possible[: sampling.top_logprobs].tolist()
            chunks[row].top_logprobs = [list(zip(likeliest, values[: len(likeliest)].tolist(), strict=True))]

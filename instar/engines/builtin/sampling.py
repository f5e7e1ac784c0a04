"""Draws each sequence's next token from its logits."""

import torch

from instar.engines.builtin.sequence import Sequence
from instar_protocol.seeds import derive_seed

_SEED_RANGE = 2**63  # of `derive_seed`


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> tuple[list[int], list[float]]:
    """Returns each sequence's next token, and those tokens' log-probs. `logits` is [sequences, vocabulary].

    The random draw depends only on the request's seed and the position, not on what else is in the batch
    or on which engine continues the request.
    """
    device = logits.device
    temperatures = torch.tensor([[each.request.sampling.temperature] for each in sequences], device=device)
    draws = [[derive_seed(each.request.seed, len(each.tokens)) / _SEED_RANGE] for each in sequences]  # from 0 to 1
    greedy = temperatures == 0  # [sequences, 1], like `temperatures`, `draws`, `thresholds` and `tokens`
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1)).log_softmax(-1)  # [sequences, vocabulary]

    # Take the first token at which the cumulative probability exceeds the draw.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # [sequences, vocabulary]
    totals = cumulative[:, -1:]  # 1, but for rounding
    thresholds = torch.tensor(draws, dtype=torch.float64, device=device) * totals
    last_token = logits.shape[-1] - 1
    tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=last_token)

    if greedy.any():
        tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), tokens)
    for index, sequence in enumerate(sequences):
        if sequence.request.forced:
            tokens[index] = sequence.request.forced[sequence.sampled]
    token_logprobs = logprobs.gather(-1, tokens) * ~greedy  # a greedy choice is certain; NaN stays NaN
    return tokens.flatten().tolist(), token_logprobs.flatten().tolist()

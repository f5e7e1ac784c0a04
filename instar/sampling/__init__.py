"""The distribution that a token is drawn from. Both engines and the trainer compute it with this one code.

    logits ─► logit bias ─► penalties ─► grammar ─► temperature ─► top-k, top-p and min-p

All but the last are functions of the tokens so far, so the trainer computes them again (`draws`, `grammar`). The cut
depends on the weights, so the engine records the ids that it left, which are the token's support (`cuts`).
"""

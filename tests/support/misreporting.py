"""Makes the built-in engine report log-probs of another distribution than it samples from."""

from instar.engines.builtin import engine as builtin


def misreport_logprobs(monkeypatch, reported):
    """`reported(logits, sampling)` returns the logits whose log-probs are reported, or None for the true ones."""

    def misreporting(logits, sequences, version, sample=builtin.sample):
        chunks = sample(logits.clone(), sequences, version)
        for chunk, sequence, row in zip(chunks, sequences, logits, strict=True):
            if (wrong := reported(row, sequence.request.sampling)) is not None:
                chunk.logprobs = wrong.log_softmax(-1)[chunk.token_ids].tolist()
        return chunks

    monkeypatch.setattr(builtin, "sample", misreporting)

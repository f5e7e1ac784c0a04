"""A new stage between rollout and training: of a group's identical episodes, only one trains."""


def distinct(batches):
    for batch in batches:
        for group in batch.groups:
            by_tokens = {b"".join(s.token_ids.tobytes() for s in e.segments): e for e in group.episodes}
            group.episodes = list(by_tokens.values())
        yield batch

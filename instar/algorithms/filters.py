"""Which groups are worth a place in a batch."""

from instar_protocol.messages import Group


def has_varied_scores(group: Group) -> bool:
    """DAPO's filter: keeps a group unless all of its episodes have the same score."""
    return len({episode.score for episode in group.episodes}) > 1

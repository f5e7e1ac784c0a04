"""Which groups are worth a place in a batch."""

from instar_protocol.messages import Group


def has_varied_scores(group: Group) -> bool:
    """DAPO's filter: keeps a group unless all of its episodes have the same score, for each player."""
    return any(len({episode.score for episode in own.episodes}) > 1 for own in group.by_player())

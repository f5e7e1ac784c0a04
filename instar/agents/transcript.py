"""What a runner returns: each trained player's episode, with the conversation that reward functions read."""

from dataclasses import dataclass

from msgspec import Struct

from instar.tokens.messages import Messages
from instar_protocol.messages import Episode, FailedEpisode


class Transcript(Struct):
    """One player's conversation as chat messages. It is not stored, since the episode has its tokens.

    Attributes:
        opening: The messages before the player's first reply.
        completion: The replies, and the observations between them. It ends with the last reply.
        has_reward: Whether the agent has given this player a reward, be it 0.
    """

    opening: Messages
    completion: Messages
    has_reward: bool


@dataclass
class Side:
    """One trained player's side of an episode. Most agents have one player, and so one side."""

    episode: Episode
    transcript: Transcript


Outcome = list[Side] | FailedEpisode

"""An episode's journal: each reply and each recorded result, from which the episode can be played again."""

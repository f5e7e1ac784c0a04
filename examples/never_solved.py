"""Which prompts has a run tried most often without ever solving them? python never_solved.py RUN_DIR"""

import sys
from collections import Counter

import instar

if len(sys.argv) != 2:
    sys.exit(__doc__)

tries, solved = Counter(), set()
for record in instar.subscribe(sys.argv[1], follow=False):
    prompt = repr(record.group.prompt.content)[:100], hash(repr(record.group.prompt.content))
    tries[prompt] += len(record.group.episodes)
    if any(episode.score >= 1 for episode in record.group.episodes):
        solved.add(prompt)

never = [(count, prompt[0]) for prompt, count in tries.most_common() if count and prompt not in solved]
print(f"{len(never)} of {len(tries)} prompts were never solved.")
for count, text in never[:20]:
    print(f"{count:5} tries  {text}")

"""What a training loop holds. Start at `Run` in handle.py: each of its calls is done in the file of that name.

| The loop calls                    | File          |
|-----------------------------------|---------------|
| `instar.connect`, `instar.launch` | connection.py |
| `run.resume`                      | resume.py     |
| `run.publish`                     | publish.py    |
| `run.batches`                     | batches.py    |
| `run.evaluate`                    | evaluate.py   |
| `run.teacher_logprobs`            | teacher.py    |
| `run.log`                         | steps.py      |
| `run.check`                       | checks/       |

Below these, tasks.py sends prompts out and collects their groups, actor.py talks to the bus, and commands.py lets
rank 0 direct the other ranks.
"""

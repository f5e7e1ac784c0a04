"""A whole run on a model and prompts as people have them."""

import json
import shutil

import peft

from adapters import saved_adapter
from command import instar


def test_a_run_from_an_adapter_warns_once_of_each_flaw_in_its_data_and_saves_an_adapter(project, model_folder):
    (project / "hold").unlink()
    base = shutil.copytree(model_folder, project / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9}))
    saved_adapter(str(base), project / "adapter")
    rendered = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    (project / "data.jsonl").write_text(json.dumps({"prompt": rendered, "answer": 1}))

    result = instar("run", "run.toml", "model.name=adapter", "lora.rank=3", "train.steps=1")

    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert (output.count("data.raw_prompts"), output.count("label_key")) == (1, 1), output
    final = peft.AutoPeftModelForCausalLM.from_pretrained("run/final/adapter")
    assert final.peft_config["default"].r == 2 + 3

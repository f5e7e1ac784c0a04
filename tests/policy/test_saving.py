"""A model that loads and trains can also be saved. If it cannot, that is said at the start."""

import json
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import PreTokenizer
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from instar import InstarError, Policy
from tiny import saved, tiny_model, tiny_tokenizer


@pytest.mark.parametrize(
    ("file_name", "settings"),
    [
        ("generation_config.json", {"temperature": 0.6, "top_p": 0.9}),
        ("generation_config.json", {"do_sample": False, "top_k": 20}),
        ("generation_config.json", {"length_penalty": 2.0, "early_stopping": True}),
        ("generation_config.json", {"pad_token_id": -1}),
        ("config.json", {"temperature": 0.6, "top_p": 0.9}),  # where older models have them
    ],
)
def test_generation_settings_that_load_are_saved_as_they_were(tmp_path, file_name, settings):
    folder = Path(saved(tiny_model(), tmp_path / "model"))
    (folder / "generation_config.json").unlink()
    others = json.loads((folder / "config.json").read_text()) if file_name == "config.json" else {}
    (folder / file_name).write_text(json.dumps(others | settings))

    Policy.load(str(folder), device="cpu").save(tmp_path / "final")

    final = AutoModelForCausalLM.from_pretrained(tmp_path / "final").generation_config
    assert {key: getattr(final, key) for key in settings} == settings


def test_generation_settings_on_a_models_own_config_are_saved(tmp_path):
    model = tiny_model()
    model.config.max_length = 77
    Policy.wrap(model, tiny_tokenizer()).save(tmp_path / "final")
    assert GenerationConfig.from_pretrained(tmp_path / "final").max_length == 77


def test_a_model_whose_files_cannot_be_written_is_refused_when_it_loads(model_folder, monkeypatch):
    def refuse(*_):
        raise TypeError("a set is not JSON")

    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", refuse)
    with pytest.raises(InstarError, match=r"cannot be saved.*a set is not JSON"):
        Policy.load(model_folder, device="cpu")


def test_wrapping_a_tokenizer_that_cannot_be_saved_warns(caplog):
    class Whole:
        def pre_tokenize(self, text):
            pass

    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = PreTokenizer.custom(Whole())
    Policy.wrap(tiny_model(), tokenizer)
    assert "policy.save would fail" in caplog.text

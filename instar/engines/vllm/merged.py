"""vLLM loads whole models only, so a peft adapter reaches it as a temporary folder with the merged model."""

import tempfile
from pathlib import Path

from instar.models.loading import load_merged
from instar.models.saving import save_settings
from instar.models.settings import load_processor
from instar.weights.files import checkpoint_table, write_weights


def write_merged(adapter: str) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder with the adapter merged into its base model, in the form of that model's checkpoint."""
    model, _ = load_merged(adapter)
    folder = tempfile.TemporaryDirectory(prefix="instar-merged-")
    write_weights(checkpoint_table(model), Path(folder.name))
    save_settings(model, load_processor(adapter), Path(folder.name))
    return folder


def delete_weights(folder: tempfile.TemporaryDirectory[str] | None) -> None:
    """Frees the disk once vLLM has read the weights. An engine that is killed later would leave them behind."""
    if folder:
        for path in Path(folder.name).glob("*.safetensors"):
            path.unlink()

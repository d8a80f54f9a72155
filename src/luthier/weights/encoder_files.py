"""An encoder's head on disk, laid out so that sentence-transformers loads the folder and gives the head's scores."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from luthier.display import short_path
from luthier.errors import InputError
from luthier.storage import read_stored, write_json
from luthier.weights.model_spec import WINDOW_FILE
from luthier.weights.tensor_files import write_tensors

LABELS_FILE, HEAD_FOLDER = "labels.json", "3_Dense"
MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize", HEAD_FOLDER: "Dense"}


class StoredHead(NamedTuple):
    """A linear layer on a text's mean embedding at unit length."""

    weight: Tensor
    bias: Tensor
    reading: dict[str, Any]
    """What its outputs mean: the task, the labels, and for tags their thresholds."""


def write_head(folder: Path, head: StoredHead, window: int, layout: str) -> None:
    """`layout` shows how a row's columns become its text."""
    outputs, width = head.weight.shape
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(MODULES.items())
    ]
    identity = "torch.nn.modules.linear.Identity"
    dense = {"in_features": width, "out_features": outputs, "bias": True, "activation_function": identity}
    for name in filter(None, MODULES):
        (folder / name).mkdir()
    write_json(folder / "modules.json", modules)
    write_json(folder / WINDOW_FILE, {"max_seq_length": window, "do_lower_case": False})
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True})
    write_json(folder / HEAD_FOLDER / "config.json", dense)
    write_tensors(
        folder / HEAD_FOLDER, "model", [("linear.weight", head.weight.cpu()), ("linear.bias", head.bias.cpu())]
    )
    write_json(folder / LABELS_FILE, {**head.reading, "input": layout})


def read_head(folder: Path) -> StoredHead | None:
    """`None` for an encoder that Luthier has not trained."""
    if not (folder / "luthier.json").is_file():
        return None
    fix, path = "Restore it from a copy.", folder / HEAD_FOLDER / "model.safetensors"
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        raise InputError(short_path(path), "is missing or damaged.", fix) from None
    return StoredHead(tensors["linear.weight"], tensors["linear.bias"], read_stored(folder / LABELS_FILE, fix))

"""Writing a whole safetensors file."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megarl.errors import RunError


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """Write the file with the metadata that transformers expects. Raises RunError."""
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # its form of a full disk
        raise RunError(f"cannot write {file.name}: {error}") from None

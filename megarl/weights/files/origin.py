"""What a Megatron folder remembers of the Hugging Face folder that it came from, so that converting back is exact.

`hugging_face.json` has that folder's `StoredForm`, and names the safetensors files with its carried tensors.
"""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from megarl.errors import InputError
from megarl.models.stored_form import StoredForm
from megarl.weights.files.headers import StoredTensor, read_headers
from megarl.weights.files.json_files import read_json, write_json

ORIGIN = "hugging_face.json"


def write_origin(folder: Path, form: StoredForm, carried_files: Sequence[str]) -> None:
    write_json(folder / ORIGIN, asdict(form) | {"carried": list(carried_files)})


def read_origin(folder: Path) -> tuple[StoredForm | None, dict[str, StoredTensor]]:
    """Return the original's form and carried tensors. A folder that Megatron wrote has none. Raises InputError."""
    if not (folder / ORIGIN).is_file():
        return None, {}
    match read_json(folder / ORIGIN):
        case {"body": str(body), "head": str(head), "experts": experts, "carried": list(files)} if experts in (
            "separate",
            "stacked",
            "transposed",
        ):
            return StoredForm(body, head, experts), read_headers(folder / Path(str(name)).name for name in files)
    raise InputError(f"{folder / ORIGIN} is damaged: it needs body, head, experts and carried")

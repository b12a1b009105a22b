"""Time the conversion of a generated model in both directions, against copying its files.

python benchmarks/convert.py [--gib 4] [--folder DIR]

Each side runs in a process of its own, and ends with its output on the disk. The source is in the page cache.
"""

import argparse
import json
import math
import platform
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

_CONFIG = {  # Qwen2.5-7B's widths, so that the embedding and the head are 1 GiB each
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 1,
}
_REPEATS = 3


def generate(folder: Path, size_bytes: float) -> None:
    import torch
    from safetensors.torch import save_file

    from megarl.models.families import read_architecture
    from megarl.weights.files.hugging_face import name_files, write_file_index
    from megarl.weights.layouts.cuts import in_batches

    model = read_architecture(_CONFIG)
    while 2 * sum(map(math.prod, model.tensors().values())) < size_bytes:
        model = replace(model, layers=(*model.layers, model.layers[0]))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG | {"num_hidden_layers": len(model.layers)}))
    shapes = model.tensors()
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    files = name_files(in_batches([[name] for name in shapes], 2 << 30, sizes))
    write_file_index(folder, files, sum(sizes.values()))
    for file, names in files.items():
        save_file({name: torch.empty(shapes[name], dtype=torch.bfloat16).uniform_() for name in names}, folder / file)


def measure(side: str, source: Path, output: Path) -> None:
    """Run one copy or conversion, and print its seconds and peak resident bytes, without those of the imports."""
    import torch.distributed.checkpoint  # noqa: F401

    from megarl.cli import convert
    from megarl.weights.files import convert as _  # noqa: F401
    from megarl.weights.files.durable import flush_folder

    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if side == "copy":
        subprocess.run(["cp", "-r", "--reflink=never", source, output], check=True)
        flush_folder(output)
    elif side == "to Megatron":
        convert.hf_to_mcore(str(source), output)
    else:
        convert.mcore_to_hf(source, output)
    print(time.perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)


def in_new_process(*args: object) -> tuple[float, ...]:
    """Run one side in a child process. Return the figures that it printed, and the whole process's seconds."""
    started = time.perf_counter()
    output = subprocess.run([sys.executable, __file__, "--child", *map(str, args)], check=True, stdout=subprocess.PIPE)
    return (*map(float, output.stdout.split()[-2:]), time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the model's least size")
    parser.add_argument("--folder", help="where to work; it needs three times that")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        side, first, second = args.child
        generate(Path(first), float(second)) if side == "generate" else measure(side, Path(first), Path(second))
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        model, megatron, output = (Path(scratch) / name for name in ("model", "megatron", "output"))
        in_new_process("generate", model, args.gib * 2**30)  # a child inherits its parent's peak memory
        in_new_process("to Megatron", model, megatron)
        subprocess.run(["sync"], check=True)
        sources = {"copy": model, "to Megatron": model, "to Hugging Face": megatron}
        runs: dict[str, list[tuple[float, ...]]] = {side: [] for side in sources}
        for side, source in list(sources.items()) * _REPEATS:
            runs[side].append(in_new_process(side, source, output))
            shutil.rmtree(output)
        size = sum(file.stat().st_size for file in model.iterdir())
    print(f"{size / 1e9:.2f} GB in bf16 on {platform.machine()}; the median of {_REPEATS} runs")
    copy = statistics.median(run[0] for run in runs["copy"])
    for side, figures in runs.items():
        seconds, memory, whole = (statistics.median(column) for column in zip(*figures, strict=True))
        times = f"{seconds:5.1f} s, {seconds / copy:.2f} x copy ({whole:.1f} s with imports)"
        print(f"{side:<16} {times}, {memory / 1e9:.2f} GB resident")


if __name__ == "__main__":
    main()

"""The arithmetic that an update needs, and what a device could do at best."""

import functools
import time
from collections import Counter
from collections.abc import Iterable

import torch

from megarl.data.batching import Work
from megarl.data.packing import Pack
from megarl.models.architecture import Architecture

# Dense bf16 rates from NVIDIA's data sheets. The first name found in the device's own applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_LONG_ENOUGH_S = 0.005  # for a product to fill a device, and for its launch not to count
# They start small, since a CPU without bf16 instructions takes nearly a second for its largest size in that type.
_PRODUCT_SIZES = {"cpu": (96, 192, 384, 768), "cuda": (1024, 2048, 4096, 8192)}


def update_work(model: Architecture, weight_gradients: bool = True) -> Work:
    """Return the FLOPs of a model's forward and backward passes, without recomputation."""
    blocks, per_product = Counter(layer.attention for layer in model.layers), 6 if weight_gradients else 4
    per_token = per_product * model.products_per_token()

    @functools.cache
    def of_sequence(tokens: int) -> int:
        pairs = (count * block.products_per_pair() * block.attended_pairs(tokens) for block, count in blocks.items())
        return per_token * tokens + 6 * sum(pairs)

    return Work(of_sequence, per_product * model.hidden * (1 if model.scalar_head else model.vocab))


def pack_flops(work: Work, packs: Iterable[Pack]) -> int:
    """Return the FLOPs that these packs take."""
    flops = 0
    for packed in packs:
        for queries, keys in zip(packed.query_lengths, packed.key_lengths, strict=True):
            flops += work.of_sequence(keys) - work.of_sequence(keys - queries)
        flops += work.of_prediction * len(packed.labels)
    return flops


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's FLOP/s: the data sheet's for a known GPU, and otherwise a measured matrix product's."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if known := next((rate for model, rate in _PEAK_TFLOPS.items() if model in name), None):
            return known * 1e12
    for size in _PRODUCT_SIZES[device.type]:
        rate = max(product_rates(device, dtype, size, 4))
        if 2 * size**3 / rate > _LONG_ENOUGH_S:
            break
    return rate


def product_rates(device: torch.device, dtype: torch.dtype, size: int, repeats: int) -> list[float]:
    """Time `repeats` products of square matrices, into memory that is already there. Return each one's FLOP/s."""
    (matrix, product), rates = torch.rand(2, size, size, device=device).to(dtype), []
    for _ in range(repeats):
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=product)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return rates

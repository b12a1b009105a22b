"""The arithmetic that an update needs, and what a device could do at best."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable

import torch

from megarl.data.batching import MicroBatch, by_prompt, count_rows, response_rows
from megarl.models.architecture import Architecture

# Dense bf16 rates from NVIDIA's data sheets. The first name found in the device's own applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_LONG_ENOUGH_S = 0.005  # for a product to fill a device, and for its launch not to count
# They start small, since a CPU without bf16 instructions takes nearly a second for its largest size in that type.
_PRODUCT_SIZES = {"cpu": (96, 192, 384, 768), "cuda": (1024, 2048, 4096, 8192)}


def update_flops(model: Architecture, micro_batches: Iterable[MicroBatch], weight_gradients: bool = True) -> float:
    """Return the FLOPs of the forward and backward passes, for the tokens really computed, without recomputation."""
    blocks = Counter(layer.attention for layer in model.layers)
    products, attention, head_rows = 0, 0, 1 if model.scalar_head else model.vocab
    for micro_batch in micro_batches:
        for group, (block, count) in itertools.product(by_prompt(micro_batch), blocks.items()):
            prompt = len(group[0].prompt)
            whole = sum(block.attended_pairs(prompt + response_rows(sample)) for sample in group)
            attended = whole - (len(group) - 1) * block.attended_pairs(prompt)
            attention += count * block.products_per_pair() * attended
        products += model.products_per_token() * count_rows(micro_batch)
        products += head_rows * model.hidden * sum(sample.trained_tokens for sample in micro_batch)
    return (6.0 if weight_gradients else 4.0) * products + 6.0 * attention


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

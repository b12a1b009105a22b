"""Attention over vLLM's paged cache, which is [blocks, KV heads, tokens in a block, key and value]."""

import itertools
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class _Sequence(NamedTuple):
    rows: slice  # of its new tokens in the batch
    length: int  # with those
    blocks: Tensor


class _Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # which is abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> list[_Sequence]:
        batch = common_attn_metadata
        rows = itertools.starmap(slice, itertools.pairwise(batch.query_start_loc.tolist()))
        return list(map(_Sequence, rows, batch.seq_lens.tolist(), batch.block_table_tensor))


class _Attention(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        *others: Any,
        **named: Any,
    ) -> None:
        if attn_type != "decoder" or any(
            option is not None for option in (alibi_slopes, logits_soft_cap, *others, *named.values())
        ):
            raise NotImplementedError("on a CPU, vLLM has plain attention only; use rollout.engine=transformers")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self._window = scale, kv_cache_dtype, sliding_window

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        blocks, places = slot_mapping // kv_cache.shape[2], slot_mapping % kv_cache.shape[2]
        kv_cache[blocks, :, places, : self.head_size], kv_cache[blocks, :, places, self.head_size :] = key, value

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Any,
        value: Any,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        for rows, length, blocks in attn_metadata or ():
            asking, window = torch.arange(length - (rows.stop - rows.start), length), self._window or length
            seen = torch.arange(max(int(asking[0]) - window + 1, 0), length)  # earlier blocks may have been reused
            stored = kv_cache[blocks[seen // kv_cache.shape[2]], :, seen % kv_cache.shape[2]].transpose(0, 1)[None]
            distance, queries = asking[:, None] - seen, query[rows].transpose(0, 1)[None]
            (keys, values), visible = stored.chunk(2, -1), (distance >= 0) & (distance < window)
            found = scaled_dot_product_attention(queries, keys, values, visible, scale=self.scale, enable_gqa=True)
            output[rows] = found[0].transpose(0, 1)
        return output


class PagedAttentionBackend(AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return _Attention

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

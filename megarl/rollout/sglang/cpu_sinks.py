"""gpt-oss's attention on a CPU. SGLang's plain attention has no sinks, and so SGLang refuses it for that family."""

from typing import Any

from torch import Tensor, cat

from megarl.operators.sinks import attend_with_sinks


def with_sinks(plain: Any, backend: Any, query: Tensor, *args: Any, sinks: Tensor | None = None, **options: Any) -> Any:
    """Wrap `forward_extend` or `forward_decode` of SGLang's `torch_native` attention, to take sinks."""
    if sinks is None:
        return plain(backend, query, *args, **options)
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc

    key, value, layer, batch = args
    backend.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), key, value)
    cache, window = backend.kv_layers.read(layer.layer_id), layer.sliding_window_size + 1 or None
    new_tokens = 1 if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
    queries = query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim).split(new_tokens)
    outputs = []
    for rows, request, length in zip(queries, batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), strict=True):
        slots = backend.req_to_token_pool.req_to_token[request, :length]
        outputs.append(attend_with_sinks(rows, cache.key()[slots], cache.value()[slots], sinks, layer.scaling, window))
    return cat(outputs).flatten(1)


def with_exact_sinks(build: Any, attention: Any, *args: Any, **options: Any) -> None:
    """Wrap the constructor of SGLang's gpt-oss attention, which keeps the sinks in bf16 even in an fp32 model."""
    build(attention, *args, **options)
    attention.sinks.data = attention.sinks.data.to(attention.o_proj.weight.dtype)


def allow_gpt_oss() -> None:
    """Make SGLang's check of a model's attention take `torch_native` for the CPU attention that has sinks."""
    from sglang.srt.arg_groups import model_hook

    backends_of = model_hook.attention_backends_of
    model_hook.attention_backends_of = lambda settings: tuple(
        "intel_amx" if name == "torch_native" else name for name in backends_of(settings)
    )

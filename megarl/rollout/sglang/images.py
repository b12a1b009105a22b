"""Giving SGLang a request's images, as the trainer's own processor has made them.

SGLang's processor would decode and resize each image again for every request of a group, in another way than the
trainer does, and would count a placeholder token that the model has sampled as an image.
"""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from megarl.data.images.processor import ImageProcessor
from megarl.images import ImageKey, images_in
from megarl.operators.vision import rope_positions
from megarl.trajectory import Ints

_THREADS = 8


class ImageInputs:
    """Makes the multimodal inputs of one replica's requests. A group's requests wait for the same pixels."""

    def __init__(self, images: ImageProcessor, dtype: str) -> None:
        self._images, self._dtype, self._threads = images, getattr(torch, dtype), ThreadPoolExecutor(_THREADS, "images")
        self._under_way: dict[ImageKey, asyncio.Future[dict[str, Any]]] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def of(self, tokens: Ints) -> Any:
        """Return what SGLang's own processor would for these tokens, with real placeholders in its `input_ids`."""
        from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

        placed, items = list(images_in(tokens)), []
        for (key, rows), inputs in zip(
            placed, await asyncio.gather(*(self._inputs(key) for key, _ in placed)), strict=True
        ):
            item = MultimodalDataItem(
                modality=Modality.IMAGE,
                offsets=[(int(rows[0]), int(rows[-1]))],
                feature=inputs["pixel_values"].to(self._dtype),
                model_specific_data={"image_grid_thw": inputs["image_grid_thw"]},
            )
            item.set_identity(hashlib.sha256(key.name.encode()).digest())  # by which its caches know the image
            items.append(item)
        positions = torch.from_numpy(rope_positions(np.append(tokens, 0), self._images))
        return MultimodalProcessorOutput(
            mm_items=items,
            input_ids=np.where(tokens < 0, self._images.placeholder, tokens).tolist(),
            im_token_id=self._images.placeholder,
            mrope_positions=positions[:, :-1].contiguous(),
            mrope_position_delta=positions[:1, -1:] - len(tokens),
        )

    def _inputs(self, key: ImageKey) -> "asyncio.Future[dict[str, Any]]":
        if key not in self._under_way:
            self._under_way[key] = asyncio.get_running_loop().run_in_executor(self._threads, self._images.inputs, [key])
            self._under_way[key].add_done_callback(lambda _: self._under_way.pop(key))
        return asyncio.shield(self._under_way[key])


def manager_without_processor() -> type:
    """Return a class for SGLang's tokenizer manager that takes a request's `multimodal_inputs` as they are."""
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    class Manager(TokenizerManager):  # type: ignore[misc]
        def init_tokenizer_and_processor(self) -> None:
            self.mm_processor = self.processor = self.tokenizer = self.async_dynamic_batch_tokenizer = None
            self._embedding_preserve_last_token_id = None

        def _create_tokenized_object(self, request: Any, text: Any, tokens: Any, embeds: Any, *_: Any) -> Any:
            inputs = getattr(request, "multimodal_inputs", None)
            return super()._create_tokenized_object(request, text, tokens, embeds, inputs)

    return Manager

"""The model's own processor: the text that stands for an image in a prompt, and the pixels that its tower reads."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.data.images.reader import ImageReader
from megarl.errors import InputError, did_you_mean
from megarl.images import KEY_TOKENS, ImageKey

_PROBE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
_TILING = ("Idefics3ImageProcessorPil", "SmolVLMImageProcessorPil")
_OTHER_MEDIA = ("video", "audio", "feature_extractor")
_FOR_EACH_TOKEN = ("input_ids", "attention_mask", "labels")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # inputs that say which tokens are an image's


@dataclass(frozen=True)
class ImageProcessor:
    """A run's way from a stored image to the model's inputs. It is small: each process loads the rest itself."""

    folder: Path  # the model's
    arguments: str  # `model.image_processor_args`, as JSON
    reader: ImageReader  # with the run's store

    @property
    def chat_template(self) -> str | None:
        """The processor's own template. In some folders the tokenizer has another, which is for text alone."""
        template = self._loaded.processor.chat_template
        return template.get("default") if isinstance(template, dict) else template

    @property
    def placeholder(self) -> int:
        """The id of the image token, such as Qwen's `<|image_pad|>`, whose embeddings the tower's features replace."""
        return self._loaded.placeholder

    def written_by(self, tokenizer: Any) -> str:
        """Return the text that a tokenizer's chat template writes for an image. Raises InputError."""
        try:
            rendered = tokenizer.apply_chat_template(_PROBE, tokenize=False)
        except Exception as error:  # a template is a program, and can raise anything
            rendered = f"{error}"
        if self._loaded.written not in rendered:
            raise InputError(
                f"the chat template does not write {self._loaded.written} for a part of type `image`; "
                "give one that does with model.chat_template"
            )
        return self._loaded.written

    def text_of(self, key: ImageKey) -> str:
        """Return the text that takes the place of what the template writes for this image. Raises InputError."""
        return _text_of(self._loaded, *_size_with_equal_tokens(self._loaded, key.width, key.height))

    def grid(self, key: ImageKey) -> tuple[int, int]:
        """Return the rows and columns of an image's placeholders, for Qwen's multimodal RoPE."""
        return _grid(self._loaded.processor.image_processor, key.width, key.height)

    def inputs(self, keys: Sequence[ImageKey]) -> dict[str, Any]:
        """Return what the model takes for these images, such as `pixel_values`, on the host. Do not change them."""
        return _inputs(self, tuple(keys))

    @property
    def _loaded(self) -> "_Loaded":
        return _load(self.folder, self.arguments, self.reader.store.folder)


@dataclass(frozen=True, eq=False)
class _Loaded:
    processor: Any
    options: dict[str, Any]  # for each call, which would otherwise take the processor class's own defaults
    placeholder: int
    written: str
    sizes: dict[Any, tuple[int, int]] = field(default_factory=dict)  # for each way of tiling, one size that has it

    def __call__(self, pictures: list[Any]) -> Any:
        text, options = self.written * len(pictures), {"add_special_tokens": False, "return_tensors": "pt"}
        return self.processor(images=[pictures], text=[text], **options, **self.options)

    def apart(self, pictures: list[Any]) -> Any:
        """Process each picture as if it were the only one in its conversation."""
        texts, options = [self.written] * len(pictures), {"add_special_tokens": False, "return_tensors": "pt"}
        samples = [[picture] for picture in pictures]
        return self.processor(images=samples, text=texts, padding=True, **options, **self.options)


@functools.lru_cache(8)
def _load(folder: Path, arguments: str, _run: Path) -> _Loaded:
    """Load the processor, once for each run. Raises InputError."""
    import transformers

    from megarl.weights.hf_model import quiet

    given = json.loads(arguments)
    try:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            processor = _for_images_alone(transformers.PROCESSOR_MAPPING[type(config)], given).from_pretrained(folder)
        placeholder, written = config.image_token_id, getattr(processor, "image_token", None) or processor.boi_token
    except Exception as error:  # transformers raises many kinds
        reason = " ".join(str(error).split()).partition(". ")[0] or type(error).__name__
        raise InputError(f"cannot load the image processor in {folder}: {reason}") from None
    known = {*processor.image_processor.valid_kwargs.__annotations__} - {"return_tensors", "device"}
    of_processor = {name for name, value in vars(processor).items() if type(value) is int and "token" not in name}
    if name := min(given.keys() - known - of_processor, default=None):
        hint = did_you_mean(name, known | of_processor)
        raise InputError(f"model.image_processor_args.{name} is no setting of {type(processor).__name__}{hint}")
    vars(processor).update({name: given[name] for name in given.keys() & of_processor})
    # Qwen's processor has turned these two into its `size`, and in a call it ignores one without the other.
    options = {name: given[name] for name in given.keys() & known - {"min_pixels", "max_pixels"}}
    return _Loaded(processor, options, placeholder, str(written))


def _for_images_alone(kind: Any, settings: dict[str, Any]) -> Any:
    """Return a processor class without its parts for video and audio, which need torchvision or other packages.

    Its image processor is the one on Pillow, whatever is installed, so that all nodes compute the same pixels.
    """
    import transformers

    def parts(cls: Any, folder: Path, *_: Any, **__: Any) -> list[Any]:
        return [part(name, folder) for name in cls.get_attributes()]

    def part(name: str, folder: Path) -> Any:
        if any(medium in name for medium in _OTHER_MEDIA):
            return None
        if "tokenizer" in name:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **settings)

    changes = {"_get_arguments_from_pretrained": classmethod(parts), "check_argument_for_proper_class": lambda *_: None}
    return type(kind.__name__, (kind,), changes)


def _size_with_equal_tokens(loaded: _Loaded, width: int, height: int) -> tuple[int, int]:
    """Return the first size seen that SmolVLM tiles as it does this one. Other models get the size itself."""
    pixels = loaded.processor.image_processor
    if type(pixels).__name__ not in _TILING or not pixels.do_resize:
        return width, height
    if pixels.size["longest_edge"] % pixels.max_image_size["longest_edge"]:  # its own count is then wrong at times
        return width, height
    return loaded.sizes.setdefault(pixels.get_number_of_image_patches(height, width, {}), (width, height))


@functools.lru_cache(1 << 14)
def _text_of(loaded: _Loaded, width: int, height: int) -> str:
    """An image's tokens depend only on its size. Qwen's can be counted, and the others come from a blank picture."""
    from PIL import Image

    processor = loaded.processor
    try:
        if type(processor.image_processor).__name__ == "Qwen2VLImageProcessorPil":
            rows, columns = _grid(processor.image_processor, width, height)
            tokens = [loaded.placeholder] * rows * columns
        else:
            tokens = loaded([Image.new("RGB", (width, height), "white")])["input_ids"][0].tolist()
    except Exception as error:
        raise InputError(f"the model's processor refuses an image of {width} x {height} pixels: {error}") from None
    if (count := tokens.count(loaded.placeholder)) < KEY_TOKENS:
        raise InputError(f"an image of {width} x {height} pixels has {count} token(s), and needs {KEY_TOKENS} or more")
    return str(processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _grid(image_processor: Any, width: int, height: int) -> tuple[int, int]:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side, size = image_processor.patch_size * image_processor.merge_size, image_processor.size
    if image_processor.do_resize:
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
    elif height % side or width % side:
        raise ValueError(f"without do_resize, its sides must be multiples of {side}")
    return height // side, width // side


@functools.lru_cache(8)  # a group's requests and passes come close together
def _inputs(images: ImageProcessor, keys: tuple[ImageKey, ...]) -> dict[str, Any]:
    import torch

    with torch.inference_mode(False):  # the engine may ask first, and a learner then needs them in its graph
        loaded, pictures = images._loaded, [images.reader.store.open(key) for key in keys]
        found = loaded(pictures)
        # LLaVA-OneVision tiles only a lone image, and an image's tokens must not change when another follows it.
        if len(keys) > 1 and "batch_num_images" in found:
            found = loaded.apart(pictures)
    return {name: value for name, value in found.items() if name not in _FOR_EACH_TOKEN}

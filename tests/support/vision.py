"""Tiny image-text models with their processors, pictures for them, and transformers' own way to run them."""

import functools
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

from megarl.data.images.processor import ImageProcessor
from megarl.data.images.reader import ImageReader
from megarl.data.images.store import ImageStore
from megarl.data.tokenizer import Tokenizer
from megarl.images import images_in
from megarl.weights.files.folder import find_architecture, open_folder
from megarl.weights.hf_model import plain_kernels
from megarl.weights.hf_tower import with_tower

import reference
import tiny

_QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 20, "num_heads": 2, "out_hidden_size": 48}
_QWEN3 = _QWEN | {"patch_size": 4, "num_position_embeddings": 9, "deepstack_visual_indexes": [0, 1]}
_QWEN2 = _QWEN | {"out_hidden_size": 128, "fullatt_block_indexes": [1], "window_size": 56}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4}
_MROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [2, 3, 3]}
_INTERLEAVED = _MROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
_HALF = _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
_PARTIAL = tiny.DELTA_NET["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _QWEN3 | {"deepstack_visual_indexes": []}
# The whole model's type, the tiny model that is its language model, changes to that, and the tower.
MODELS = {
    "see-qwen2.5": (
        "qwen2_5_vl",
        "qwen2",
        {"model_type": "qwen2_5_vl_text", "rope_parameters": _MROPE, "hidden_size": 128},
        _QWEN2,
    ),
    "see-qwen3": ("qwen3_vl", "qwen3", {"model_type": "qwen3_vl_text", "rope_parameters": _INTERLEAVED}, _QWEN3),
    "see-qwen3-moe": (
        "qwen3_vl_moe",
        "qwen3-moe",
        {"model_type": "qwen3_vl_moe_text", "rope_parameters": _INTERLEAVED, "moe_intermediate_size": 20},
        _QWEN3 | {"deepstack_visual_indexes": [0, 1, 2]},
    ),
    "see-qwen3.5": ("qwen3_5", "qwen3.5", {"rope_parameters": _PARTIAL}, _QWEN3_5),
    "see-qwen3.5-moe": ("qwen3_5_moe", "qwen3.5-moe", {"rope_parameters": _PARTIAL}, _QWEN3_5),
    "see-smolvlm": ("idefics3", "llama-biased", {}, _SIGLIP),
    "see-gemma3": ("gemma3", "gemma3", {"tie_word_embeddings": True}, _SIGLIP),
    "see-llava-next": ("llava_next", "granite", {}, _SIGLIP | {"model_type": "clip_vision_model"}),
    "see-glm4v": (
        "glm4v",
        "qwen2",
        {"model_type": "glm4v_text", "rope_parameters": _HALF, "hidden_size": 128},
        {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 4, "image_size": 16, "out_hidden_size": 128}
        | {"intermediate_size": 32},
    ),
    "see-onevision": ("llava_onevision", "qwen2", {}, _SIGLIP | {"model_type": "siglip_vision_model"}),
}
FAMILIES = ("see-qwen2.5", "see-qwen3", "see-qwen3.5", "see-smolvlm")
SPARSE = ("see-qwen3-moe", "see-qwen3.5-moe")
WHOLE = ("see-gemma3", "see-llava-next", "see-glm4v")  # only transformers' class for the whole model runs these
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_UNUSED_TOKEN = tiny.VOCAB - 1


def save(name, folder, template=None):
    kind, text, changes, tower = MODELS[name]
    others = {
        "idefics3": _smolvlm,
        "gemma3": _gemma3,
        "glm4v": _glm4v,
        "llava_next": _llava,
        "llava_onevision": _onevision,
    }
    parts = others.get(kind, _qwen)
    tokens, written, whole, pixels, processor = parts(tower)
    settings = tiny.settings_of(text, **changes)
    whole |= {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}
    config = transformers.AutoConfig.for_model(kind, text_config=settings, vision_config=dict(tower), **whole)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny.save_awkward(model, folder, template=template or _TEMPLATE.replace("IMAGE", written))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    assert tokenizer.convert_tokens_to_ids(tokens["image_token"]) == config.image_token_id
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def _qwen(tower):
    tokens = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
    tokens |= {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"}
    ids = dict(zip((f"{name}_id" for name in tokens), range(73, 77), strict=True))
    token_area = (2 * tower.get("patch_size", 14)) ** 2
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": tower.get("patch_size", 14)}
    pixels |= {"min_pixels": 4 * token_area, "max_pixels": 15 * token_area}
    return tokens, "<|vision_start|><|image_pad|><|vision_end|>", ids, pixels, {}


def _smolvlm(_):
    pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
    tokens = {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "global_token": "<global-img>"}
    tokens |= {f"tile_{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    pixels |= {"max_image_size": {"longest_edge": 16}}
    return tokens, "<image>", {"image_token_id": 73, "pad_token_id": 0}, pixels, {"image_seq_len": 4}


def _gemma3(_):
    tokens = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    whole = {"image_token_index": 73, "boi_token_index": 74, "eoi_token_index": 75, "mm_tokens_per_image": 4}
    pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    return tokens, "<start_of_image>", whole, pixels, {"image_seq_length": 4}


def _llava(_):
    tiles = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
    pixels = {"image_processor_type": "LlavaNextImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16}
    processor = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return {"image_token": "<image>"}, "<image>", {"image_token_index": 73} | tiles, pixels | tiles, processor


def _onevision(_):
    tiles = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
    pixels = {"image_processor_type": "LlavaOnevisionImageProcessor", "size": {"height": 16, "width": 16}} | tiles
    whole = {"image_token_index": 73, "video_token_index": 74} | tiles
    processor = {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}
    return {"image_token": "<image>", "video_token": "<video>"}, "<image>", whole, pixels, processor


def _glm4v(_):
    tokens = {"image_token": "<|image|>", "image_start_token": "<|begin_of_image|>"}
    tokens |= {"image_end_token": "<|end_of_image|>", "video_token": "<|video|>"}
    ids = dict(zip((f"{name}_id" for name in tokens), range(73, 77), strict=True))
    pixels = {"image_processor_type": "Glm4vImageProcessor", "patch_size": 4}
    pixels |= {"size": {"shortest_edge": 512, "longest_edge": 2048}}
    return tokens, "<|begin_of_image|><|image|><|end_of_image|>", ids, pixels, {}


def picture(seed, width=60, height=60):
    blocks = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.BILINEAR)


def own_processor(folder):
    """The model's processor as a user of transformers has it. Its video part would need torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = json.loads((folder / "processor_config.json").read_text())
    settings.pop("processor_class", None)
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        pixels = AutoImageProcessor.from_pretrained(folder, backend="pil")
        return kind(image_processor=pixels, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings)


class Seeing:
    """A model's folder with an image store, which remembers the pictures that it is given."""

    def __init__(self, folder, store, arguments="{}"):
        self.folder, self.pictures = folder, {}
        self.images = ImageProcessor(folder, arguments, ImageReader(ImageStore(store)))
        self.tokenizer = Tokenizer(folder, {}, images=self.images)

    def text(self, *parts):
        marks = [part if isinstance(part, str) else self.images.reader.mark(part) for part in parts]
        self.pictures |= dict(zip(marks, parts, strict=True))
        return "".join(marks)

    def prompt(self, *parts):
        return self.tokenizer.encode_untrusted("a test", [{"role": "user", "content": self.text(*parts)}])

    def with_tower(self, spec, trained):
        """A learner's spec for the language model alone, with the tower."""
        config = json.loads((self.folder / "config.json").read_text())
        model = with_tower(find_architecture(str(self.folder), backend=spec.config.backend), config, trained)
        return replace(spec, model=open_folder(str(self.folder), model), images=self.images)

    @functools.cached_property
    def batch(self):
        """Groups with no image, one, and several of different sizes. Two differ only in their image."""
        wide, tall, random = picture(0, 150, 60), picture(1, 60, 110), np.random.default_rng(0)
        prompts = [["no picture"], [picture(2), "what?"], [picture(3), "what?"], ["a", wide, "b", tall, wide, "?"]]
        observation, batch = self.prompt("then", picture(4, 90, 70)), []
        for group, prompt in enumerate(self.prompt(*parts) for parts in prompts):
            for sample, reward in enumerate((0.0, 1.0, 0.3)):
                response = random.integers(3, 70, 3 + 2 * sample)
                response[0], sampled = 5, np.ones(len(response), bool)  # so that the answers share a token
                if sample == 1:  # it sampled a placeholder
                    response[1] = self.images.placeholder
                if (group, sample) == (1, 2):  # a tool showed it a picture
                    response = np.concatenate([response[:3], observation, response[3:]])
                    sampled = np.insert(sampled, 3, np.zeros(len(observation), bool))
                batch.append(tiny.trajectory(prompt, response, group, sample, sampled, reward=reward + group / 10))
        return batch

    def as_transformers(self, model):
        """Returns a function that runs `model` on one sequence as `reference` calls it, with its own processor."""
        processor = own_processor(self.folder)
        written = getattr(processor, "boi_token", processor.image_token)
        # transformers would take a sampled placeholder for an image's, so the images get another token.
        model.config.image_token_id = model.model.image_token_id = _UNUSED_TOKEN

        def run(tokens, use_cache):
            pictures = [self.pictures[image.key.mark] for image in images_in(tokens[0].numpy())]
            inputs = processor(images=[pictures], text=written * len(pictures), return_tensors="pt") if pictures else {}
            inputs = {name: (tokens < 0).long() if "type_ids" in name else value for name, value in inputs.items()}
            inputs |= {"input_ids": tokens.masked_fill(tokens < 0, _UNUSED_TOKEN), "attention_mask": None}
            model.model.rope_deltas = None
            with plain_kernels(model):
                return model(**inputs, use_cache=use_cache)

        return run


def canonical(model, tensors):
    """From the names in transformers' memory."""
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(_LANGUAGE_MODEL)}
    tower = {f"vision.{name.removeprefix('model.')}": tensor for name, tensor in own.items()}
    return reference.as_stored(model, {name: tensors[name] for name in tensors.keys() - own.keys()}), tower


_LANGUAGE_MODEL = ("model.language_model.", "model.text_model.", "lm_head.")


def write_rows(folder):
    """Rows with no image, one and two. Most differ only in their image."""
    rows = [{"prompt": "<image>what?", "images": [f"{number}.png"]} for number in range(5)]
    rows += [{"prompt": "no picture", "images": []}, {"prompt": "a<image>b<image>", "images": ["5.png", "0.png"]}]
    for number in range(6):
        picture(number, *((60, 60) if number < 4 else (40 + 20 * number, 60))).save(folder / f"{number}.png")
    rows = [row | {"row": number} for number, row in enumerate(rows)]
    (folder / "pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"data={{train: {folder}/pictures.jsonl, image_store: {folder}/store, max_prompt_tokens: 160}}"]

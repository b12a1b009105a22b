"""Reading images from data files and observations, and what the model's processor makes of them."""

import base64
import http.server
import io
import json
import os
import struct
import threading
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageCms

from megarl.agents.observations import observation_text
from megarl.data.files.columns import Columns
from megarl.data.images.decoding import decode
from megarl.data.images.reader import ImageReader
from megarl.data.images.store import ImageStore
from megarl.data.packing import pack
from megarl.data.rows import rows_of
from megarl.errors import InputError, RunError
from megarl.images import MARK, ImageKey, images_in
from megarl.rollout.transformers.decoding import _spans
from megarl.sample import Sample

import vision
from rigs import write_jsonl

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def halves(left, right, mode="RGB"):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def rotated(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return exif


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


PNG = saved(halves(RED, BLUE))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
PALETTE = halves(0, 1, "P")
PALETTE.putpalette([*RED, *BLUE])


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    return ImageReader(ImageStore(tmp_path / "store"))


def prompts(reader, file, **columns):
    return [row.prompt for row in rows_of([file], Columns(reader=reader, **columns))]


@pytest.mark.parametrize(
    ("content", "size", "first", "last"),
    [
        *(
            (saved(halves(RED, BLUE), kind, exif=rotated(6), quality=100), (16, 32), RED, BLUE)
            for kind in ("JPEG", "PNG", "WEBP")
        ),
        (saved(halves(RED, BLUE), "JPEG", exif=rotated(8), quality=100), (16, 32), BLUE, RED),
        (saved(halves(RED, BLUE), "JPEG", exif=rotated(2), quality=100), (32, 16), BLUE, RED),
        (saved(halves((0, 0, 0, 0), (0, 0, 255, 128), "RGBA")), (32, 16), WHITE, (127, 127, 255)),
        (saved(halves((0, 0), (90, 255), "LA")), (32, 16), WHITE, (90, 90, 90)),
        *((saved(PALETTE, kind, transparency=0), (32, 16), WHITE, BLUE) for kind in ("PNG", "GIF")),
        (saved(halves(40, 200, "L"), "JPEG"), (32, 16), (40, 40, 40), (200, 200, 200)),
        (saved(halves(0, 1, "1")), (32, 16), (0, 0, 0), WHITE),
        (saved(halves(0x4000, 0xC000, "I;16")), (32, 16), (64, 64, 64), (192, 192, 192)),
        *(
            (saved(halves((0, 255, 255, 0), (0, 0, 0, 255), "CMYK"), kind), (32, 16), RED, (0, 0, 0))
            for kind in ("JPEG", "TIFF")
        ),
        (saved(halves(RED, BLUE), icc_profile=b"damaged"), (32, 16), RED, BLUE),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_gives_the_picture_that_a_viewer_shows(reader, content, size, first, last):
    for given in (content, Image.open(io.BytesIO(content))):
        key = ImageKey.of_mark(MARK.fullmatch(reader.mark(given)))
        picture = reader.store.open(key)
        assert picture.mode == "RGB" and picture.size == (key.width, key.height) == size
        np.testing.assert_allclose(np.asarray(picture)[[2, -3], [2, -3]], [first, last], atol=3)
        assert reader.mark(given) == key.mark


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    np.testing.assert_allclose(decode(saved(halves(RED, BLUE), icc_profile=swapped)).getpixel((0, 0)), BLUE, atol=3)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


WHAT = {"type": "text", "text": "what?"}
FORMS = {
    "verl": {
        "prompt": [{"role": "user", "content": "<image>what?"}],
        "images": [{"bytes": BASE64, "path": "gone.png"}],
    },
    "verl's path": {"prompt": "<image>what?", "images": [{"image": "file://FOLDER/a.png"}]},
    "a path": {"question": "what?", "Image": "a.png"},
    "a list as text": {"prompt": "<image>what?", "images": '["FOLDER/a.png"]'},
    "trl": {"prompt": user({"type": "image"}, WHAT), "images": [URL]},
    "openai": {"messages": user({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, WHAT)},
    "responses": {"messages": user({"type": "input_image", "image_url": URL}, WHAT)},
    "anthropic": {"messages": user({"type": "image", "source": {"type": "base64", "data": BASE64}}, WHAT)},
    "messages as text": {"prompt": json.dumps(user({"type": "image", "image": "a.png"}, WHAT))},
    "bare base64": {"question": "what?", "image": BASE64},
    "in a part and in the column": {"prompt": user({"type": "image", "image": "a.png"}, WHAT), "image": "a.png"},
    "sharegpt": {"conversations": [{"from": "human", "value": "<image>what?"}], "image": "a.png"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_row_gives_the_same_prompt(reader, tmp_path, form):
    (tmp_path / "rows.jsonl").write_text(json.dumps(FORMS[form]).replace("FOLDER", str(tmp_path)))
    (prompt,) = prompts(reader, tmp_path / "rows.jsonl")
    assert (prompt if isinstance(prompt, str) else prompt[0]["content"]) == f"{reader.mark(PNG)}what?"


def test_the_image_columns_of_hugging_faces_datasets_are_read(reader, tmp_path):
    import datasets

    picture = Image.open(tmp_path / "a.png")
    one = datasets.Dataset.from_dict({"question": ["what?"], "figure": [halves(RED, BLUE)]})
    many = datasets.Dataset.from_dict({"problem": ["<image> or <image>?", "none"], "images": [[picture, picture], []]})
    one.to_parquet(tmp_path / "one.parquet"), many.to_parquet(tmp_path / "many.parquet")
    pq.write_table(pa.table({"prompt": ["what?"], "image": [PNG]}), tmp_path / "bytes.parquet")
    mark = reader.mark(PNG)
    assert prompts(reader, tmp_path / "one.parquet", image="figure") == [f"{mark}what?"]
    assert prompts(reader, tmp_path / "many.parquet") == [f"{mark} or {mark}?", "none"]
    assert prompts(reader, tmp_path / "bytes.parquet") == [f"{mark}what?"]
    assert prompts(reader, tmp_path / "one.parquet", image="figure", template="{question} <image>") == [f"what? {mark}"]
    assert prompts(reader, tmp_path / "bytes.parquet", template="{prompt} {image}") == [f"what? {mark}"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["a.png", "b.png"]}, r"image 2 of `images`: b\.png: there is no such image in"),
        ({"image": "cut.png"}, r"cut\.png: the image is damaged"),
        ({"image": "rows.jsonl"}, "damaged, or is none of PNG"),
        ({"image": "huge.png"}, "9000 x 8000 pixels, which is over the limit of 64,000,000 pixels"),
        ({"image": "bomb.png"}, "over the limit of 64,000,000 pixels"),
        ({"image": "moving.gif"}, "video is not supported"),
        ({"image": "/dev/zero"}, "not a regular file"),
        ({"image": "data:image/png;base64,A"}, "not in base64"),
        ({"image": "https://example.invalid/a.png"}, "only from the hosts in data.image_hosts; add example.invalid"),
        ({"images": [None]}, "an image must be a path"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, "set it for all in model.image_processor_args"),
        ({"images": ["a.png", "a.png"]}, r"has 2 image\(s\), and its prompt has 1 <image>"),
        ({}, r"has 0 image\(s\), and its prompt has 1 <image>"),
        ({"prompt": [{"role": "user", "content": "what?", "images": ["a.png"]}]}, "an image under `images`"),
        ({"prompt": user(WHAT | {"image": "a.png"})}, "an image under `image`"),
        ({"image": "depth.tiff"}, "32-bit numbers, which have no fixed white"),
        ({"images": []}, r"has 0 image\(s\), and its prompt has 1 <image>"),
        ({"prompt": "what?", "images": ["a.png"]}, r"has 1 image\(s\), and its prompt has 0 <image>"),
        ({"prompt": user({"type": "image"}, WHAT)}, "a message's image is missing"),
        ({"videos": ["a.mp4"]}, "has video, which is not supported"),
        ({"audio": {"path": "a.wav"}}, "has audio, which is not supported"),
        ({"prompt": user({"type": "input_audio"})}, "has audio, which is not supported"),
    ],
)
def test_a_bad_image_makes_a_bad_row_that_is_named(reader, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(saved(vision.picture(0))[:300])
    halves(0.1, 0.5, "F").save(tmp_path / "depth.tiff")
    (tmp_path / "huge.png").write_bytes(with_size(PNG, 9000, 8000))
    (tmp_path / "bomb.png").write_bytes(with_size(PNG, 60_000, 60_000))
    halves(RED, BLUE).save(tmp_path / "moving.gif", save_all=True, append_images=[halves(BLUE, RED)])
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "fine"}, {"prompt": "<image>what?"} | row])
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: .*{message}"):
        prompts(reader, rows)


def test_a_url_is_fetched_only_from_an_allowed_host_even_after_a_redirect(reader, tmp_path, monkeypatch):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path != "/moved":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"http://localhost:{server.server_port}/a.png")
            return self.end_headers()

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base, allowed = f"http://127.0.0.1:{server.server_port}", replace(reader, hosts=("127.0.0.1",))
        with pytest.raises(InputError, match=r"add 127\.0\.0\.1"):
            reader.mark(f"{base}/a.png")
        assert allowed.mark(f"{base}/a.png") == reader.mark(PNG)
        with pytest.raises(InputError, match="add localhost"):
            allowed.mark(f"{base}/moved")
        server.shutdown()
    assert asked == ["/a.png", "/moved"]


def test_an_observation_may_hold_images_but_never_a_path(reader, tmp_path):
    picture, text = Image.open(tmp_path / "a.png"), partial(observation_text, reader=reader, as_data=str)
    mark = reader.mark(picture)
    assert text(["see ", picture]) == f"see {mark}" and text({"screen": picture}) == f'{{"screen": "{mark}"}}'
    assert text(str(tmp_path / "a.png")) == str(tmp_path / "a.png")
    for path in (str(tmp_path / "a.png"), f"file://{tmp_path}/a.png"):
        with pytest.raises(InputError, match="only a data file may name an image by its path"):
            text([{"type": "image", "image": path}])
    with pytest.raises(InputError, match=r"set model\.images=true"):
        text(picture, reader=None)


def test_a_file_that_changes_during_a_run_is_noticed(reader, tmp_path):
    key = reader.store.add(PNG, tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes(saved(halves(BLUE, RED)))
    with pytest.raises(RunError, match=r"a\.png has changed"):
        reader.store.open(key)


@pytest.mark.parametrize("gone", ["a.png", "copy.png"])
def test_a_run_keeps_its_image_when_another_runs_copy_is_deleted(reader, tmp_path, gone):
    (tmp_path / "copy.png").write_bytes(PNG)
    (key,) = {reader.store.add(PNG, tmp_path / name) for name in ("a.png", "copy.png")}
    (tmp_path / gone).unlink()
    assert reader.store.open(key) == decode(PNG)


def test_a_frame_from_gymnasium_is_an_image_in_a_run_that_takes_images(reader):
    from megarl.agents.environments.classes import first_observation

    frame = np.asarray(halves(RED, BLUE))
    mark = reader.mark(Image.fromarray(frame))
    assert (
        first_observation((frame, {}), reader)[0]["content"] == mark == reader.mark(halves(RED, BLUE).convert("RGBX"))
    )
    assert first_observation({"screen": frame}, reader)[0]["content"] == f'{{"screen": "{mark}"}}'
    assert json.loads(first_observation(frame)[0]["content"]) == frame.tolist()


def test_sizes_that_smolvlm_tiles_alike_have_the_processors_own_tokens(model_folder, tmp_path):
    folder = model_folder("see-smolvlm")
    images, processor = vision.Seeing(folder, tmp_path).images, vision.own_processor(folder)
    texts = set()
    for width, height in np.random.default_rng(0).integers(4, 120, (150, 2)).tolist():
        tokens = processor(images=[[Image.new("RGB", (width, height))]], text="<image>", add_special_tokens=False)
        texts.add(text := images.text_of(ImageKey(bytes(11), width, height)))
        assert text == processor.tokenizer.decode(tokens["input_ids"][0], clean_up_tokenization_spaces=False)
    assert len(texts) == len(images._loaded.sizes) == 3


def test_an_episodes_images_are_kept_for_some_steps_after_their_last_use(reader):
    store, of_data = reader.store.for_one_run(), reader.store.add(PNG)
    once, always = (saved(vision.picture(seed)) for seed in range(2))
    old, kept = store.add(once), []
    for step in range(1, 5):
        for file in store.folder.rglob("*"):  # a file system's clock is coarse
            os.utime(file, (file.stat().st_mtime - 1,) * 2)
        recurring = store.add(always)
        store.end_step(step, kept_steps=2)
        kept.append(store.find(old) is not None)
    assert kept == [True, True, False, False] and store.find(recurring) and store.find(of_data)


@pytest.mark.parametrize("differing_byte", [0, 4, 10])
def test_prompts_that_differ_only_in_their_image_share_none_of_its_rows(differing_byte):
    """Even if the images' first tokens are equal, as they are when their digests begin alike."""
    keys = [ImageKey(bytes(value * (place == differing_byte) for place in range(11)), 9, 9) for value in (1, 2)]
    prompts = [np.concatenate([np.arange(20), key.tokens(6), [7, 8]]).astype(np.int32) for key in keys]
    packed = pack([Sample(prompt, [3, 4]) for prompt in prompts * 2], 1)
    assert packed.real_rows == 20 + 2 * (6 + 2 + 1)
    assert sorted((image.key, len(image.rows)) for image in images_in(packed.tokens)) == [(key, 6) for key in keys]
    assert sorted((span.start, span.stop) for span in _spans(prompts)) == [(0, 20), (20, 28), (20, 28)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("see-qwen2.5", "qwen2_5_vl"),
        ("see-qwen3", "qwen3_vl"),
        ("see-qwen3.5", "qwen3_5_think"),
        ("see-gemma3", "gemma3"),
        ("see-llava-next", "llava_next"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", None),
    ],
)
def test_a_conversation_has_the_tokens_and_pixels_that_the_models_processor_gives(tmp_path, name, template):
    import trl

    from megarl.weights.files.folder import fetch_settings

    if template:
        with open(f"{trl.__path__[0]}/chat_templates/{template}.jinja") as file:
            folder = vision.save(name, tmp_path / "model", file.read())
    else:
        folder = fetch_settings(name)
    seeing, pictures = (
        vision.Seeing(folder, tmp_path / "store"),
        [vision.picture(0, 200, 70), vision.picture(1, 64, 99)],
    )
    turns = [("user", [pictures[0], "what?"]), ("assistant", ["blocks"]), ("user", ["and", pictures[1], "this?"])]
    ours = [{"role": role, "content": seeing.text(*parts)} for role, parts in turns]
    tokens = seeing.tokenizer.encode(seeing.tokenizer.prompt_text("a test", ours))

    def part(given):
        return {"type": "text", "text": given} if isinstance(given, str) else {"type": "image"}

    processor = vision.own_processor(folder)
    text = processor.apply_chat_template(
        [{"role": r, "content": list(map(part, p))} for r, p in turns], add_generation_prompt=True
    )
    expected = processor(images=[pictures], text=text, add_special_tokens=False, return_tensors="pt")
    assert np.where(tokens < 0, seeing.images.placeholder, tokens).tolist() == expected["input_ids"][0].tolist()
    keys = [image.key for image in images_in(tokens)]
    assert [seeing.pictures[key.mark] for key in keys] == pictures
    assert seeing.images.inputs(keys)["pixel_values"].equal(expected["pixel_values"])


@pytest.mark.slow
def test_text_that_looks_like_an_image_stays_text(model_folder, tmp_path):
    seeing, forged = vision.Seeing(model_folder("see-qwen3"), tmp_path), f"<image:9x9_{'a' * 22}>"
    messages = [{"role": "user", "content": seeing.text("<|image_pad|>", forged, vision.picture(0), "<|image_pad|>")}]
    tokens = seeing.tokenizer.encode(seeing.tokenizer.prompt_text("a test", messages))
    assert [len(image.rows) for image in images_in(tokens)] == [9] and (tokens == 73).sum() == 2
    assert forged in seeing.tokenizer.decode(tokens)

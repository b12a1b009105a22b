"""Whole runs with images."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import megarl
from megarl.data.images.store import ImageStore
from megarl.errors import InputError
from megarl.operators.vision import ImageEncoder
from megarl.trainer.preflight.prepare import prepare
from megarl.weights.files.convert import to_hugging_face

import reference
import vision
from rigs import Meter, column, open_model, outcome, read_jsonl, rollouts, stored_tensors, train, write_jsonl

pytestmark = pytest.mark.slow

GAP = "training/rollout_log_probs_diff_max"
full, sglang = pytest.mark.full, pytest.mark.sglang


@pytest.fixture
def seeing(recipe, model_folder, tmp_path):
    rows = vision.write_rows(tmp_path)
    return lambda name, *keys, **options: recipe(f"model.path={model_folder(name)}", *rows, *keys, **options)


def tower_of(folder):
    return {name: t for name, t in stored_tensors(folder).items() if "vis" in name or "connector" in name}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        pytest.param("see-qwen3.5", ["rollout.engine=sglang"], marks=sglang),
        *(
            pytest.param(name, ["rollout.engine=sglang"], marks=[sglang, full])
            for name in ("see-qwen2.5", "see-qwen3", *vision.SPARSE)
        ),
        *((name, []) for name in vision.FAMILIES),
        ("see-qwen3-moe", ["algorithm.routing_replay=true"]),
        *((name, ["actor.backend=fsdp"]) for name in vision.WHOLE),
    ],
)
async def test_the_engine_agrees_with_the_trainer_after_the_tower_has_changed(seeing, tmp_path, figure, name, keys):
    await assert_agreement_with_a_trained_tower(seeing, tmp_path, figure, name, keys)


@full
@sglang
@pytest.mark.parametrize("name", ["see-qwen2.5", "see-qwen3", "see-qwen3.5"])
async def test_sglang_agrees_on_images_at_tp2(seeing, on_the_shared_ray, tmp_path, figure, name):
    keys = ["rollout={engine: sglang, tp: 2}", "cluster.devices_per_node=2"]
    await assert_agreement_with_a_trained_tower(seeing, tmp_path, figure, name, keys)


async def assert_agreement_with_a_trained_tower(seeing, tmp_path, figure, name, keys):
    settings = "model.freeze=[]", "run={steps: 3, prompts_per_step: 7, save_rollouts: true, save_every: 0}"
    loaded = seeing(name, *settings, "algorithm.entropy_coef=0.001", "rollout.max_response_tokens=12", *keys)
    await train(loaded)
    figure("largest gap", max(column(tmp_path / "run", GAP)))
    assert max(column(tmp_path / "run", GAP)) < 1e-4 and len(column(tmp_path / "run", GAP)) == 3
    assert tower_of(tmp_path / "run/hf") != tower_of(tmp_path / loaded.model.path)
    if name != "see-smolvlm":  # whose run draws none
        assert any((t.response == 73).any() for batch in rollouts(tmp_path / "run").values() for t in batch)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("see-qwen3", ["model.freeze=[]", "algorithm={name: ppo, kl_coef: 0.01}"]),
        ("see-smolvlm", ["algorithm.kl_coef=0.01"]),
        pytest.param("see-qwen2.5", ["model.freeze=[]", "actor.backend=fsdp"], marks=full),
        pytest.param("see-qwen3.5", ["actor.lora.rank=2", "algorithm.kl_coef=0.01"], marks=full),
        pytest.param("see-gemma3", ["actor={backend: fsdp, lora: {rank: 2}}"], marks=full),
        pytest.param("see-onevision", ["actor.backend=fsdp", "run.prompts_per_step=7"], marks=full),
        pytest.param("see-llava-next", ["actor.backend=fsdp", "algorithm.name=ppo"], marks=full),
    ],
)
async def test_a_resume_is_bit_for_bit_even_if_the_store_was_deleted(seeing, tmp_path, name, keys):
    await train(seeing(name, *keys))
    await train(seeing(name, *keys, "run.steps=1", f"run.dir={tmp_path}/in two"))
    shutil.rmtree(tmp_path / "store")
    assert "Warning" not in await train(seeing(name, *keys, f"run.dir={tmp_path}/in two"))
    assert outcome(tmp_path / "in two") == outcome(tmp_path / "run")
    assert max(column(tmp_path / "run", GAP)) < 1e-4


async def test_a_trained_tower_reaches_conversions_and_later_runs_from_its_checkpoint(
    seeing, recipe, model_folder, tmp_path
):
    await train(seeing("see-qwen3", "model.freeze=[]"))
    trained, checkpoint = tower_of(tmp_path / "run/hf"), tmp_path / "run/checkpoints/step_2"
    assert trained != tower_of(model_folder("see-qwen3"))
    to_hugging_face(open_model(checkpoint), tmp_path / "converted", Meter(), verify=True)
    assert stored_tensors(tmp_path / "converted") == stored_tensors(tmp_path / "run/hf")

    await train(recipe(f"model.path={checkpoint}", f"run.dir={tmp_path}/on text"))
    await train(seeing("see-qwen3", f"model.path={checkpoint}", f"run.dir={tmp_path}/frozen"))
    assert tower_of(tmp_path / "on text/hf") == tower_of(tmp_path / "frozen/hf") == trained
    with pytest.raises(InputError, match="vision tower was trained"):
        await train(seeing("see-qwen3", "run.steps=3"))


@pytest.mark.parametrize("name", ["see-qwen3", pytest.param("see-gemma3", marks=full)])
def test_two_towers_under_one_model_path_do_not_share_their_features(seeing, model_folder, tmp_path, name):
    backend = f"actor.backend={'fsdp' if name in vision.WHOLE else 'megatron'}"
    megarl.train(seeing(name, backend, "model.freeze=[]", "run.steps=1").model_dump(mode="json"))
    recipe = {"model": {"path": str(model_folder(name)), "images": True}, "data": {"image_store": str(tmp_path / "s")}}
    recipe |= {"rollout": {"engine": "transformers", "max_response_tokens": 4}, "cluster": {"device": "cpu"}}
    prompt = [{"role": "user", "content": [{"type": "image", "image": vision.picture(0)}]}]
    with megarl.Session(recipe, backend) as session:
        [[answer]] = session.sample([prompt], n=1)

    trained = f"model.megatron_weights={tmp_path}/run/checkpoints/step_1/actor"
    keys = backend, trained, f"reference.path={model_folder(name)}", "algorithm.kl_coef=0.1"
    with megarl.Session(recipe, *keys, f"data.image_store={tmp_path}/empty") as session:
        session.sample([prompt], n=1)
        session.log_probs([megarl.Sample.of(answer)])
        [of_reference] = session.log_probs([megarl.Sample.of(answer)], reference=True)
    np.testing.assert_allclose(of_reference, answer.engine_log_probs, atol=1e-4)


async def test_a_resume_warns_of_another_frozen_tower(seeing, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("see-smolvlm"), tmp_path / "model")
    await train(seeing("see-smolvlm", f"model.path={folder}", "run.steps=1"))
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor * (2 if "vision" in name else 1) for name, tensor in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    assert "a change in model.path's vision tower" in await train(seeing("see-smolvlm", f"model.path={folder}"))


async def test_an_image_is_decoded_and_encoded_once_for_the_engine_and_all_models(seeing, monkeypatch):
    opened, encoded, open_image, encode = [], [], ImageStore.open, ImageEncoder._encode
    monkeypatch.setattr("megarl.trainer.logs.sample_log.save_thumbnails", lambda *_: None)
    monkeypatch.setattr(ImageStore, "open", lambda store, key: opened.append(key) or open_image(store, key))
    monkeypatch.setattr(ImageEncoder, "_encode", lambda own, key, n: encoded.append(key) or encode(own, key, n))
    await train(seeing("see-qwen3", "algorithm={name: ppo, kl_coef: 0.01}", "run.prompts_per_step=7"))
    assert len(opened) == len(encoded) == len(set(encoded)) == 6


@pytest.mark.parametrize(
    ("name", "tower", "freeze", "passes"),
    [
        ("see-gemma3", "SiglipVisionModel", "[vision]", (6, 0)),  # for both steps, and for all three models
        pytest.param("see-llava-next", "CLIPVisionModel", "[vision]", (6, 0), marks=full),
        # In each step: the reference's come from the cache. The critic's values, and two for each model's update.
        ("see-gemma3", "SiglipVisionModel", "[]", (6 + 2 * (6 + 6 + 6), 2 * (6 + 6))),
    ],
)
async def test_a_generic_models_trainer_shares_an_image_among_a_groups_answers(
    seeing, monkeypatch, name, tower, freeze, passes
):
    with_graph, forward = [], getattr(transformers, tower).forward

    def counted(*arguments, **options):
        if not torch.is_inference_mode_enabled():  # which the engine has
            with_graph.append(torch.is_grad_enabled())
        return forward(*arguments, **options)

    monkeypatch.setattr(getattr(transformers, tower), "forward", counted)
    keys = "algorithm={name: ppo, kl_coef: 0.01, kl_in: loss}", "run={steps: 2, prompts_per_step: 7}"
    await train(seeing(name, "actor.backend=fsdp", f"model.freeze={freeze}", "rollout.samples_per_prompt=5", *keys))
    assert (with_graph.count(False), with_graph.count(True)) == passes


@full
def test_glm_4v_on_text_alone_computes_and_exports_what_the_whole_model_does(model_folder, tmp_path):
    recipe = {"model": {"path": str(model_folder("see-glm4v"))}, "actor": {"backend": "fsdp"}}
    tokens = torch.arange(3, 40)
    with megarl.Session(
        recipe, "rollout={engine: transformers, max_response_tokens: 40}", "cluster.device=cpu"
    ) as session:
        [found] = session.log_probs([megarl.Sample(tokens[:1].tolist(), tokens[1:].tolist())])
        session.export(tmp_path / "hf")
    logits = reference.load(model_folder("see-glm4v"))(input_ids=tokens[None]).logits[0, :-1].detach()
    np.testing.assert_allclose(found, logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0], atol=1e-4)
    assert stored_tensors(tmp_path / "hf") == stored_tensors(model_folder("see-glm4v"))


async def test_saved_rollouts_replay_with_their_own_images(seeing, recipe, model_folder, tmp_path):
    await train(seeing("see-qwen2.5", "run.save_rollouts=true"))
    for gone in (*tmp_path.glob("*.png"), tmp_path / "pictures.jsonl"):
        gone.unlink()
    keys = f"model.path={model_folder('see-qwen2.5')}", f"run={{dir: {tmp_path}/again, replay: {tmp_path}/run}}"
    with pytest.raises(InputError, match=r"has images; replay it with model\.images=true"):
        await train(recipe(*keys))
    await train(recipe(*keys, "model.images=true", f"data={{image_store: {tmp_path}/empty, max_prompt_tokens: 160}}"))
    assert column(tmp_path / "again", "actor/grad_norm") == pytest.approx(
        column(tmp_path / "run", "actor/grad_norm"), rel=1e-3
    )


async def test_the_loss_of_sft_is_transformers_own(seeing, model_folder, tmp_path):
    folder, pictures = model_folder("see-qwen3"), [vision.picture(7, 90, 50), vision.picture(8)]
    turns = [("user", [{"type": "image"}, {"type": "text", "text": "what?"}]), ("assistant", "blocks")] * 2
    messages = [{"role": role, "content": content} for role, content in turns]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"sft{number}.png")
    rows = write_jsonl(tmp_path / "sft.jsonl", [{"messages": messages, "images": ["sft0.png", "sft1.png"]}])
    await train(
        seeing("see-qwen3", f"data.train={rows}", "run={steps: 1, prompts_per_step: 1}", command="sft"), command="sft"
    )

    processor = vision.own_processor(folder)
    text = processor.apply_chat_template(messages)
    inputs = processor(images=pictures, text=text, return_tensors="pt", add_special_tokens=False)
    tokens, answer = inputs["input_ids"][0].tolist(), processor.tokenizer.encode("blocks</s>", add_special_tokens=False)
    labels = inputs["input_ids"] * 0 - 100
    for start in (start for start in range(len(tokens)) if tokens[start : start + len(answer)] == answer):
        labels[0, start : start + len(answer)] = inputs["input_ids"][0, start : start + len(answer)]
    expected = reference.load(folder)(**inputs, labels=labels).loss.item()
    assert column(tmp_path / "run", "train/loss") == [pytest.approx(expected, rel=1e-5)]


async def test_dpo_and_distillation_take_images(seeing, model_folder, tmp_path):
    pairs = [{"prompt": "what?", "image": f"{n}.png", "chosen": "ab"[n], "rejected": "ba"[n]} for n in range(2)]
    keys = f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', pairs)}", "run={steps: 12, prompts_per_step: 2}"
    await train(seeing("see-qwen3", *keys, "actor.optimizer.lr=2e-3", command="dpo"), command="dpo")
    assert column(tmp_path / "run", "train/loss")[-1] < 0.5  # the texts alone allow no less than 0.69

    keys = (
        f"teacher.path={model_folder('see-qwen3.5')}",
        "algorithm.name=distill",
        "reward.function=null",
        f"run.dir={tmp_path}/student",
    )
    await train(seeing("see-qwen3", *keys))
    assert min(column(tmp_path / "student", "actor/teacher_kl")) > 0


ENVIRONMENT = """
import numpy as np
from PIL import Image
from megarl.agents import Reply

def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(20, 30, 3), dtype=np.uint8))

class Show:
    def reset(self, seed):
        self.seed = seed
        return [picture(seed), "what?"]

    def step(self, action):
        return Reply("and this?", reward=len(action) / 10, images=[picture(self.seed + len(action))])
"""


async def test_an_environments_pictures_are_read_shown_in_the_report_and_then_deleted(recipe, model_folder, tmp_path):
    (tmp_path / "show.py").write_text(ENVIRONMENT)
    keys = [
        f"model={{path: {model_folder('see-qwen3.5')}, images: true}}",
        f"agent={{env: {tmp_path}/show.py:Show, max_turns: 2}}",
    ]
    keys += [f"data={{train: 'seeds://9', image_store: {tmp_path}/store, max_prompt_tokens: 64}}"]
    await train(
        recipe(
            *keys,
            "reward.function=null",
            "agent.max_turn_tokens=4",
            "rollout.max_response_tokens=80",
            "algorithm.entropy_coef=0.01",
        )
    )
    assert max(column(tmp_path / "run", GAP)) < 1e-4
    samples = read_jsonl(tmp_path / "run/samples/train_2.jsonl")
    assert {len(sample["images"]) for sample in samples} == {2}
    report = (tmp_path / "run/report.html").read_text()
    assert all(f'"{name}":"/9j/' in report for sample in samples for name in sample["images"])
    assert not list((tmp_path / "store").glob("episodes/*"))


def test_a_session_and_python_rows_take_pillow_images(model_folder, tmp_path):
    recipe = {"model": {"path": str(model_folder("see-smolvlm"))}, "data": {"image_store": str(tmp_path / "store")}}
    recipe |= {"rollout": {"engine": "transformers", "max_response_tokens": 4}, "cluster": {"device": "cpu"}}
    pictures, run = (
        [vision.picture(0), vision.picture(1)],
        {"dir": str(tmp_path / "run"), "steps": 1, "prompts_per_step": 2},
    )
    rows = [{"prompt": "what?", "image": picture} for picture in pictures]
    megarl.train(recipe | {"run": run}, train=rows, reward=lambda solution_str: len(solution_str))
    assert len({tuple(sample["images"]) for sample in read_jsonl(tmp_path / "run/samples/train_1.jsonl")}) == 2

    with megarl.Session(recipe, "model.images=true") as session:
        prompts = [[{"role": "user", "content": [{"type": "image", "image": picture}]}] for picture in pictures]
        (first,), (second,) = session.sample(prompts, n=1)
        same_answer = [megarl.Sample(answer.prompt.tokens, first.response) for answer in (first, second)]
        ours, with_the_other = session.log_probs(same_answer)
        np.testing.assert_allclose(ours, first.engine_log_probs, atol=1e-4)
        assert np.abs(ours - with_the_other).max() > 1e-3
        with pytest.raises(InputError, match="its mask trains an image's tokens"):
            session.log_probs([megarl.Sample([1], first.prompt.tokens)])


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("qwen3", [], r"line 1: there is an image, and the run takes none"),
        ("qwen3", ["model.images=true"], "its config.json has no vision tower"),
        ("see-qwen3", ["model.images=false"], "set model.images=true"),
        ("see-gemma3", [], "not for `gemma3`; set actor.backend=fsdp"),
        (
            "see-smolvlm",
            ["rollout.engine=sglang"],
            "sglang is not offered for images with `idefics3`; use transformers",
        ),
        ("see-qwen3", ["rollout.engine=vllm"], "use sglang or transformers"),
        ("see-qwen3", ["model.freeze=[]", "actor.lora.rank=2"], "trains only its adapter"),
        ("see-qwen3", ["actor.parallel.pp=4", "cluster.devices_per_node=4"], "go into the first 2"),
        ("see-qwen3", ["model.image_processor_args.max_pixel=9"], "did you mean max_pixels"),
        ("see-qwen3", ["data={max_prompt_tokens: 40, overlong_prompts: refuse}"], "over data.max_prompt_tokens=40"),
        ("see-qwen3", ["reference.path=SMOL", "algorithm.kl_coef=0.1"], "must have model.path's vocabulary"),
    ],
)
def test_what_cannot_work_with_images_is_refused(seeing, model_folder, name, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(seeing(name, *(key.replace("SMOL", str(model_folder("see-smolvlm"))) for key in keys)), print)


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"image": "0.png"}, ["data.image_column=imgae", "model.images=true"], "imgae is no column.*image"),
        ({"file_name": "0.png"}, [], "the column 'file_name' suggests that the data has images"),
        ({"question": "<image>what?"}, [], "the column 'question' suggests"),
    ],
)
def test_images_that_would_be_overlooked_are_refused(seeing, tmp_path, row, keys, message):
    rows = write_jsonl(tmp_path / "other.jsonl", [{"question": "what?", "answer": "1"} | row] * 8)
    with pytest.raises(InputError, match=message):
        prepare(seeing("see-qwen3", f"data.train={rows}", "data.val=null", *keys), print)


def test_a_preview_shows_each_image_with_its_tokens(seeing, tmp_path):
    from megarl.trainer.preview import preview

    report = json.loads(json.dumps(preview(seeing("see-qwen3"), False, 7, None, False)))
    one, none, two = (report["rows"][number] for number in (0, 5, 6))
    (image,) = one["images"]
    assert (image["file"], image["width"], image["tokens"]) == (str(tmp_path / "0.png"), 60, 9)
    assert image["mark"] in one["prompt"] and image["thumbnail"].startswith("data:image/jpeg")
    assert none["images"] == [] and [image["width"] for image in two["images"]] == [140, 60]

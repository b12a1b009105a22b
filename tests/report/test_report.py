"""The report, in real Chromium."""

import json

import pytest
from typer.testing import CliRunner

from megarl.cli.app import app
from megarl.errors import InputError
from megarl.report.page import MAX_SAMPLE_BYTES, write_report
from megarl.report.trouble import find_trouble

from rigs import write_jsonl

ATTACK = '</script><script>document.title = "taken"</script><img src=x onerror="document.title = 1"><!-- $data \ud83d'
HEALTHY = {
    "critic/score/mean": 0.5,
    "response_length/mean": 20,
    "response_length/clip_ratio": 0.1,
    "reward/uniform_group_ratio": 0.3,
    "reward/failed": 0,
    "actor/entropy": 0.9,
    "actor/kl": 0.01,
    "actor/grad_norm": None,
    "training/rollout_log_probs_diff_mean": 1e-5,
    "timing_s/step": 10,
    "timing_s/gen": 6,
    "timing_s/update_actor": 3,
}


def sample(response, reward, **more):
    return {
        "prompt": "1 + 1?",
        "response": response,
        "reward": reward,
        "finish": "stop",
        "data_source": "a",
        "group": 0,
    } | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "<b>run"
    (folder / "samples").mkdir(parents=True)
    rows = [{"step": 0, "val-core/<i>x/reward/mean@1": 0.25}]
    rows += [HEALTHY | {"step": step, "critic/score/mean": step / 4, "reward/failed": step == 3} for step in (1, 2, 3)]
    with write_jsonl(folder / "metrics.jsonl", rows).open("a") as file:
        file.write('{"step": 4, "critic/sc')  # as a kill leaves it
    asking = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    talk = [
        {"role": "user", "content": "Add"},
        asking,
        {"role": "tool", "content": "two"},
        {"role": "assistant", "content": "2"},
    ]
    write_jsonl(folder / "samples/train_1.jsonl", [sample("early", 0)])
    latest = [
        sample(ATTACK, 0.0),
        sample("2", 1.0, messages=talk),
        sample("half", 0.5),
        sample("", None, failure="it raised"),
    ]
    write_jsonl(folder / "samples/train_3.jsonl", latest)
    (folder / "config.yaml").write_text("run: {dir: <u>}")
    return folder


@pytest.fixture(scope="module")
async def page(folder, program):
    from playwright.async_api import async_playwright

    assert "could not be scored: 1" in CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False).stdout
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(
            executable_path=program("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, seen = await browser.new_page(), []
        for event in ("pageerror", "console", "request"):
            page.on(event, lambda payload: seen.append(getattr(payload, "url", payload)))
        await page.goto(url := (folder / "report.html").as_uri())
        yield page
        await browser.close()
    assert seen == [url]  # it needs no other file, and raises no error


async def texts(page, selector):
    return await page.locator(selector).all_text_contents()


@pytest.mark.slow
async def test_it_draws_the_metrics_and_where_the_time_went(page):
    titles = [title.partition(",")[0].removesuffix("step 3") for title in await texts(page, "figcaption")]
    assert titles == [
        "Reward",
        "Response length",
        "Entropy",
        "KL to the reference",
        "Engine-trainer gap",
        "Where the time went",
    ]
    reward = page.locator("figure").first
    dots = [await circle.bounding_box() for circle in (await reward.locator("circle").all())[1:]]
    assert dots[0]["x"] < dots[1]["x"] < dots[2]["x"] and dots[0]["y"] - dots[1]["y"] == pytest.approx(
        dots[1]["y"] - dots[2]["y"], abs=0.1
    )
    assert dots[0]["y"] > dots[1]["y"] and await texts(reward, ".legend span") == [
        "training 0.75",
        "val <i>x 0.25 (step 0)",
    ]
    await page.mouse.move(dots[0]["x"], dots[0]["y"])
    assert (await texts(reward, ".legend span"))[0] == "training 0.25"
    assert await texts(page.locator("figure").last, ".legend span") == ["generating 6", "actor 3", "other 1"]
    assert await texts(page, ".warning strong") == ["Scoring failed"]


@pytest.mark.slow
async def test_a_runs_text_stays_text(page):
    assert await page.title() == "<b>run · megarl" and await page.locator("img, u, h1 b, .legend i i").count() == 0
    assert (await texts(page, ".sample[open] .model pre"))[0].startswith(ATTACK[:-1])
    assert await page.locator("script").count() == 2 and await texts(page, "#recipe") == ["run: {dir: <u>}"]


@pytest.mark.slow
async def test_the_browser_filters_by_reward_text_and_step_and_shows_turns(page):
    assert await texts(page, ".sample b") == ["0", "1", "0.5", "failed"]
    await page.fill("#lowest", "0.5")
    await page.select_option("#order", label="worst first")
    assert await texts(page, ".sample b") == ["0.5", "1"]
    await page.fill("#search", "TWO")
    assert await texts(page, ".turn .role") == ["user", "assistant", "tool", "assistant"]
    assert await page.locator(".call").is_visible() and await texts(page, ".call") == ['add({"a": 1})']
    for field in ("#lowest", "#search"):
        await page.fill(field, "")
    await page.select_option("#step", label="train 1")
    assert await texts(page, ".model pre") == ["early"]


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({}, None),
        ({"reward/uniform_group_ratio": 0.9}, "Most groups teach nothing"),
        ({"reward/uniform_group_ratio": 0.9, "critic/vf_loss": 1}, None),
        ({"response_length/clip_ratio": 0.5}, "Answers are cut off"),
        ({"actor/entropy": 0.05}, "Entropy has collapsed"),
        ({"training/rollout_log_probs_diff_mean": 0.2}, "Engine and trainer disagree"),
        ({"val-aux/a/failed": 2}, "Scoring failed"),
        ({"critic/skipped_updates": 1}, "Updates were skipped"),
    ],
)
def test_each_kind_of_trouble_is_named_alone(changes, title):
    rows = [HEALTHY] * 10 + [HEALTHY | changes] * 5
    series = {name: {step: row[name] for step, row in enumerate(rows) if name in row} for name in rows[-1]}
    assert [trouble.title for trouble in find_trouble(series)] == [title] * bool(title)


def test_a_long_run_gives_a_page_of_bounded_size_with_its_first_and_last_steps(tmp_path):
    with pytest.raises(InputError, match="no run to report on"):
        write_report(tmp_path)
    (tmp_path / "samples").mkdir()
    write_jsonl(tmp_path / "metrics.jsonl", [HEALTHY | {"step": 1}])
    for step in range(1, 51):
        write_jsonl(tmp_path / f"samples/train_{step}.jsonl", [sample("x" * 30_000, 1)] * 30)
    text = write_report(tmp_path)[0].read_text()
    samples = json.loads(text.partition('id="data">')[2].partition("</script>")[0])["samples"]
    assert len(text) < 1.01 * MAX_SAMPLE_BYTES and (len(samples), samples[0]["step"], samples[-1]["step"]) == (
        40,
        1,
        50,
    )
    assert "[10000 characters left out]" in text

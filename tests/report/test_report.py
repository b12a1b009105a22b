"""The report, in real Chromium."""

import contextlib
import fcntl
import io
import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from megarl.cli.app import app
from megarl.errors import InputError
from megarl.report.page import MAX_SAMPLE_BYTES, write_report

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
async def browser(program):
    from playwright.async_api import async_playwright

    async with async_playwright() as driver:
        browser = await driver.chromium.launch(
            executable_path=program("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def opened(browser, file, width=1280):
    page, seen = await browser.new_page(viewport={"width": width, "height": 900}), []
    for event in ("pageerror", "console", "request"):
        page.on(event, lambda payload: seen.append(getattr(payload, "url", payload)))
    await page.clock.install()
    await page.goto(url := file.as_uri())
    yield page
    await page.close()
    assert set(seen) == {url}  # it needs no other file, and raises no error


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
async def page(folder, browser):
    assert "could not be scored: 1" in report(folder)
    async with opened(browser, folder / "report.html") as page:
        yield page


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


MARK = "<image:64x32_" + "ab" * 11 + ">"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Three runs in folders of the same name. The n-th takes n times as long for a step."""
    root = tmp_path_factory.mktemp("sweep")
    for number in (1, 2, 3):
        (folder := root / f"try{number}/run").joinpath("samples/images").mkdir(parents=True)
        rows = [
            HEALTHY | {"step": step, "timing_s/step": 10 * number, "reward/<s>style/mean": step * number}
            for step in (1, 2, 3)
        ]
        rows[-1] |= {"val-core/a/reward/mean@1": number / 10, "val-core/b/reward/mean@1": 0.5}
        write_jsonl(folder / "metrics.jsonl", rows)
        recipe = {"actor": {"optimizer": {"lr": number}}, "run": {"dir": str(folder), "seed": 0}}
        recipe |= {"algorithm": {"jsd_beta": 0.5}} if number > 1 else {}  # the first is from a release without this key
        recipe["critic"] = {"value_clip": 0.1} if number == 3 else None
        recipe["reward"] = {"kwargs": {"api_key": f"Zqsecret{number}word", "tag": ATTACK[:-1] * (number == 2)}}
        (folder / "config.yaml").write_text(json.dumps(recipe))
        row = {"prompt": f"{MARK}How many?", "ground_truth": ATTACK, "extra_info": {"key": "Zqsecret3word"}}
        answers = [
            sample(f"{ATTACK}{reward}", reward, advantage=reward - 0.5, reward_parts={"<s>style": number}, **row)
            for reward in (0, 1)
        ]
        write_jsonl(folder / "samples/train_3.jsonl", [*answers, sample("other", 1, group=1)])
        for step in (0, 3):
            answers = [sample(f"{prompt} at {step}", step, prompt=prompt, group=i) for i, prompt in enumerate("pq")]
            write_jsonl(folder / f"samples/val_{step}.jsonl", answers)
        Image.new("RGB", (64, 32), "red").save(jpeg := io.BytesIO(), "JPEG")
        (folder / f"samples/images/{MARK[7:-1]}.jpg").write_bytes(jpeg.getvalue())
    printed = report(*sorted(root.glob("*/run")), "--output", root / "pages/all.html")
    assert "actor.optimizer.lr: 1 in try1/run, 2 in try2/run, 3 in try3/run" in printed
    assert "Zqsecret" not in printed + (root / "pages/all.html").read_text()
    return root / "pages/all.html"


async def fits_the_window(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
async def test_runs_are_overlaid_against_steps_and_time_with_the_keys_that_differ(browser, sweep, width):
    async with opened(browser, sweep, width) as page:
        assert await texts(page, "#differences td:first-child") == ["actor.optimizer.lr", "critic", "reward.kwargs.tag"]
        assert (await texts(page, "#differences td"))[1:4] == ["1", "2", "3"]

        def chart(title):
            return page.locator("figure", has=page.get_by_role("img", name=title, exact=True))

        assert await texts(chart("Reward: val a"), ".legend span") == ["try1/run 0.1", "try2/run 0.2", "try3/run 0.3"]
        style = chart("Parts of the reward: <s>style")

        async def lengths():
            return [await path.evaluate("path => path.getBBox().width") for path in await style.locator("path").all()]

        assert len(set(await lengths())) == 1
        await page.select_option("#axis", "time")
        slowest, middle, fastest = await lengths()
        assert (middle / fastest, slowest / fastest) == pytest.approx((2, 3), rel=0.01)
        assert (await texts(style, ".legend span"))[0] == "try1/run 3 (30 s)"
        assert await page.title() == "3 runs · megarl" and await fits_the_window(page)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
async def test_a_groups_answers_stand_side_by_side_and_a_prompt_is_followed_across_steps(browser, sweep, width):
    async with opened(browser, sweep, width) as page:
        await page.select_option("#run", label="try2/run")
        await page.select_option("#view", "groups")
        assert await page.locator(".group").count() == 2
        assert await texts(page, ".answer header") == ["0advantage -0.5 · stop", "1advantage +0.5 · stop"]
        assert await texts(page, ".answer .fact pre") == ["<s>style 2"] * 2
        worse, better = [await page.locator(f".answer.{kind}").bounding_box() for kind in ("worse", "better")]
        assert (worse["y"] == better["y"]) == (width > 600) and await fits_the_window(page)
        assert (await texts(page, ".group .fact pre"))[0].startswith(ATTACK[:-1])
        assert await page.locator("#samples img").evaluate("image => image.naturalWidth") == 64  # once for its group
        assert await page.locator("s").count() == 0 and await page.title() == "3 runs · megarl"

        await page.select_option("#view", "across")
        assert await texts(page, ".group .model pre") == ["p at 0", "p at 3"]
        await page.locator(".group summary").last.click()
        await page.get_by_text("q at 3").wait_for()


@pytest.mark.slow
async def test_a_running_jobs_page_reloads_until_its_reader_chooses_something(browser, tmp_path):
    def write(steps):
        return write_report(tmp_path, [HEALTHY | {"step": step + 1} for step in range(steps)], running=True)[0]

    async with opened(browser, write(1)) as page:
        write(2)
        await page.clock.fast_forward(31_000)
        await page.get_by_text("2 step(s)").wait_for()
        await page.select_option("#axis", "time")
        assert not await page.is_checked("#reload")


@pytest.mark.slow
async def test_a_long_curve_keeps_a_single_spike(browser, tmp_path):
    rows = [{"step": step, "actor/grad_norm": 80 if step == 7777 else 1} for step in range(20_000)]
    async with opened(browser, write_report(tmp_path, rows)[0]) as page:
        path = page.locator("path")
        assert await path.evaluate("path => path.getBBox().height") > 100
        assert (await path.get_attribute("d")).count("L") < 2000


def test_a_report_that_would_mislead_or_destroy_a_file_is_refused(folder, tmp_path):
    for arguments, message in {
        (folder, folder / "samples/.."): "is given twice",
        (folder, tmp_path, "--output", tmp_path / "a.html"): "has no metrics.jsonl",
        (tmp_path / "mistyped",): "mistyped is not a folder",
        (folder, "--output", tmp_path): "is a folder",
        (folder, "--output", folder / "metrics.jsonl"): "would replace a file that is no HTML page",
    }.items():
        with pytest.raises(InputError, match=message):
            report(*arguments)


def test_a_comparison_names_a_run_whose_recipe_is_unknown(folder, tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [HEALTHY | {"step": 1}])
    printed = report(folder, tmp_path, "--output", tmp_path / "a.html")
    assert f"missing or unreadable in {tmp_path.name}" in printed and "config.yaml" not in report(tmp_path)


def test_a_report_on_a_job_that_is_going_keeps_reloading_and_does_not_judge_its_first_step(tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [HEALTHY | {"step": 1, "response_length/clip_ratio": 0.9}])

    def reloads(name):
        return '"running_at":null' not in (tmp_path / name).read_text()

    with (tmp_path / ".megarl.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "cut off" not in report(tmp_path) + report(tmp_path, "--output", tmp_path / "copy.html")
        assert reloads("report.html") and not reloads("copy.html")
    assert "cut off" in report(tmp_path) and not reloads("report.html")


def test_a_key_with_a_dot_in_its_name_is_compared_too(tmp_path):
    for number in (1, 2):
        (folder := tmp_path / str(number)).mkdir()
        write_jsonl(folder / "metrics.jsonl", [HEALTHY | {"step": 1}])
        (folder / "config.yaml").write_text(json.dumps({"reward": {"kwargs": {"v1.5": number}}}))
    assert "reward.kwargs.v1.5: 1 in 1, 2 in 2" in report(
        tmp_path / "1", tmp_path / "2", "--output", tmp_path / "a.html"
    )

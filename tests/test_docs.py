"""The manual points only at what exists."""

import re
from pathlib import Path

import pytest

from promises import promised

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_source_path_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    for path in re.findall(r"`(?:python )?([a-z_]+/[a-z_/]+\.py)\b", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "megarl" / path).exists(), path


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_metric_is_explained():
    def spelt_out(name):
        if not (braces := re.search(r"\{(.*?)\}", name)):
            return [name]
        return [full for part in braces[1].split(",") for full in spelt_out(name.replace(braces[0], part, 1))]

    texts = re.findall(r"`([^`\s]+)`", "".join(page.read_text() for page in PAGES))
    explained = {name for text in texts for name in spelt_out(text)}
    by_pattern = ("val-core/SOURCE/", "val-aux/SOURCE/", "reward/turn_reward/", "reward/rule/")
    assert [name for name in promised("metrics") if name not in explained and not name.startswith(by_pattern)] == []

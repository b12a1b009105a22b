"""Writing a report's page. A run's text reaches it only as JSON, which its script never treats as markup."""

import base64
import hashlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from megarl.config import secrets
from megarl.errors import InputError
from megarl.report.files import is_running, metric_lines, number
from megarl.report.history import Series
from megarl.report.recipes import ShownRecipe, differences, read_recipe
from megarl.report.samples import shown_images, shown_samples
from megarl.report.trouble import Trouble, find_trouble
from megarl.weights.files.durable import replace_text

REPORT = "report.html"
MAX_SAMPLE_BYTES = MAX_IMAGE_BYTES = 16 << 20  # of a page, whose runs share them
MAX_RUNS = 32
_ASSETS = Path(__file__).parent
_SCRIPTS = ("elements", "charts", "samples", "page")
_SHOWN = re.compile(
    r"critic/score/mean|response_length/(mean|max)|(timing_s|train|val)/.*|reward/.*/mean|val-(core|aux)/.*/mean@\d+"
    r"|.*/(entropy|kl|teacher_kl|grad_norm|vf_loss)|.*log_probs_diff.*",
    re.DOTALL,
)


class Comparison(NamedTuple):
    trouble: dict[str, list[Trouble]]  # by the run's name, in the order of the folders
    differences: dict[str, list[str]]  # by recipe key, each run's value


class _Run(NamedTuple):
    name: str
    folder: Path
    series: Series
    recipe: ShownRecipe
    trouble: list[Trouble]


def write_report(
    folder: Path, rows: Iterable[dict[str, Any]] | None = None, running: bool = False
) -> tuple[Path, list[Trouble]]:
    """Write `report.html` in a run's folder, and return its path and the trouble found in the metrics.

    `rows`, which may be empty, are used in place of those in `metrics.jsonl`. The page of a `running` job reloads
    itself. Raises InputError or OSError.
    """
    run = _read_run(folder.resolve().name, folder, rows, running)
    _write_page(folder / REPORT, [run], {}, running)
    return folder / REPORT, run.trouble


def write_comparison(folders: Sequence[Path], file: Path) -> Comparison:
    """Write one page on one or more runs to `file`. Raises InputError or OSError."""
    paths = [folder.resolve() for folder in folders]
    if len(paths) > MAX_RUNS:
        raise InputError(f"a report compares at most {MAX_RUNS} runs, and {len(paths)} were given")
    if absent := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"{absent[0]} is not a folder, so there is no run to report on")
    if twice := [folder for folder, path in zip(folders, paths, strict=True) if paths.count(path) > 1]:
        raise InputError(f"{twice[0]} is given twice")
    root = os.path.commonpath([path.parent for path in paths])
    running = {path for path in paths if is_running(path)}
    runs = [
        _read_run(str(path.relative_to(root)), folder, running=path in running)
        for path, folder in zip(paths, folders, strict=True)
    ]
    differing = differences([run.recipe for run in runs])
    is_refreshed = file.resolve() == paths[0] / REPORT and paths[0] in running
    _write_page(file, runs, differing, running=is_refreshed)
    return Comparison({run.name: run.trouble for run in runs}, differing)


def _read_run(name: str, folder: Path, rows: Iterable[dict[str, Any]] | None = None, running: bool = False) -> _Run:
    series = _series((row for row, _ in metric_lines(folder) if row) if rows is None else rows)
    if not series and rows is None:
        raise InputError(f"{folder} has no metrics.jsonl with a step in it, so there is no run to report on")
    return _Run(name, folder, series, read_recipe(folder / "config.yaml"), find_trouble(series, running))


def _series(rows: Iterable[dict[str, Any]]) -> Series:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for step, row in sorted({row.pop("step"): row for row in rows}.items()):
        for name, value in row.items():
            if number(value) is not None:
                series[name][step] = value
    return dict(series)


def _write_page(file: Path, runs: Sequence[_Run], differing: dict[str, list[str]], running: bool) -> None:
    first, *others = (_run_data(run, len(runs)) for run in runs)
    data = first | {
        "others": others,
        "differences": list(differing.items()),
        "running_at": time.time() if running else None,
    }
    script = '"use strict";\n' + "\n".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style, page = ((_ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("css", "html"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    embedded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    replace_text(file, Template(page).substitute(script=script, style=style, digest=digest, data=embedded))


def _run_data(run: _Run, runs: int) -> dict[str, Any]:
    """Return what the page shows of one run. It must be made after all recipes were read, which name the secrets."""
    samples = shown_samples(run.folder, MAX_SAMPLE_BYTES // runs)
    return {
        "name": secrets.hide(run.name),
        "series": {
            secrets.hide_in_name(name): [(step, float(f"{value:.6g}")) for step, value in values.items()]
            for name, values in run.series.items()
            if _SHOWN.fullmatch(name)
        },
        "trouble": [secrets.hidden_everywhere(problem._asdict()) for problem in run.trouble],
        "samples": samples,
        "images": shown_images(run.folder, samples, MAX_IMAGE_BYTES // runs),
        "recipe": secrets.hide(run.recipe.text),
    }

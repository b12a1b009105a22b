"""`megarl report`: writing an HTML page on one run or several, and printing what stands out."""

from collections.abc import Sequence
from pathlib import Path

from megarl.cli.terminal import printable
from megarl.errors import InputError
from megarl.report.page import REPORT, write_comparison


def report_on(folders: Sequence[Path], output: Path | None) -> None:
    """Write a page on some runs, and print their warnings and the keys in which their recipes differ."""
    several = len(folders) > 1
    file = output or (Path("comparison.html") if several else folders[0] / REPORT)
    if file.is_dir():
        raise InputError(f"--output {file} is a folder; give the name of a file")
    if file.exists() and file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {file} would replace a file that is no HTML page; choose another name")
    try:
        if output:
            file.parent.mkdir(parents=True, exist_ok=True)
        trouble, differences = write_comparison(folders, file)
    except OSError as error:
        raise InputError(f"cannot report on {', '.join(map(str, folders))}: {error}") from None
    lines = [f"{name}: {problem}" if several else str(problem) for name in trouble for problem in trouble[name]]
    for key, values in differences.items():
        lines.append(f"{key}: " + ", ".join(f"{value} in {name}" for name, value in zip(trouble, values, strict=True)))
    print(printable("\n".join([*lines, f"Wrote {file}"])))

"""Lists the lines of megarl that no recorded test reached: first those that only a GPU can, and then the others.

    python tests/gpu/unreached.py FOLDER

FOLDER is the REACHED_LINES of the test runs. `gpu_only.toml` says in which functions such lines need a GPU, and why.
"""

import ast
import sys
import tomllib
from pathlib import Path

from reached_lines import Marker, key_of

ROOT = Path(__file__).resolve().parents[2]


def unreached(file, folder):
    """How many places of the file are marked, and the line and scope of each that did not run."""
    source = file.read_bytes()
    (marker := Marker(key_of(source))).visit(ast.parse(source))
    stored = folder / f"{key_of(source)}.flags"
    flags = stored.read_bytes() if stored.exists() else bytes(len(marker.marked))
    missed = {(node.lineno, scope) for flag, (scope, node) in zip(flags, marker.marked, strict=False) if not flag}
    return len({node.lineno for _, node in marker.marked}), sorted(missed)


def covers(entry, function, code):
    file, scope, *text = entry.split("::")
    return f"{file}::{scope}" == function and "".join(text) in code


def main(folder):
    listed = tomllib.loads(Path(__file__).with_name("gpu_only.toml").read_text())
    reasons = {place: reason for reason, places in listed.items() for place in places}
    by_reason, others, seen, total = {reason: [] for reason in listed}, [], set(), 0
    for file in sorted(ROOT.glob("megarl/**/*.py")):
        lines, missed = unreached(file, folder)
        total, name, text = total + lines, file.relative_to(ROOT), file.read_text().splitlines()
        for line, scope in missed:
            code = text[line - 1].strip()
            place = next((place for place in reasons if covers(place, f"{name}::{scope}", code)), None)
            seen.add(place)
            (by_reason[reasons[place]] if place else others).append(f"  {name}:{line} ({scope}): {code}")
    for reason, lines in by_reason.items():
        print(f"Only a GPU reaches {reason}:", *lines, sep="\n")
    print("Other lines that were not reached, of which `make test-full` reaches many:", *others, sep="\n")
    print(
        f"Of {total} lines, {sum(map(len, by_reason.values()))} need a GPU, and {len(others)} others were not reached."
    )
    if stale := reasons.keys() - seen:
        sys.exit(f"gpu_only.toml lists places that are gone, or that now run in full: {', '.join(sorted(stale))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

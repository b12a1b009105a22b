from pathlib import Path

PROMISED = Path(__file__).parents[1] / "promised"


def promised(name):
    return (PROMISED / f"{name}.txt").read_text().splitlines()


def assert_as_promised(name, found):
    """A line may be added to the file. One that a release has had is never changed or removed."""
    broken, new = sorted(set(promised(name)) - set(found)), sorted(set(found) - set(promised(name)))
    assert not broken, f"users rely on {broken}"
    assert not new, f"if these are meant to stay, add them to {PROMISED}/{name}.txt and the manual:\n" + "\n".join(new)

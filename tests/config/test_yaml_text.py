"""YAML's scalars mean what people who type a recipe expect."""

import pytest
import yaml

from megarl.config import yaml_text

SCALARS = {"1e-6": 1e-6, "007": 7, "08": 8, "10_000": 10_000, "0x1F": 31, ".5": 0.5, "~": None, "True": True}
TEXTS = ["no", "yes", "off", "12:30", "2024-01-01", "=", "3,5", "1.2.3"]


def test_scalars_have_the_types_of_yaml_1_2():
    assert repr({text: yaml_text.parse(text) for text in SCALARS}) == repr(SCALARS)
    assert [yaml_text.parse(text) for text in TEXTS] == TEXTS
    assert yaml_text.parse("[yes, No, off, ON, y]", for_hydra=True) == [True, False, False, True, "y"]


def test_dumped_text_stays_text_in_both_versions_of_yaml():
    texts = [*SCALARS, *TEXTS, "0o17", ".inf"]
    assert yaml_text.parse(dumped := yaml_text.dump(texts)) == yaml.safe_load(dumped) == texts


def test_a_mapping_merges_an_anchor_and_may_override_it():
    assert yaml_text.parse("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a: &a {'x' * 480_000}\nb: [{'*a, ' * 20_000}]", "line 2: with its aliases written out"),
        (f"a: &a [{'x' * 480_000}]\nb: [{'*a, ' * 20}]", "line 2: with its aliases written out"),
        ("```yaml\na: 1\n```", "Markdown code fence"),
        ("a: !!bool maybe", "not of the type"),
    ],
    ids=["long text", "long text in a list", "fence", "tag"],
)
def test_bad_yaml_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        yaml_text.parse(text)

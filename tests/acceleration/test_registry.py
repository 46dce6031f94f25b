"""Method strings, and methods from a user's own code."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vargen import VargenError
from vargen.acceleration import method_names, parse_method, register_rule, registry

DOCS = Path(__file__).parents[2] / "docs"


def values(option):
    if option.limits:
        whole = isinstance(option.limits[0], int)
        return st.integers(*option.limits) if whole else st.floats(*option.limits)
    if option.choices:
        return st.sampled_from(option.choices)
    return st.booleans() if isinstance(option.default, bool) else st.just("C:/Models/b=1.pt")


@given(st.data())
def test_any_valid_options_survive_a_round_trip(data):
    kind = registry.METHODS[data.draw(st.sampled_from(method_names()))]
    optional = {key: values(option) for key, option in kind.options.items()}
    options = data.draw(st.fixed_dictionaries({}, optional=optional))
    pairs = data.draw(st.permutations([f" {k.upper()} = {v} " for k, v in options.items()]))
    method = parse_method(f" {kind.name.upper()} :{','.join(pairs)}")
    assert method.given == options
    assert parse_method(str(method)) == method
    assert parse_method(str(method.pinned("cpu"))).pinned("cuda") == method.pinned("cpu")


@given(st.sampled_from(["", "sjd:", "gsd:epsilon=", "zipar:adaptive=", "exact:window="]), st.text())
def test_any_other_text_gets_a_clear_error(start, text):
    try:
        method = parse_method(start + text)
    except VargenError as error:
        assert len(str(error)) < 500
    else:
        assert parse_method(str(method)) == method


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("mcsjd", "Did you mean 'mc-sjd'"),
        ("zipar:windw=3", "Did you mean 'window'"),
        ("sjd:coupling=gumble", "Did you mean 'gumbel'"),
        ("sjd:window=0", "nearest valid value is 1"),
        ("sjd:window=999", "nearest valid value is 256"),
        ("sjd:window=2.5", "whole number"),
        ("lantern:delta=nan", "from 0.0 to 1.0"),
        ("sjd:window", "sjd:window=VALUE"),
        ("sjd:window=2,window=3", "twice"),
        ("ar:window=2", "ar has no option .window"),
    ],
)
def test_a_mistake_names_the_nearest_valid_choice(text, hint):
    with pytest.raises(VargenError, match=hint):
        parse_method(text)


def test_reports_say_where_lantern_gets_its_drafts():
    assert parse_method("lantern").label == "LANTERN on Jacobi drafts"
    assert parse_method("lantern:draft=small").label == "LANTERN on drafts of small"


def test_the_rule_in_the_docs_runs(monkeypatch, mini):
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "plugins.md").read_text(), re.S)
    exec(next(block for block in blocks if "register_rule" in block), {})

    def steps(method):
        out = mini("fox", method=method, seed=0, num_images_per_prompt=3, output_type="tokens")
        return sum(stats.steps for stats in out.stats)

    assert steps("lenient:factor=20") < steps("lenient:factor=1") == steps("sjd")
    with pytest.raises(VargenError, match="exists already"):
        register_rule("lenient", object)


def test_the_methods_command_lists_every_option(vargen):
    listed = {row["name"]: row for row in map(json.loads, vargen("methods", "--json").lines)}
    assert list(listed) == method_names()
    assert [listed[name]["guarantee"] for name in ("exact", "sjd", "gsd")] == [
        "seed-identical",
        "lossless",
        "lossy",
    ]
    manual = (DOCS / "methods.md").read_text()
    text = "".join(vargen("methods", "-m", one).out for one in ("mini", "var-d16", "mar-base"))
    for row in listed.values():
        assert all(f"`{key}" in manual and key in text for key in (row["name"], *row["options"]))

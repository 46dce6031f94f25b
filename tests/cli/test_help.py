"""What the command line tells a newcomer: its help, the methods, the memory and quotes."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from vargen.cli.app import app
from vargen.cli.generate_help import EXAMPLES, GROUPS, hint_at_quotes
from vargen.cli.options import local_model
from vargen.engine.kv_cache import KVCache

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


def test_the_help_starts_with_examples_and_groups_every_option(vargen):
    text = re.sub(r"\x1b\[[\d;]*m", "", vargen("generate", "--help").out)
    marks = ['generate "red apple"', "--model", "--seed", "--mask", "--top-k", "--device", "--lora"]
    places = [text.index(f" {mark} ", text.index("Options") * (mark[0] == "-")) for mark in marks]
    assert places == sorted(places) and places[0] < text.index("Options")
    command = typer.main.get_command(app).commands["generate"]
    names = {one.name for one in command.params} - {"prompt"}
    assert names <= {name for group in GROUPS.values() for name in group}


def test_the_examples_that_need_no_download_run(vargen):
    drawn = [vargen("generate", *shlex.split(one)).lines for one in EXAMPLES if " -m " not in one]
    assert [len(paths) for paths in drawn] == [1, 8, 1, 1]


def test_methods_starts_with_which_to_pick_and_keeps_to_one_model(vargen):
    mini, mar = vargen("methods"), vargen("methods", "--model", "mar-base")
    assert mini.lines[0].startswith("Which to pick for mini, whose default is exact")
    assert mini.lines[3].split()[-2:] == ["exact", "seed-identical"]
    assert "coupling=" in mini.out and "denoising_steps" not in mini.out
    assert "denoising_steps" in mar.out and "coupling=" not in mar.out
    assert "For other models: code, cspd." in mini.out
    rows = map(json.loads, vargen("methods", "--json", "--model", "mini-lpd").lines)
    assert {row["name"]: [*row["options"]][:1] for row in rows} == {"ar": [], "locality": ["steps"]}
    assert "Did you mean" in vargen("methods", "--model", "janus-pro-1", status=2).err


def test_the_memory_is_that_of_the_weights_and_the_cache(vargen, mini):
    model = mini.model
    memory = json.loads(vargen("models", "mini", "--json").out)["memory_bytes"]
    assert memory["fp32"]["weights"] == sum(4 * x.numel() for _, x in model.core_weights())
    cache = KVCache(mini.loaded_model.backend, 1, 2, 0, model.layout().length).tensor
    assert memory[mini.precision]["cache"] == pytest.approx(cache.nbytes, rel=0.1)
    assert re.search(r"\nint4 +\d+ MB", vargen("models", "mini").out)


def test_the_manual_gives_the_same_memory(vargen):
    rows = re.findall(r"(?m)^\| (`.*`) \|.*\| ([\d.]+(?: to [\d.]+)?) GB", MANUAL.read_text())
    assert len(rows) > 10
    for aliases, listed in rows:
        records = [vargen("models", x, "--json").out for x in re.findall(r"`(\S+)`", aliases)]
        sizes = [sum(json.loads(x)["memory_bytes"]["bf16"].values()) / 1e9 for x in records]
        ends = listed.split(" to ")
        for size, text in ((min(sizes), ends[0]), (max(sizes), ends[-1])):
            assert text == f"{size:.{int('.' in text)}f}", aliases


@pytest.mark.parametrize(
    ("model", "arguments", "hinted"),
    [
        ("mini", "fox on blue", "fox on blue"),
        ("mini", "fox red apples", "red apples"),
        ("mini", "fox rocket", None),
        ("mini", "fox fox", None),
        ("mini", "'red apple' fox", None),
        ("llamagen-b-256", "Golden retriever", "Golden retriever"),
        ("llamagen-b-256", "lion tiger", None),
        ("janus-pro-1b", "a fox in snow", "a fox in snow"),
        ("janus-pro-1b", "'a fox' 'a hen'", None),
    ],
)
def test_words_that_belong_together_get_a_hint_at_quotes(capsys, model, arguments, hinted):
    hint_at_quotes(local_model({"model": model}), shlex.split(arguments))
    assert re.findall('"(.*)"', capsys.readouterr().err) == [hinted] * bool(hinted)


def test_the_hint_changes_nothing_and_comes_before_a_refusal(vargen):
    drawn = vargen("generate", "red", "apple")
    assert len(drawn.lines) == 2 and 'in quotes: "red apple"' in drawn.err
    assert 'in quotes: "fox on blue"' in vargen("generate", "fox", "on", "blue", status=2).err

"""The manual's examples run, and its links lead somewhere."""

import ast
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)
    assert scope["pipe"].model.name == "mini"


def test_generate_examples(vargen):
    for line in blocks("docs/cli.md", "sh")[0].splitlines():
        vargen(*shlex.split(line)[1:])
    assert len(list(Path().rglob("*.png"))) == 10


@pytest.mark.parametrize("page", ["README.md", "docs/methods.md", "docs/mini.md"])
def test_commands_that_draw_with_the_bundled_models(vargen, page):
    commands = [
        shlex.split(line, comments=True)[1:]
        for block in blocks(page, "sh")
        for line in re.findall(r"vargen (?:generate|compare) .*", block)
        if not re.search(r"--model (?!mini)", line)
    ]
    for command in commands:
        vargen(*command)
    assert len(list(Path().glob("*.png"))) == len(commands) > 0


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "vargen").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = re.findall(r"\*\*`(.+?)`\*\*", (ROOT / "docs/troubleshooting.md").read_text())
    parts = [part.strip() for quote in quotes for part in quote.split("...")]
    assert quotes
    assert [part for part in parts if part not in texts] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]

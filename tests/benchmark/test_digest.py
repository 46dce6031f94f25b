"""The digest of a plug-in's code, and a run that meets an edited one."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from bench_kit import TINY, no_figures  # noqa: F401
from evaluation_kit import isolated  # noqa: F401

from vargen.acceleration import load_plugin, parse_method, registry
from vargen.acceleration.registry import METHODS
from vargen.benchmark.digest import method_digest
from vargen.benchmark.run import run_benchmark
from vargen.utils.errors import VargenError

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to compare")
RULE = """
import torch
import my_helper
from vargen.acceleration import RejectionSampling, register_rule
SETTINGS = {"factor": 2}
@torch.no_grad()
def scaled(x):
    return x * SETTINGS["factor"] * my_helper.extra()
class Mine(RejectionSampling):
    def chance(self, trial):
        return scaled(trial.p_draft / trial.q_draft) + 0.0
def unrelated():
    return 1
register_rule("mine", Mine)
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Loads an edited rule, as a new process would."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folders = []

    def forget():
        METHODS.pop("mine", None)
        sys.modules.pop("my_helper", None)

    def load(old="", new=""):
        forget()
        folders.append(folder := tmp_path / f"plug-in{len(folders)}")
        folder.mkdir()
        sys.path.insert(0, str(folder))
        (folder / "my_helper.py").write_text("def extra():\n    return 1.5\n".replace(old, new))
        (folder / "rule.py").write_text(RULE.replace(old, new))
        load_plugin(folder / "rule.py")
        return method_digest(parse_method("mine"))

    yield load
    forget()


def test_the_digest_follows_all_that_a_rule_uses_and_nothing_else(plug_in):
    first = plug_in()
    assert plug_in("import torch", "# a comment\nimport torch") == first
    assert plug_in("    return 1\n", "    return 2\n") == first
    edits = [("+ 0.0", "+ 0.1"), ('": 2', '": 3'), ("x * S", "x + S"), ("1.5", "1.6")]
    assert len({first, *(plug_in(*edit) for edit in edits)}) == 5
    assert [method_digest(parse_method(name)) for name in ("ar", "exact", "gsd")] == [None] * 3


@pytest.mark.parametrize(
    "holder",
    [
        "__import__('argparse').Namespace(factor={})",
        "__import__('fractions').Fraction({}, 7)",
        "torch.nn.PReLU(init={})",
        "torch.nn.Sequential(torch.nn.LeakyReLU({}))",
        "{{(1, {})}}",
    ],
)
def test_the_digest_follows_a_setting_inside_a_librarys_object(plug_in, holder):
    two, again, three = (plug_in('": 2', f'": {holder.format(n)}') for n in (2, 2, 3))
    assert two == again != three


@pytest.mark.parametrize(
    "code",
    [
        "import dataclasses as d\n@d.dataclass(slots=True)\nclass C:\n    x: int\nc = C({})",
        "from pydantic import BaseModel\nclass c(BaseModel):\n    x: int = {}",
        "@torch.jit.script\ndef c(x):\n    return x * {}",
        "def c():\n    pass\nc.x = {}",
        "import functools as f\n@f.singledispatch\ndef c(x): ...\nc.register(int, lambda x: {})",
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_digest_follows_what_has_no_dict_or_bytecode(plug_in, monkeypatch, code):
    def digest(n):
        rule = RULE.replace("import torch", f"import torch\n{code.format(n)}", 1)
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "RULE", rule)
            return plug_in('": 2', '": c')

    assert digest(2) == digest(2) != digest(3)


@pytest.mark.parametrize(
    "code",
    [
        "def k():\n    from .config import K\n    return K",
        "def k():\n    from . import config\n    return config.K",
        "def k():\n    from my_package import config\n    return config.K",
        "from . import config\ndef read(c):\n    return c.K\ndef k():\n    return read(config)",
        "from . import config\ndef k():\n    return getattr(config, 'K')",
        "import typing\nclass C(typing.NamedTuple):\n    def k(s): return 1.5\n"
        "c = C()\ndef k():\n    return c.k()",
        "class C(dict):\n    def k(self):\n        return 1.5\nc = C()\ndef k():\n    return c.k()",
    ],
)
def test_the_digest_follows_late_imports_passed_modules_and_containers(tmp_path, monkeypatch, code):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    rule = RULE.replace("import my_helper", code).replace("my_helper.extra()", "k()")

    def digest(old, new):
        (package := tmp_path / new / "my_package").mkdir(parents=True)
        for name, text in {"__init__": "", "config": "K = 1.5\nUNUSED = 7", "rule": rule}.items():
            (package / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(package.parent)
        try:
            load_plugin("my_package.rule")
            return method_digest(parse_method("mine"))
        finally:
            METHODS.pop("mine", None)
            for name in ("", ".config", ".rule"):
                sys.modules.pop(f"my_package{name}", None)

    assert digest("7", "7") == digest("7", "8") != digest("1.5", "1.6")


def test_the_digest_follows_a_local_drafter(tmp_path):
    method, found = parse_method(f"exact:draft={tmp_path}"), set()
    frozen_embedding = bytes(2**21)
    for weights in (b"before", b"after!"):
        (tmp_path / "model.safetensors").write_bytes(frozen_embedding + weights)
        found.add(method_digest(method))
    assert len(found) == 2


def test_an_edited_rule_is_refused_until_it_is_redrawn(tmp_path, mini, plug_in):
    root, plan, said = tmp_path / "run", replace(TINY, methods=["mine:window=4"]), []
    plug_in()
    old = run_benchmark(mini, plan, root)
    plug_in('": 2', '": 90')
    with pytest.raises(VargenError, match=r"has changed.*--redraw mine.*--fresh"):
        run_benchmark(mini, plan, root)
    new = run_benchmark(mini, replace(plan, redraw=["mine"]), root, notify=said.append)
    assert new["rows"][1]["steps"] < old["rows"][1]["steps"]
    assert "Reused 2 of 4 images" in said[0]
    assert "Reused 2 of 4 images" in (root / "report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a digest holds the bytecode")
def test_a_plug_in_keeps_the_digest_that_released_runs_hold(monkeypatch):
    """Or else those runs would refuse to resume. It holds the names of vargen's builders."""
    monkeypatch.setattr(registry, "METHODS", dict(METHODS))
    monkeypatch.setattr(registry, "PROPOSERS", {})
    held = {
        "lenient": "b27784b2a34aced4",
        "chunks": "5503329ad0e4faec",
        "sjd:draft=copy-above": "b6ef2662f1acdae0",
        "exact:draft=copy-above": "b39640a4c3d180eb",
    }
    for name in ("rule", "schedule", "proposer"):
        runpy.run_path(str(Path(__file__).parents[1] / f"released/2aeb560/examples/{name}.py"))
    assert {method: method_digest(parse_method(method)) for method in held} == held

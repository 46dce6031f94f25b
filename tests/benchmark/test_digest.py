"""The digest of a plug-in's file, and a run that meets an edited one."""

import json
import sys
from dataclasses import replace

import pytest
from bench_kit import TINY, no_figures  # noqa: F401
from evaluation_kit import isolated  # noqa: F401

from vargen.acceleration import load_plugin, parse_method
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


def test_the_digest_follows_a_plug_ins_file(plug_in):
    assert plug_in() == plug_in() != plug_in("+ 0.0", "+ 0.1")
    assert [method_digest(parse_method(name)) for name in ("ar", "exact", "gsd")] == [None] * 3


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


def test_a_run_that_holds_a_digest_of_bytecode_resumes_while_it_draws_the_same(
    tmp_path, mini, plug_in
):
    root, plan = tmp_path / "run", replace(TINY, methods=["mine:window=4"])
    digest = plug_in()
    run_benchmark(mini, plan, root)
    older = (root / "run.json").read_text().replace(digest, "b27784b2a34aced4")
    (root / "run.json").write_text(older)
    assert "Reused 4 of 4" in run_benchmark(mini, plan, root)["notes"][0]
    assert json.loads((root / "run.json").read_text())["rows"][1]["digest"] == digest
    (root / "run.json").write_text(older)
    plug_in('": 2', '": 90')
    with pytest.raises(VargenError, match=r"no longer draws.*--redraw mine"):
        run_benchmark(mini, plan, root)
    assert (root / "run.json").read_text() == older

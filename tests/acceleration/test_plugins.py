"""The examples, the ways to load a plug-in, and the errors that a faulty one gets."""

import subprocess
import sys
from pathlib import Path

import pytest
from step_kit import SHAPE, TapeRecorder
from toy import Toy

from vargen import Scheduler, VargenError, VargenPipeline, VargenWarning
from vargen import acceleration as kit
from vargen.acceleration import plugins, registry
from vargen.acceleration.decoder import PlainDecoder
from vargen.cli.app import main
from vargen.engine.graphs import Execution

EXAMPLES = Path(__file__).parents[2] / "examples"
ENTRY = "from vargen.acceleration import *\nregister_rule('mine', RejectionSampling)\n"


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_tried", set())
    tables = [(table, dict(table)) for table in (registry.METHODS, registry.PROPOSERS)]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
    for name in [name for name in sys.modules if name.startswith("vargen_plugin")]:
        del sys.modules[name]


@pytest.fixture
def examples():
    for path in EXAMPLES.glob("*.py"):
        kit.load_plugin(path)
        kit.load_plugin(path)


def draw(method, precision="int8", execution=None, **options):
    pipe = VargenPipeline(Toy(**SHAPE, end_of_line=True), "cpu", precision)
    pipe.loaded_model.execution = execution or pipe.loaded_model.execution
    return pipe(["a", "bc", "def"] * 3, method=method, seed=0, output_type="tokens", **options)


@pytest.mark.parametrize(
    ("method", "like"),
    [
        ("lenient:factor=1", "sjd"),
        ("chunks:size=1", "ar"),
        ("exact:window=5,draft=copy-above", "ar"),
        ("exact:window=7,branches=2,draft=copy-above", "ar"),
        ("exact:draft=copy-above", "ar"),
        ("exact:window=7,branches=2,draft=palette,smoothing=0.1", "ar"),
        ("exact:draft=palette", "ar"),
        ("sjd:draft=none", "sjd"),
    ],
)
def test_an_example_reduces_to_the_method_that_it_should(method, like, examples):
    assert draw(method).tokens.equal(draw(like).tokens)


@pytest.mark.parametrize(
    "method", ["lenient:factor=50", "chunks:size=3", "gsd:draft=copy-above", "sjd:draft=palette"]
)
def test_an_example_saves_steps_and_can_be_recorded(method, examples, noise_in_torch):
    eager = draw(method, "fp32")
    assert sum(stats.steps for stats in eager.stats) < 9 * 14
    recorder = TapeRecorder()
    assert draw(method, "fp32", Execution(None, lambda _: recorder)).tokens.equal(eager.tokens)
    assert recorder.replays > 1


def test_a_proposers_options_reach_it_and_are_recorded(examples):
    usual, flat = (draw(f"sjd:{own}window=3,draft=palette") for own in ("", "smoothing=1000,"))
    assert usual.settings[0].method.endswith("draft=palette,smoothing=1.0")
    assert not flat.tokens.equal(usual.tokens)
    assert draw(flat.settings[0].method).tokens.equal(flat.tokens)
    with pytest.raises(VargenError, match="Unknown sjd option"):
        kit.parse_method("sjd:smoothing=2,draft=copy-above")


def test_a_proposers_option_may_not_have_the_name_of_a_methods():
    option = kit.Option(2, limits=(1, 9))
    with pytest.raises(VargenError, match="both have an option named window"):
        kit.register_proposer("mine", kit.Proposer, {"window": option})
    kit.register_proposer("mine", kit.Proposer, {"k": option})
    assert kit.parse_method("sjd:draft=mine,k=3").options["k"] == 3
    with pytest.raises(VargenError, match="lantern and the proposer mine both have an option"):
        kit.parse_method("lantern:draft=mine")


def test_the_command_line_loads_a_file_and_a_module(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_methods.py").write_text(ENTRY)
    monkeypatch.delitem(sys.modules, "my_methods", raising=False)
    with pytest.raises(SystemExit) as stop:
        main(["--plugin", str(EXAMPLES / "rule.py"), "--plugin", "my_methods", "methods"])
    out = capsys.readouterr().out
    assert (stop.value.code, "lenient" in out, "mine" in out) == (0, True, True)


@pytest.mark.slow
def test_torchrun_passes_a_plugin_to_every_rank():
    run = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "vargen", "--plugin", str(EXAMPLES / "schedule.py"), "methods", "--json"]
    local = "--local-addr=127.0.0.1"
    done = subprocess.run([*run, local, *command], capture_output=True, text=True, check=True)
    assert done.stdout.count('"chunks"') == 2


def test_an_installed_plugin_is_found_and_a_broken_one_is_named(tmp_path):
    (tmp_path / "installed_methods.py").write_text(ENTRY)
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vargen.methods]\na = missing\nb = installed_methods\n")
    sys.path.append(str(tmp_path))
    with pytest.warns(VargenWarning, match=r"plug-in a \(missing\)"):
        assert kit.parse_method("mine:window=3").options["window"] == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "no plug-in file"), ("x = 1\n1 / 0", "line 2: ZeroDivision"), ("def", "SyntaxError")],
)
def test_a_plugin_that_cannot_load_says_where(text, words, tmp_path):
    if text:
        (tmp_path / "bad.py").write_text(text)
    with pytest.raises(VargenError, match=words):
        kit.load_plugin(tmp_path / "bad.py")


class StopsEarly(PlainDecoder):
    def step(self):
        super().step()
        self.running &= self.steps < 5


class NeverEnds(PlainDecoder):
    def step(self):
        pass


class BadCodes(PlainDecoder):
    def step(self):
        super().step()
        self.tokens[:, 0] -= 99 * ~self.running


@pytest.mark.parametrize(
    ("kind", "words"),
    [(StopsEarly, "4 of 12 cells"), (NeverEnds, "still running"), (BadCodes, "outside 0 to 6")],
)
def test_a_faulty_schedule_is_named(kind, words):
    kit.register_method(kit.MethodType("broken", "Broken", "lossy", kind))
    with pytest.raises(VargenError, match=f"method broken is faulty.*{words}"):
        draw("broken")


@pytest.mark.parametrize("chance", [lambda t: t.p_draft[..., 0], lambda t: t.p, lambda t: None])
def test_a_chance_of_the_wrong_shape_is_named(chance):
    rule = type("Wrong", (kit.RejectionSampling,), {"chance": lambda self, trial: chance(trial)})
    kit.register_rule("broken", rule)
    with pytest.raises(VargenError, match=r"method broken is faulty: Wrong.chance.*\[1, 4, 1\]"):
        draw("broken:window=4", batch_size=1)


def test_a_trial_knows_its_position_and_depth():
    seen = []

    class Watching(kit.RejectionSampling):
        def chance(self, trial):
            seen.append((trial.position[0, :, 0].tolist(), trial.depth[0, :, 0].tolist()))
            return 0.0

    kit.register_rule("watching", Watching)
    draw("watching:window=3", batch_size=1)
    assert seen[0] == ([1, 2, 3], [1, 2, 3])
    assert seen[1][0][0] > 1


def test_a_rule_that_reads_the_setup_never_sees_another_requests_settings():
    class Reading(kit.RejectionSampling):
        def chance(self, trial):
            return self.setup.sampling.temperature * super().chance(trial)

    kit.register_rule("reading", Reading)
    pipe = VargenPipeline(Toy(**SHAPE), "cpu", "int8")
    scheduler, temperatures = Scheduler(pipe, "reading"), (0.1, 9, 0.1)
    for temperature in temperatures:
        scheduler.add("a", seed=0, temperature=temperature)
    results = [result for _ in range(40) for result in scheduler.step()]
    for result, temperature in zip(results, temperatures, strict=True):
        alone = pipe("a", method="reading", seed=0, temperature=temperature)
        assert result.settled.equal(alone.settled[0])


def test_undeclared_state_is_run_eagerly():
    class Counting(PlainDecoder):
        def __init__(self, setup):
            super().__init__(setup)
            self.calls = self.zeros(3)

        def step(self):
            self.calls.add_(1)
            super().step()

    kit.register_method(kit.MethodType("counting", "Counting", "lossless", Counting))
    with pytest.warns(VargenWarning, match=r"tensor \[8, 3\].*`state`"):
        assert draw("counting", "fp32", Execution(None, TapeRecorder)).tokens.equal(
            draw("ar", "fp32").tokens
        )


def test_the_manuals_commands_draw(vargen):
    manual = (EXAMPLES.parent / "docs" / "plugins.md").read_text()
    commands = [line.split() for line in manual.splitlines() if line.startswith("vargen --plugin")]
    for _, option, path, *rest in commands:
        vargen(option, EXAMPLES.parent / path, *rest)
    assert len(list(Path().glob("*.png"))) == len(commands) > 2


class OwnWay(kit.Decoder):
    """As one could be written for the first release, with attributes of common names."""

    def __init__(self, setup):
        super().__init__(setup)
        self.window = self.drawn = self.result = self.seconds = self.state = None

    def step(self):
        position = self.steps[:, None].clone()
        self.steps += self.running
        self.commit(position, position % 2, self.running[:, None])
        self.running &= self.steps < self.layout.length


def test_a_schedule_of_the_first_release_runs_and_says_if_it_loses_known_tokens():
    kit.register_method(kit.MethodType("own", "Own", "lossy", OwnWay))
    known = draw("own", on_progress=lambda progress: progress.tokens).tokens[0] + 2
    with pytest.raises(VargenError, match="own cannot keep given tokens"):
        draw("own", known_tokens=known.clamp(max=6))

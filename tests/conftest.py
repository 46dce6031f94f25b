import os
from types import SimpleNamespace

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VARGEN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def mini():
    """The bundled model on the fast CPU path."""
    from vargen import VargenPipeline

    return VargenPipeline.from_pretrained("mini", device="cpu")


@pytest.fixture
def vargen(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and checks its exit status."""
    from vargen.cli.app import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err, lines=out.splitlines())

    return run

import errno
import shutil
import subprocess
import sys

import pytest

from vargen.utils.claims import is_unused
from vargen.utils.errors import VargenError
from vargen.utils.files import locked_folder, write_bytes

HOLD = """
import pathlib, sys
from vargen.utils.files import locked_folder
with locked_folder(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    folder = tmp_path / "run"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, folder], **pipes) as first:
        assert first.stdout.readline().strip() == b"held"
        for _ in range(2):  # a refusal must not take the lock away
            with pytest.raises(VargenError, match="Another vargen"), locked_folder(folder):
                pass
        first.kill()
    assert is_unused(folder)
    with locked_folder(folder):
        (folder / "result").touch()
    assert [path.name for path in folder.iterdir()] == ["result"]
    assert not is_unused(folder)


def test_a_moved_folder_is_made_again_until_another_writer_takes_it(tmp_path):
    folder, pipes = tmp_path / "run", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with locked_folder(folder):
        folder.rename(tmp_path / "snapshot")
        for name in "ab":
            write_bytes(folder / "images" / name, b"")
        shutil.rmtree(folder)
        second = subprocess.Popen([sys.executable, "-c", HOLD, folder], **pipes)
        assert second.stdout.readline().strip() == b"held"
        with pytest.raises(VargenError, match="deleted or replaced"):
            write_bytes(folder / "images" / "c", b"")
        write_bytes(tmp_path / "elsewhere", b"")
    with second, pytest.raises(VargenError, match="Another vargen"), locked_folder(folder):
        pass
    assert not folder.exists()


def test_a_refused_job_leaves_no_trace(tmp_path):
    folder = tmp_path / "new" / "run"
    with pytest.raises(VargenError, match="Another vargen"), locked_folder(folder):  # noqa: SIM117
        with locked_folder(folder / ".." / "run"):
            pass
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_folder(tmp_path):
    (path := tmp_path / "notes").touch()
    assert not is_unused(path)
    with pytest.raises(VargenError, match="is a file"), locked_folder(path):
        pass


def test_a_file_system_without_locks_is_named_with_a_way_on(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    refusal = pytest.raises(VargenError, match=r"\.vargen\.lock: .* no locks.*VARGEN_LOCKS=soft")
    with refusal, locked_folder(tmp_path):
        pass
    monkeypatch.setenv("VARGEN_LOCKS", "soft")
    refusal = pytest.raises(VargenError, match=r"Another vargen.*delete .*\.vargen\.lock")
    with locked_folder(tmp_path), refusal, locked_folder(tmp_path):
        pass
    assert not list(tmp_path.iterdir())

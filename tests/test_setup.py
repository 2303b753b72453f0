"""What setup.py does, with CMake and setuptools replaced."""

import errno
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT


@pytest.fixture
def cmake(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "c++")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", mock.Mock())
    for name in ("pybind11", "setuptools", "setuptools.command.build_ext"):
        monkeypatch.setitem(sys.modules, name, mock.Mock(build_ext=object))
    return runpy.run_path(ROOT / "setup.py")["cmake"]


@pytest.mark.parametrize(
    ("platform", "text", "words"),
    [
        ("win32", r"""-DA=C:\O'Neil\#1 -DB="C:\a b\" """, [r"-DA=C:\O'Neil\#1", "-DB=C:\\a b\\"]),
        ("linux", r"-DA=a\ b#1 -DB='c d'", ["-DA=a b#1", "-DB=c d"]),
    ],
)
def test_paths_in_cmake_args_arrive_whole(cmake, monkeypatch, platform, text, words):
    monkeypatch.setenv("CMAKE_ARGS", text)
    with mock.patch.object(sys, "platform", platform):
        cmake("cpu", Path("out"))
    assert subprocess.run.call_args_list[0].args[0][-2:] == words


def test_a_build_folder_that_is_still_in_use_fails_no_build(cmake):
    with mock.patch.object(os, "rmdir", side_effect=OSError(errno.ENOTEMPTY, "in use")) as rmdir:
        cmake("cpu", Path("out"))
    assert rmdir.called


def test_a_module_is_built_again_only_if_something_has_changed(cmake, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("csrc").mkdir(), Path("setup.py").touch()
    builds = []

    def fake(module, folder):
        builds.append(module), folder.mkdir(), (folder / "_cpu.so").write_text(str(len(builds)))

    def built():
        names["build"]("cpu", Path("out"))
        return Path("out/_cpu.so").read_text()

    (names := cmake.__globals__).update(cmake=fake, output_of=lambda *_: "")
    assert [built(), built()] == ["1", "1"]
    Path("csrc/new.h").touch()
    assert [built(), built()] == ["2", "2"]
    monkeypatch.setenv("CMAKE_ARGS", "-DA=1")
    assert built() == "3"

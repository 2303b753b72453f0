"""Launch planning, and the choice of architectures to build for."""

import os
import re
import subprocess
from types import SimpleNamespace

import emulation
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

LIMIT = 2**31 - 1
SIZES = st.one_of(st.integers(1, 5000), st.integers(1, LIMIT), st.just(LIMIT))


def plan(rows, nnz, width, address=0):
    """For float32."""
    return SimpleNamespace(**emulation.module("_plans").forward(rows, nnz, width, address))


@settings(max_examples=400)
@given(SIZES, SIZES, st.integers(1, 5000), st.sampled_from([0, 4, 8, 16]))
def test_plans_cover_the_work_in_bounded_memory(rows, nnz, width, address):
    p, aligned = plan(rows, nnz, width, address), plan(rows, nnz, width)
    assert width % p.pack == address % (4 * p.pack) == 0
    assert p.width_lanes * p.entry_lanes <= 32
    assert 0 <= p.slabs * p.width_lanes * p.pack - width < p.width_lanes * p.pack
    assert rows <= p.row_teams < rows + 128
    assert p.tiles == (-(-nnz // p.tile) if nnz > p.tile else 0)
    assert p.tile_warps >= 2 * p.tiles
    assert nnz + p.tile < 2**32
    assert p.partial_packs * p.pack * 4 <= 2**23
    assert (p.entry_lanes, p.tile) == (aligned.entry_lanes, aligned.tile)
    assert nnz <= emulation.module("_plans").entries_of_values_gradient(nnz, width) < nnz + 4096


@pytest.mark.parametrize(
    ("width", "length", "layout"),
    [
        (1, 200, (1, 1, 32)),
        (1, 1, (1, 1, 1)),
        (10, 100, (2, 8, 4)),
        (64, 1, (4, 16, 1)),
        (64, 100, (4, 16, 2)),
        (1024, 30, (4, 32, 1)),
    ],
)
def test_lane_layouts(width, length, layout):
    p = plan(16384, 16384 * length, width)
    assert (p.pack, p.width_lanes, p.entry_lanes) == layout


def test_one_row_with_every_entry_is_shared_by_thousands_of_warps():
    assert plan(1, 10_000_000, 128).tiles > 4000


def test_too_many_blocks_are_refused():
    with pytest.raises(ValueError, match="too large for one launch"):
        emulation.module("_plans").checked_blocks(2**31)


@pytest.mark.parametrize(
    ("requested", "visible", "want"),
    [
        ("", None, "75-real;80-real;90"),
        ("", "8.6\n8.6", "86"),
        ("", "99.0", "75-real;80-real;90"),
        ("8.0;9.0a 12.0+PTX", "8.6", "80-real;90a-real;120"),
        ("Ampere", None, "80-real;86"),
        ("sm_80", None, "TORCH_CUDA_ARCH_LIST has 'sm_80'"),
    ],
)
def test_architectures(tmp_path, requested, visible, want):
    programs = {"nvidia-smi": f"echo '{visible}'" if visible else "exit 9", "nvcc": "echo sm_86"}
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), emulation.TOOLS_PATH])
    printed = subprocess.run(
        ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", "-P", ROOT / "csrc/cuda/architectures.cmake"],
        env={"PATH": path, "TORCH_CUDA_ARCH_LIST": requested},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    assert re.search(f" {want}(\n|; )", printed), printed

"""The points from which the GPU recipes start suit the device that they were chosen for."""

from dataclasses import replace

import pytest

import loopwright as lw
from loopwright.backends.limits import check_limits
from loopwright.backends.profiles import PROFILES


def test_gemm_starts_from_smaller_tiles_on_amd():
    """LLVM gives a tile of 128 results over 300 registers on gfx90a, and one of 64 under 200."""
    problem, results = lw.kernels.get("gemm", m=4096, n=4096, k=4096), {}
    for name in ("gfx90a", "sm_90"):
        starts = problem.gpu_recipes[0].starts(problem.schedule(PROFILES[name]))
        results[name] = [start["rows"] * start["columns"] * start["width"] ** 2 for start in starts]
    assert max(results["gfx90a"][:3]) == 64
    assert results["sm_90"][0] == 128


@pytest.mark.parametrize(
    ("name", "options", "local_bytes"),
    [
        ("dg-div", {"order": 4}, 64 << 10),
        ("dg-div", {"order": 7, "dtype": "float64"}, 32 << 10),
        ("dg-grad", {"order": 6}, 64 << 10),
        ("dg-diff", {"nodes_in": 120, "nodes_out": 120, "dtype": "float64"}, 16 << 10),
    ],
)
def test_dg_starts_fit_in_local_memory(name, options, local_bytes):
    problem, device = lw.kernels.get(name, **options), replace(PROFILES["gfx90a"], local_bytes=local_bytes)
    plain = problem.schedule(device)
    for recipe in problem.recipes(device):
        check_limits(recipe.schedule(plain, **recipe.starts(plain)[0]).program(), device, problem.sizes)

"""bfloat16 is for storage, as float16 is: loads give a float32, and stores round to the nearest."""

import importlib.util
import pickle
import subprocess
import sys

import loopy as lp
import numpy as np
import portfolios
import pytest
from checking import Checker, vector
from ml_dtypes import bfloat16
from stepping import schedule

import loopwright as lw
from loopwright.backends.export.formats import write
from loopwright.backends.program import Program
from loopwright.search.store.database import Store
from loopwright.search.workers.build_service import kernel_key


def scaling():
    s = schedule("{[i]: 0 <= i < n}", "out[i] = alpha * x[i]", {"x": "n", "out": "n"}, bfloat16)
    return s.with_dtypes({"alpha": bfloat16})


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("width", [1, 8])
def test_every_value_is_read_and_stores_round_as_numpy_does(device, width):
    shapes = {"x": "n", "wide": ("n", "f4"), "y": ("n", "f4"), "narrow": "n"}
    s = schedule("{[i]: 0 <= i < n}", ["wide[i] = alpha * x[i]", "narrow[i] = y[i]"], shapes, bfloat16)
    s = s.with_dtypes({"alpha": bfloat16})
    bits = np.arange(3, 1 << 16, dtype=np.uint32)  # The last vector is masked.
    x, y = bits.astype(np.uint16).view(bfloat16), (bits << 16 | np.resize([0x7FFF, 0x8000, 0x8001], bits.size))
    y = y.astype(np.uint32).view(np.float32)
    found = (s.vectorize("i", width=width) if width > 1 else s).compile(device)(alpha=-1, x=x, y=y)
    assert found["narrow"].dtype == bfloat16
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found["wide"], -x.astype(np.float32))
        np.testing.assert_array_equal(found["narrow"].astype(np.float32), y.astype(bfloat16).astype(np.float32))


def test_sums_and_functions_are_computed_in_float32_and_types_are_inferred(device):
    statements = [
        "<> t = x[0] + x[1]",
        "y[0] = sum(i, x[i])",
        "y[1] = max(j, x[j])",
        "z[0] = fmax(sqrt(t*t), 0)",
    ]
    knl = lp.make_kernel("{[i, j]: 0 <= i, j < 1000}", statements, seq_dependencies=True, lang_version=(2018, 2))
    s = lw.Schedule(knl).with_dtypes({"x": bfloat16})
    found = s.compile(device)(x=np.array([256] + [1] * 999, bfloat16))
    assert (found["y"].dtype, found["y"].tolist(), found["z"].tolist()) == (bfloat16, [1256, 256], [257])


def test_it_mixes_with_float16_and_is_refused_where_it_cannot_go(device):
    shapes = {"x": "n", "h": ("n", "f2"), "out": ("n", "f4")}
    s = schedule("{[i]: 0 <= i < n}", "out[i] = x[i] * h[i]", shapes, bfloat16)
    assert s.compile(device)(x=np.array([2.0**40], bfloat16), h=np.float16([1 + 2**-10]))["out"] == 2**40 + 2**30
    with pytest.raises(lw.Error, match="'x' has dtype float16"):
        s.compile(device)(x=np.float16([1]), h=np.float16([1]))
    total = lp.GlobalArg("out", bfloat16, shape=1, for_atomic=True)
    knl = lp.make_kernel("{[i]: 0 <= i < 4}", "out[0] = out[0] + 1 {atomic}", [total], lang_version=(2018, 2))
    with pytest.raises(lw.Error, match="atomic"):
        lw.Schedule(knl).code()


def test_it_is_hashed_stored_and_exported(device, tmp_path):
    s, x = scaling().split("i", 4), np.array([1, 3, 2.0**100], bfloat16)
    assert kernel_key(pickle.loads(pickle.dumps(scaling().kernel))) is not None
    program = Program.from_json(s.program("c").to_json())
    assert program == s.program("c")
    for suffix in (".py", ".c"):
        write(portfolios.in_order(device, program), tmp_path / f"tuned{suffix}")
    assert "const uint16_t *x" in (tmp_path / "tuned.h").read_text()
    assert "\nimport ml_dtypes" in (tmp_path / "tuned.py").read_text()
    spec = importlib.util.spec_from_file_location("tuned", tmp_path / "tuned.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.run(alpha=0.5, x=x)["out"].tolist() == [0.5, 1.5, 2.0**99]


def test_pytorchs_tensors_are_used_in_place(device):
    torch = pytest.importorskip("torch")
    x, run = torch.arange(4, dtype=torch.bfloat16), scaling().compile(device)
    assert torch.equal(run(alpha=2, x=x)["out"], 2 * x)
    run(alpha=3, x=x, out=(out := torch.zeros(8, dtype=torch.bfloat16))[::2])
    assert torch.equal(out[::2], 3 * x)


def test_the_checks_know_its_rounding_and_reach_its_branches(device):
    def capped(factor="3*x[i]", cap=50, first=0):
        return vector(f"out[i] = fmin({factor}, {cap})", bfloat16, f"{{[i]: {first}<=i<n}}")

    verdict = Checker(device, Store(False), capped(), {"n": 300})
    assert verdict(capped("x[i]/0.33333f")) == "ok"
    assert "within" in verdict(capped("3.1f*x[i]"))
    assert "never written" in verdict(capped(first=1))
    assert " on " in verdict(capped(cap=60))


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "pickle.load(sys.stdin.buffer).arrays[0].numpy_dtype",
        "lw.kernels.get('gemm', m=2, n=2, k=2, dtype='bfloat16').inputs()['a'].dtype",
    ],
)
def test_ml_dtypes_is_imported_only_where_the_name_comes_up(use):
    start = "import pickle, sys, loopwright as lw, loopwright.search.workers.build_service"
    command = [sys.executable, "-c", f"{start}; print('ml_dtypes' in sys.modules, {use})"]
    program = Program.from_json(scaling().program("c").to_json())
    assert subprocess.run(command, input=pickle.dumps(program), capture_output=True).stdout == b"False bfloat16\n"

"""What the OpenCL generator writes out itself on CPUs, in place of the driver's functions and gathers."""

import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

pytestmark = [
    pytest.mark.devices("native", "opencl"),
    pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning"),
]


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 8), (np.float64, 4), (np.float32, 1)])
def test_functions_that_are_written_out_treat_every_value_as_opencl_does(device, dtype, width):
    odd = [np.nan, np.inf, -np.inf, 0, -2.5, 0.5, 7]
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid(odd, odd))
    with np.errstate(all="ignore"):
        cases = {
            "fmax(x[i], y[i])": np.fmax(x, y),
            "fmin(x[i], y[i])": np.fmin(x, y),
            "fabs(x[i])": np.abs(x),
            "sqrt(x[i])": np.sqrt(x),
            "rsqrt(x[i])": 1 / np.sqrt(x),
            "floor(x[i])": np.floor(x),
            "ceil(x[i])": np.ceil(x),
            "fma(x[i], y[i], y[i])": x * y + y,
            "abs(i - 9)": np.abs(np.arange(len(x)) - 9),
        }
    statements = "\n".join(f"out{at}[i] = {call}" for at, call in enumerate(cases))
    expected = {f"out{at}": values for at, values in enumerate(cases.values())}
    s = schedule("{[i]: 0<=i<n}", statements, dict.fromkeys(["x", "y", *expected], "n"), dtype)
    agrees(s.vectorize("i", width=width) if width > 1 else s, device, ({"x": x, "y": y}, expected))


@pytest.mark.parametrize(("stride", "width"), [(2, 8), (3, 4), (3, 16), (4, 8)])
def test_spaced_elements_are_picked_from_vectors_that_stay_inside_the_array(device, capfd, stride, width):
    s = schedule("{[i]: 0<=i<n}", f"y[i] = x[{stride}*i]", {"x": f"{stride}*n - {stride - 1}", "y": "n"})
    s = s.vectorize("i", width=width)
    assert s.code().count(f"LW_LOAD(__global, float, {width}, &x[") == stride
    inputs = [numbers(stride * (n - 1) + 1) for n in (2 * width, width + 3)]
    agrees(s, quickest(device), *(({"x": x, "n": len(x[::stride])}, {"y": x[::stride]}) for x in inputs))
    assert "Invalid read" not in capfd.readouterr().err

import numpy as np
import pytest
from stepping import agrees, numbers, schedule

pytestmark = pytest.mark.devices("native", "opencl")


@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_partial_vector_touches_only_its_own_lanes(device, width):
    kinds = ["f4", "f8", "i4", "i8"]
    shapes = {f"{array}{kind}": ("m", np.dtype(kind)) for kind in kinds for array in "xy"}
    s = schedule("{[i]: 0<=i<n}", [f"y{kind}[i] = 2*x{kind}[i]" for kind in kinds], shapes)
    x, n = numbers(40), 19
    inputs = {"n": n} | {name: (x if name[0] == "x" else 0 * x + 99).astype(kind) for name, (_, kind) in shapes.items()}
    expected = {f"y{kind}": np.where(np.arange(40) < n, 2 * x, 99) for kind in kinds}
    agrees(s.vectorize("i", width=width), device, (inputs, expected))

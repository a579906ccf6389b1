import json

import numpy as np
import pytest
from stepping import quickest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.kernels import peaks

ROOF = peaks.Roofline({"float32": 100e9, "float64": 50e9}, ((1000, 30e9), (10_000, 40e9), (100_000, 10e9)))


def test_the_limit_is_the_longer_of_arithmetic_and_memory():
    assert ROOF.limit(10**9, 10**6) == (0.01, "arithmetic")
    assert ROOF.limit(10**9, 10**6, "complex128") == (0.02, "arithmetic")
    assert ROOF.limit(10**9, 10**9, "float16") == (0.1, "memory")
    assert [ROOF.bandwidth(size) for size in (1, 2000, 99_999, 100_000)] == [40e9, 40e9, 40e9, 10e9]
    assert ROOF.bandwidth() == 10e9


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.devices("native", "opencl")
def test_the_probes_do_the_work_that_is_counted(kind, device):
    described = Device(kind=kind, compute_units=1, vector_bytes=16, max_group_size=8)
    s, count = peaks.multiply_adds(described, "float32")
    start = np.zeros(s.kernel.default_entrypoint.arg_dict["x"].shape, np.float32)
    out = s.compile(quickest(device))(x=start, factor=1, depth=5)["out"]
    assert out.sum() == 5 * count
    for is_read_only, total in ((True, 6), (False, 5)):
        s = peaks.streaming(described, is_read_only)
        x = np.full((1, *s.kernel.default_entrypoint.arg_dict["x"].shape[1:]), 2, np.float32)
        assert x.nbytes == 32 << 10
        assert s.compile(quickest(device))(x=x, y=x + 1)["out"].sum() == total * x.size


@pytest.mark.devices("native", "opencl")
def test_a_real_device_is_measured(device):
    roof = lw.kernels.roofline(device)
    assert 0 < roof.flops["float32"] < 1e16
    assert 0 < roof.bandwidth() < 1e15
    assert roof.bandwidths[-1][0] > device.cache_bytes
    assert peaks.stored(device) == roof


def test_it_is_measured_once_and_again_when_the_file_is_of_no_use(device, tmp_path, monkeypatch):
    results = [ROOF, peaks.Roofline({"float32": 200e9, "float64": 1.0}, ((1000, 1.0), (100_000, 20e9))), *[ROOF] * 4]
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(peaks, "_measure", lambda runtime: results.pop(0))
    assert lw.kernels.roofline(device) == lw.kernels.roofline(device) == ROOF
    higher = peaks.Roofline({"float32": 200e9, "float64": 50e9}, ((1000, 30e9), (100_000, 20e9)))
    assert lw.kernels.roofline(device, again=True) == lw.kernels.roofline(device) == higher
    (path,) = tmp_path.glob("rooflines/*")
    data = json.loads(path.read_text())
    for text in ("{", "[]", json.dumps(data | {"version": 99}), json.dumps(data | {"bandwidths": [[1, 0]]})):
        path.write_text(text)
        assert lw.kernels.roofline(device) == ROOF
    assert not results


def test_a_simulator_has_no_roofline():
    with pytest.raises(lw.Error, match="is a simulator"):
        lw.kernels.roofline(Device(kind="simulator"))

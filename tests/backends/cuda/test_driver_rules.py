"""What the documents of CUDA's driver, PyTorch and `__cuda_array_interface__` ask. test_stand_in.py runs these."""

import importlib.util
import os
import sys
from types import SimpleNamespace

import numpy as np
import portfolios
import pytest
from stepping import schedule

from loopwright import cli
from loopwright.backends import devices
from loopwright.backends.cuda import driver
from loopwright.backends.export.formats import write
from loopwright.common.errors import DeviceLost
from loopwright.search.cluster.node import place_of
from loopwright.search.failures import as_failure

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def stand_in():
    if "STAND_IN_FOLDER" not in os.environ:
        pytest.skip("runs under the stand-in driver")
    return sys.modules["stand_in_driver"]


def doubling():
    return schedule("{[i]: 0 <= i < n}", "out[i] = 2*a[i]", {"a": "n", "out": "n"})


@pytest.fixture(scope="module")
def exported(stand_in, gpu, tmp_path_factory):
    write(portfolios.in_order(gpu, doubling().program("cuda")), path := tmp_path_factory.mktemp("export") / "tuned.py")
    spec = importlib.util.spec_from_file_location("tuned", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    portfolios.show_to_stand_in(module)
    return module


def on_gpu(is_read_only=False, **more):
    array = pytest.importorskip("cupy").asarray(np.ones(8, np.float32))
    described = array.__cuda_array_interface__ | {"data": (array.data.ptr, is_read_only), "stream": None} | more
    return SimpleNamespace(__cuda_array_interface__=described, get=array.get, address=array.data.ptr)


def test_a_driver_too_old_for_nvrtc_is_named_with_a_cure_that_works(stand_in, monkeypatch, capsys):
    monkeypatch.setenv("STAND_IN_VERSION", "12040")
    monkeypatch.setattr(driver, "discover", driver.discover.__wrapped__)
    with pytest.warns(UserWarning, match=r"default device is native .* CUDA 12\.4.*pip uninstall nvidia-cuda-nvrtc &&"):
        assert devices.resolve().id == "native"
    cli.main(["devices"])
    assert "".join(capsys.readouterr()).count("CUDA cannot be used: the driver supports CUDA 12.4") == 1


@pytest.mark.parametrize(
    ("code", "is_lasting", "is_lost"),
    [
        ("DEVICE_UNAVAILABLE", False, False),
        ("MPS_SERVER_NOT_READY", False, False),
        ("OUT_OF_MEMORY", False, False),
        ("ECC_UNCORRECTABLE", False, True),
        ("ILLEGAL_ADDRESS", True, True),
    ],
)
def test_the_error_code_says_whose_fault_it_is(gpu, code, is_lasting, is_lost):
    error = driver.failure("cuLaunchKernel", getattr(driver.api().CUresult, f"CUDA_ERROR_{code}"))
    found = as_failure(error, "the kernel", 1)
    assert (found.is_lasting, found.is_external, isinstance(error, DeviceLost)) == (is_lasting, not is_lasting, is_lost)


def test_a_gpu_is_known_by_its_uuid(stand_in, gpu, monkeypatch):
    def place(uuid, visible):
        monkeypatch.setenv("STAND_IN_UUID", uuid)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return place_of(gpu)

    assert place("first", "0") == place("first", "3") != place("second", "0")


def test_an_exported_module_waits_for_each_arrays_stream_and_makes_it_wait(stand_in, exported):
    before, own = len(stand_in.streams_used), 0x700
    stand_in.waits.clear()
    exported.Kernel(0, own)(a=on_gpu(stream=0x701), out=(out := on_gpu(stream=0x702)))
    assert (out.get().tolist(), stand_in.streams_used[before:]) == ([2] * 8, [own])
    ahead, behind = [(own, 0x701, before), (own, 0x702, before)], [(0x701, own, before + 1), (0x702, own, before + 1)]
    assert sorted(stand_in.waits) == ahead + behind
    exported.Kernel(0, own)(a=on_gpu(), out=on_gpu(stream=own))
    assert len(stand_in.waits) == 4


def test_an_exported_module_refuses_a_read_only_output(exported):
    exported.run(a=on_gpu(is_read_only=True), out=on_gpu())
    with pytest.raises(ValueError, match="'out' is written to, but the array is read-only"):
        exported.run(a=on_gpu(is_read_only=True), out=(out := on_gpu(is_read_only=True)))
    assert out.get().tolist() == [1] * 8


def test_an_exported_module_refuses_the_memory_of_another_gpu(stand_in, exported, monkeypatch):
    a = on_gpu()
    monkeypatch.setitem(stand_in.elsewhere, a.address, {stand_in.DEVICE_ORDINAL: 1})
    with pytest.raises(ValueError, match=r"'a' is on GPU 1, and this runs on GPU 0. Use Kernel\(1\)"):
        exported.run(a=a, out=on_gpu())
    for shared in ({stand_in.IS_MANAGED: 1}, {stand_in.MEMORY_TYPE: 1}):
        stand_in.elsewhere[a.address] = {stand_in.DEVICE_ORDINAL: 1, **shared}
        assert exported.run(a=a, out=on_gpu())["out"].get().tolist() == [2] * 8


class Tensor:
    """As much of PyTorch's as a call uses."""

    is_cuda, requires_grad, shape, dtype, device = True, False, (8,), "torch.float32", 0
    get_device = is_conj = is_neg = is_inference = staticmethod(int)

    def __init__(self):
        vars(self).update(vars(on_gpu()), stride=lambda: (1,), element_size=lambda: 4, data_ptr=lambda: self.address)


def test_autograd_hears_of_each_write_and_pytorchs_stream_is_kept(stand_in, gpu, exported, monkeypatch):
    torch = SimpleNamespace(Tensor=Tensor, _C=None)
    torch.cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=0x703))
    torch.autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=(written := []).append))
    monkeypatch.setitem(sys.modules, "torch", torch)
    a, out, compiled = Tensor(), Tensor(), doubling().compile(gpu)
    for call in (compiled, compiled, exported.run):
        call(a=a, out=out)
    assert (written, out.get().tolist()) == ([out] * 3, [2] * 8)
    assert stand_in.waits[-1][:2] == (0x703, driver.LEGACY_STREAM)

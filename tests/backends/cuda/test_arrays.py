"""Calls on PyTorch's and CuPy's arrays. The rules of every call are in test_contract.py."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from stepping import numbers, schedule

import loopwright as lw
from loopwright.backends.call import Compiled

pytestmark = pytest.mark.gpu
IS_STAND_IN = "STAND_IN_FOLDER" in os.environ


def torch_on_gpu():
    if IS_STAND_IN or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("needs PyTorch on a GPU")
    return torch


@pytest.fixture(params=["cupy", "torch"])
def xp(request, gpu):
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        return SimpleNamespace(put=cupy.asarray, get=lambda array: array.get())
    torch = torch_on_gpu()
    return SimpleNamespace(put=lambda a: torch.tensor(a).cuda(), get=lambda t: t.cpu().numpy())


def scaling(dtype=np.float32):
    s = schedule(
        ["{[r]: 0 <= r < m}", "{[i]: 0 <= i < n}"],
        "out[r, i] = alpha * a[r, i] + b[i]",
        {"a": "m, n", "b": "n", "out": "m, n"},
        dtype,
    ).with_dtypes({"alpha": dtype})
    return s.split("i", 4, names="vector,lane").vectorize("lane").split("vector", 8, outer="g.0", inner="l.0")


@pytest.fixture(scope="module")
def scale(gpu):
    return scaling().compile(gpu)


def test_vector_loads_at_any_address_and_stride(xp, scale):
    a, b = numbers(40, 40), numbers(80)
    a_gpu, b_gpu, out = xp.put(a), xp.put(b), xp.put(a)
    for part in (np.s_[:40], np.s_[1:41], np.s_[2:42], np.s_[::2], np.s_[:40]):
        np.testing.assert_array_equal(xp.get(scale(alpha=2, a=a_gpu, b=b_gpu[part])["out"]), 2 * a + b[part])
    scale(alpha=2, a=a_gpu.T, b=b[:40].tolist(), out=out.T)
    np.testing.assert_array_equal(xp.get(out).T, 2 * a.T + b[:40])
    on_host = np.zeros_like(a)
    assert scale(alpha=2, a=a_gpu, b=b[:40].astype(">f4"), out=on_host)["out"] is on_host
    np.testing.assert_array_equal(on_host, 2 * a + b[:40])


def test_temporaries_and_empty_sums(xp, gpu):
    s = schedule("{[i]: 0 <= i < n}", "out = sum(i, a[i])", {"a": "n", "out": ""})
    total = s.grid_stride("i", 4, 32).compile(gpu)
    for n in (1000, 0, 1000):
        assert xp.get(total(a=xp.put(numbers(n)))["out"]) == numbers(n).sum()


def test_code_for_another_target_is_refused(xp):
    a, b = xp.put(numbers(3, 40)), xp.put(numbers(40))
    with pytest.raises(lw.Error, match=r"generated for opencl.*device='cuda:0'"):
        Compiled(scaling().program("opencl"))(alpha=1, a=a, b=b)


def test_cupys_current_stream_is_used_and_nothing_is_copied(gpu, scale):
    cupy = pytest.importorskip("cupy")
    args = {"alpha": 2, "a": cupy.asarray(numbers(3, 40)), "b": cupy.asarray(numbers(40))}
    args["out"] = cupy.asarray(np.zeros((3, 40), "f4"))
    scale(**args | {"alpha": 0})["out"].get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        if IS_STAND_IN:
            import stand_in_driver

            allocated = len(stand_in_driver.allocations)
            scale(**args)
            assert (stand_in_driver.streams_used[-1], len(stand_in_driver.allocations)) == (stream.ptr, allocated)
        else:  # Only work on this stream is captured, and a wait would end the capture.
            stream.begin_capture()
            scale(**args)
            graph = stream.end_capture()
            np.testing.assert_array_equal(args["out"].get()[0], numbers(40))
            graph.launch()
        np.testing.assert_array_equal(args["out"].get(), 2 * numbers(3, 40) + numbers(40))


def test_a_call_can_be_captured_in_a_pytorch_graph(scale):
    torch = torch_on_gpu()
    a, b = torch.ones(3, 40, device="cuda"), torch.ones(40, device="cuda")
    scale(alpha=2, a=a, b=b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = scale(alpha=2, a=a, b=b)["out"]
    a.fill_(5)
    graph.replay()
    assert out.unique().tolist() == [11]


def test_pytorchs_bfloat16_is_taken_and_autograd_hears_of_writes(gpu):
    torch, scale = torch_on_gpu(), scaling(np.dtype(bfloat16)).compile(gpu)
    a, b, out = (torch.randn(*shape, device="cuda").bfloat16() for shape in ((3, 40), (40,), (3, 40)))
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    assert torch.equal(scale(alpha=2, a=a, b=b, out=out)["out"], 2 * a + b)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_pytorchs_lazy_views_gradients_and_types(gpu):
    torch, scale = torch_on_gpu(), scaling(np.complex64).compile(gpu)
    a, b = torch.tensor(numbers(3, 40, dtype="c8")).cuda(), torch.tensor(numbers(40, dtype="c8")).cuda()
    for view in (a, a.conj(), a.clone().requires_grad_()):
        assert torch.equal(scale(alpha=1j, a=view, b=b)["out"], 1j * view + b)
    with pytest.raises(lw.Error, match=r"autograd cannot follow. Pass out.detach\(\)"):
        scale(alpha=1, a=a, b=b, out=a.clone().requires_grad_())
    with pytest.raises(lw.Error, match="'b' has dtype bfloat16"):
        scale(alpha=1, a=a, b=b.real.bfloat16())

import numpy as np
import pytest
from stepping import quickest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.backends.limits import check_limits
from loopwright.kernels.builtin import depthwise_recipes

SHAPES = [
    {"filter": 3},
    {"filter": 4, "stride": 2},
    {"filter_height": 2, "filter_width": 5, "stride": 3, "padding": "valid"},
    {"filter": 1, "stride": 2, "padding": "valid"},
    {"filter": 25, "stride": 4},
]


def problems(**settings):
    sizes = {"channels": 2, "height": 7, "width": 6, "batch": 2, "dtype": "float64"} | settings
    return [lw.kernels.get(f"depthwise-{name}", **sizes) for name in ("fprop", "bprop", "update")]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_follows_the_definition(shape):
    problem = problems(**shape)[0]
    image, weights = problem.inputs().values()
    stride, is_same, taps = shape.get("stride", 1), "padding" not in shape, np.array(weights.shape[1:])
    pad, size = (taps - 1) // 2 * is_same, np.array(image.shape[1:3])
    expected = np.zeros((2, *np.ceil((size if is_same else size - taps + 1) / stride).astype(int), 2))
    for p, q, r, s in np.ndindex(*expected.shape[1:3], *taps):
        h, w = np.array([p, q]) * stride - pad + [r, s]
        if 0 <= h < 7 and 0 <= w < 6:
            expected[:, p, q] += weights[:, r, s, None] * image[:, h, w]
    np.testing.assert_allclose(problem.reference(image=image, weights=weights)["out"], expected, atol=1e-13)
    assert problem.flops == 2 * expected.size * taps.prod()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gradients_are_the_adjoints(shape, device):
    fprop, bprop, update = problems(**shape)
    (image, weights), d_out = fprop.inputs().values(), bprop.inputs(seed=1)["d_out"]
    product = np.vdot(fprop.reference(image=image, weights=weights)["out"], d_out)
    for problem, inputs, partner in ((bprop, {"weights": weights}, image), (update, {"image": image}, weights)):
        for function in (problem.reference, problem.schedule().compile(quickest(device))):
            (gradient,) = function(d_out=d_out, **inputs).values()
            assert np.vdot(gradient, partner) == pytest.approx(product, rel=1e-12)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("height", "width", "stride"), [(1, 1, 2), (2, 2, 3), (2, 2, 4), (3, 1, 5), (4, 2, 3)])
def test_positions_that_no_tap_reaches_get_a_gradient_of_zero(device, height, width, stride, padding):
    problem = problems(filter_height=height, filter_width=width, stride=stride, padding=padding)[1]
    inputs = problem.inputs()
    expected = problem.reference(**inputs)["d_image"]
    found = problem.schedule().compile(quickest(device))(**inputs, d_image=np.full(expected.shape, np.nan))
    np.testing.assert_allclose(found["d_image"], expected, atol=1e-13)


def test_half_images_are_multiplied_and_summed_in_single_precision(device):
    problem = lw.kernels.get("depthwise-update", channels=1, height=9, width=9, batch=4, filter=1, dtype="float16")
    large = np.full((1, 9, 9, 4), 301, np.float16)
    plain, recipe = problem.schedule(device), depthwise_recipes.tiled_taps
    s = recipe.schedule(plain, **recipe.starts(plain)[0] | {"parts": 4})
    d_weights = s.compile(quickest(device))(d_out=large, image=large)["d_weights"]
    assert d_weights.dtype == np.float32
    assert d_weights.item() == pytest.approx(9 * 9 * 4 * 301**2, rel=1e-6)


def test_a_valid_convolution_needs_an_image_as_large_as_the_filter():
    with pytest.raises(lw.Error, match="width must be at least the filter's 5, not 4"):
        lw.kernels.get("depthwise-fprop", width=4, filter=5, padding="valid")


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_stride_too_long_for_a_halo_still_has_a_start_that_fits(kind):
    problem, described = problems(height=900, width=900, batch=16, filter=7, stride=100)[0], Device(kind=kind)
    plain, recipe = problem.schedule(described), depthwise_recipes.vector if kind == "cpu" else depthwise_recipes.tiled
    start = recipe.starts(plain)[0]
    assert not start["stage"] if kind == "cpu" else start["rows"] == 1 or start["columns"] == 1
    check_limits(recipe.schedule(plain, **start).program(), described, problem.sizes)

"""No speed is given as over 100% of a limit."""

import dataclasses

import made_up
import pytest

from loopwright import wording
from loopwright.backends import devices
from loopwright.kernels import peaks


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    """The peaks that the made-up device is yet to show, in GFLOP/s. At 100, a made-up result takes 1 ms or more."""
    coming = []
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "list_devices", lambda: [made_up.DEVICE])
    monkeypatch.setattr(peaks, "open_runtime", lambda device: None)
    monkeypatch.setattr(peaks, "_measured_again_at", {})
    monkeypatch.setattr(
        peaks, "_measure", lambda _: dataclasses.replace(made_up.ROOFLINE, flops={"float32": coming.pop(0) * 1e9})
    )
    return coming


def test_a_limit_that_is_beaten_is_measured_again(measurements):
    measurements += [100, 250]
    assert wording.rates(made_up.result([made_up.trial(2)]))[1] == "50% of the arithmetic limit"
    assert measurements == [250]
    assert wording.rates(made_up.result([made_up.trial(0.5)]))[1] == "80% of the arithmetic limit"


def test_one_that_is_still_beaten_gives_no_percentage(measurements):
    measurements += [100, 110]
    for result in (made_up.result([made_up.trial(0.5)]), made_up.result([made_up.trial(0.6)])):
        assert wording.rates(result)[1] == "above the arithmetic limit, even as measured again"
        assert wording.standing(result, 1, result.best)["roofline"] == "above"
    assert not measurements


def test_one_that_cannot_be_measured_again_is_not_used(measurements, monkeypatch):
    made_up.knows_roofline(monkeypatch)
    monkeypatch.setattr(devices, "list_devices", list)
    assert made_up.result([made_up.trial(0.5)]).fraction() is None

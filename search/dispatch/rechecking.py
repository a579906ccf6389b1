"""A saved dispatcher, checked again on a driver that was found, after it was tuned, to get wide vectors wrong.

The file holds no kernel and no reference. So each variant with wide vectors is compared with code that the fault
cannot touch: a variant with none, or else the most general one with its built-in functions called two lanes at a time.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from loopwright.backends.device import Device
from loopwright.backends.opencl.halves import prelude, widest_vector
from loopwright.backends.opencl.width_probe import is_in_doubt, probe_path
from loopwright.backends.portfolio import Portfolio, Variant
from loopwright.backends.program import Program
from loopwright.backends.sizes import check_assumptions
from loopwright.common.dtypes import finfo, number_kind
from loopwright.common.errors import Error, InputError, InternalError
from loopwright.search.checks.inputs import DRAWS, layouts_at, make_case
from loopwright.search.measurement import Measurement
from loopwright.search.workers.cases import Case, Expected, compare
from loopwright.search.workers.device_service import DEVICE_SERVICE, Code
from loopwright.search.workers.process import STARTUP_SECONDS, Worker
from loopwright.search.workers.scratch import scratch_folder

_TIMEOUT_SECONDS = 120.0
_TWO_FLOATS_BYTES = 8
_SMALL = 67  # Some whole vectors and a tail.


def rechecked(portfolios: Sequence[Portfolio], device: Device) -> list[Portfolio]:
    """`portfolios` as they may be served on `device`. Raises `NotTuned` if one fails. Success is remembered."""
    return [_rechecked(each, device) if is_in_doubt(each.device, device) else each for each in portfolios]


def _rechecked(portfolio: Portfolio, device: Device) -> Portfolio:
    wide = [each for each in portfolio.variants if widest_vector(each.program.source) > device.sound_vector_bytes]
    digest = hashlib.sha256(" ".join(each.program.digest() for each in portfolio.variants).encode()).hexdigest()
    marker = probe_path(device).with_suffix(f".{digest[:32]}.checked")
    if wide and not os.path.exists(marker):
        if fault := _first_fault(portfolio, wide, device):
            from loopwright.search.lookup import NotTuned

            raise NotTuned(
                f"{portfolio.name} was tuned before {device.driver} was found to get wide vectors wrong on "
                f"{device.name}, and fails when checked again: {fault.rstrip('.')}. Tune again on this device."
            )
        with contextlib.suppress(OSError):
            marker.touch()
    trained = dataclasses.replace(portfolio.device, sound_vector_bytes=device.sound_vector_bytes)
    return dataclasses.replace(portfolio, device=trained)


def _first_fault(portfolio: Portfolio, wide: Sequence[Variant], device: Device) -> str:
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        worker = Worker(DEVICE_SERVICE, Path(scratch), runs_kernels=True)
        stack.callback(worker.kill)
        worker.begin(device)
        worker.receive(STARTUP_SECONDS)
        for variant in wide:
            sizes = _small_sizes(portfolio, variant)
            trusted, program = _trusted_program(portfolio, wide, sizes), variant.program
            try:
                for case in _cases(portfolio.interface, sizes):
                    ours, theirs = (
                        worker.call("run", Code(each), case, timeout=_TIMEOUT_SECONDS) for each in (program, trusted)
                    )
                    faults = (
                        _difference(name, ours.outputs[name], theirs.outputs[name], case) for name in case.outputs
                    )
                    if fault := ours.fault or theirs.fault or next(filter(None, faults), None):
                        return f"{variant.label}: {fault.reason}"
            except InternalError:
                raise
            except Error as error:
                return f"{variant.label}: {error}"
    return ""


def _small_sizes(portfolio: Portfolio, variant: Variant) -> dict[str, int]:
    """The trusted code may be the untransformed kernel, which is too slow at the sizes `variant` was tuned at."""
    from loopwright.search.checks.other_sizes import nearest

    tuned = {**portfolio.defaults, **variant.sizes}
    wanted = {name: _SMALL for name, size in tuned.items() if size > _SMALL}
    return nearest(tuned, wanted, (*portfolio.interface.assumptions, *variant.program.assumptions))


def _trusted_program(portfolio: Portfolio, wide: Sequence[Variant], sizes: dict[str, int]) -> Program:
    for variant in reversed(portfolio.variants):
        with contextlib.suppress(InputError):
            check_assumptions(variant.program, sizes)
            if variant not in wide:
                return variant.program
    source = portfolio.interface.source
    return dataclasses.replace(portfolio.interface, source=prelude(source, _TWO_FLOATS_BYTES) + source)


def _cases(program: Program, sizes: dict[str, int]) -> Iterator[Case]:
    """Numbers of both signs, then positive ones for logarithms. Integers may be indices, so they are 1 or 2."""
    rng, layouts = np.random.default_rng(0), layouts_at(program, sizes, {})
    given = {name: rng.integers(1, 3, layout.shape) for name, layout in layouts.items() if layout.dtype.kind in "iu"}
    return (make_case(program, sizes, given, draw, zeros=False) for draw in DRAWS[:2])


def _difference(name: str, got: np.ndarray, trusted: np.ndarray, case: Case) -> Measurement | None:
    """Variants add in different orders, so half the digits of the coarsest type must agree."""
    tolerance = None
    if number_kind(got.dtype) in "fc":
        epsilon = max(float(finfo(each.dtype).eps) for each in case.layouts.values() if number_kind(each.dtype) in "fc")
        size = np.nan_to_num(np.abs(trusted), posinf=0).astype(np.float64)
        tolerance = 4 * epsilon**0.5 * (size + size.sum() / max(size.size, 1))
    return compare(name, got, Expected(trusted, tolerance), case.layouts[name])

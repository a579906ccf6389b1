"""A Measurer with the device worker's service run in this process, and small kernels to give it."""

import copy
import dataclasses
import math

import loopy as lp
import numpy as np

from loopwright.codegen.generate import generate
from loopwright.search import placement
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.clock import Clock
from loopwright.search.measurement import Measurement
from loopwright.search.measurer import Measurer
from loopwright.search.task import make_task
from loopwright.search.workers.device_service import Code, DeviceService
from loopwright.search.workers.process import WorkerTimedOut

UNBEATABLE = Measurement("ok", samples=(1e-12,))


class Unhurried(Clock):
    """The checks that get a share of the run's time are all made, however busy the machine is."""

    elapsed = math.inf


class InProcess:
    def __init__(self, device, too_slow):
        self.service, self.cases, self.candidates_run, self.too_slow = DeviceService(device), {}, 0, too_slow
        self.cleared, self.clock = set(), None

    def call(self, method, *arguments, cases=(), timeout, timed):
        if method in ("run", "stage") and self.too_slow(*arguments):
            raise WorkerTimedOut
        for key in cases:
            self.service.keep(key, self.cases[key])
        return copy.deepcopy(getattr(self.service, method)(*arguments))

    def restart(self):
        pass

    feed_build_pool = close = restart


def run_kernels_in_process(monkeypatch):
    """For searches whose candidates neither crash nor hang. It saves the start of the device worker."""
    monkeypatch.setattr(placement, "DeviceClient", lambda device, *_: InProcess(device, lambda *_: False))


class Checker:
    """Called on a candidate, it gives "ok" or the reason."""

    def __init__(
        self, device, store, knl, sizes=None, inputs=None, reference=None, slow_baseline=False, tolerance=None
    ):
        task = make_task(knl, sizes, inputs, reference, device)
        self.task = task = dataclasses.replace(task, tolerance=as_tolerance(tolerance))

        def too_slow(code, case):
            return slow_baseline and code.program == task.program and case.sizes == task.sizes

        self.measurer = Measurer(task, InProcess(device, too_slow), store, Unhurried(None, 60))
        assert self.measurer.measure_baseline()[0].status == ("timeout" if slow_baseline else "ok")

    def __call__(self, candidate, takes_the_lead=False):
        program = generate(candidate, self.task.device.target)  # A Schedule would refuse those that leave their arrays.
        self.task.admit(program)
        found = self.measurer.confirm(program, UNBEATABLE) if takes_the_lead else self.measurer.measure(Code(program))
        return found.reason or found.status


def kernel(domain, code, dtype=np.float32, **shapes):
    arguments = [lp.GlobalArg(name, dtype, shape=shape) for name, shape in shapes.items()]
    options = lp.Options(enforce_array_bounds="no_check")
    return lp.make_kernel(
        domain, code, [*arguments, lp.ValueArg("n", np.int32)], options=options, lang_version=(2018, 2)
    )


def vector(code, dtype=np.float32, domain="{[i]: 0<=i<n}"):
    return kernel(domain, code, dtype, x=("n",), out=("n",))

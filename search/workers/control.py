"""The control experiment: a failure is held against a candidate only if a tiny, right kernel works at that moment."""

import dataclasses
import functools
import math
import secrets
import time

import loopy as lp
import numpy as np

from loopwright.backends.device import Device
from loopwright.backends.program import Program
from loopwright.common.errors import Error
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.workers.cases import Case, Expected, Layout
from loopwright.search.workers.device_client import DeviceClient, NoWorker
from loopwright.search.workers.device_service import Code
from loopwright.transforms.schedule import Schedule

_COUNT = 64
_PLACEHOLDER = 1234567891
_LEAST_PATIENCE, _MOST_PATIENCE = 2.0, 10.0
_FRESH_SECONDS = 5.0


class Control:
    def __init__(self, device: Device, client: DeviceClient) -> None:
        self._device, self._client = device, client
        self._trouble, self._tried_at = "", -math.inf

    def attributed(self, found: Measurement) -> Measurement:
        """`found`, with the cause `EXTERNAL` if the machine may have brought it about."""
        return blame_machine(found, self.trouble_behind(found))

    def trouble_behind(self, found: Measurement) -> str:
        """How the tiny kernel fails. Empty if it does not, or if `found` is nothing that a machine causes."""
        is_suspect = found.status == "timeout" or found.cause in (Cause.FAULT, Cause.UNPROVEN)
        if not is_suspect or found.status == "ok" or found.is_external:
            return ""
        is_stale = time.monotonic() - self._tried_at > _FRESH_SECONDS
        if is_stale or (found.is_lasting and not self._trouble):  # What will be believed for good needs a new pass.
            self._trouble = self._try(min(max(found.limit or math.inf, _LEAST_PATIENCE), _MOST_PATIENCE))
            self._tried_at = time.monotonic()
        return self._trouble

    def _try(self, limit: float) -> str:
        token = 1 + secrets.randbelow(1 << 30)  # New source each time, so that no compiler's cache can answer.
        program = _tiny_program(self._device)
        program = dataclasses.replace(program, source=program.source.replace(str(_PLACEHOLDER), str(token)))
        expected = token + np.arange(_COUNT, dtype=np.int32)
        layouts = {"out": Layout(expected.dtype, expected.shape, (1,))}
        case = Case(sizes={}, layouts=layouts, values={}, outputs=("out",), expected={"out": Expected(expected)})
        try:
            binary = self._client.call("build", program, {}, timeout=limit, timed=False)
            fault = self._client.call("run", Code(program, binary), case, timeout=limit, timed=False).fault
        except NoWorker:
            raise
        except Error as error:
            return str(error)
        return fault.reason if fault else ""


def blame_machine(found: Measurement, trouble: str) -> Measurement:
    if not trouble:
        return found
    reason = f"{found.reason.rstrip('.')}. A tiny kernel fails too, so the machine is at fault"
    return dataclasses.replace(found, reason=reason + f": {trouble}" * (trouble not in reason), cause=Cause.EXTERNAL)


@functools.cache
def _tiny_program(device: Device) -> Program:
    """It has several work-groups, since starting their threads may be what fails."""
    out = lp.GlobalArg("out", np.int32, shape=(_COUNT,))
    knl = lp.make_kernel(f"{{[i]: 0<=i<{_COUNT}}}", f"out[i] = {_PLACEHOLDER} + i", [out], lang_version=(2018, 2))
    return Schedule(lp.tag_inames(knl, {"i": "g.0"}), device=device).program(device.target)

"""Run a program's regions one after another, to find what each costs and the data that reaches it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from loopwright.common.errors import InputError
from loopwright.search.checks.inputs import DRAWS, make_case, needed_inputs
from loopwright.search.failures import CandidateFault
from loopwright.search.regions.families import Family, Member
from loopwright.search.workers.cases import Case
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.device_service import SLOW_RUN, Code


class Sample(NamedTuple):
    seconds: float
    """Of all the regions of a family together."""
    inputs: dict[str, Any]
    """What its first region reads."""


def profile(
    members: Sequence[Member],
    codes: Mapping[Family, Code],
    whole: Case,
    client: DeviceClient,
    left: Callable[[], float],
) -> dict[Family, Sample]:
    """`whole` has the program's inputs. This goes as far as there is code, and as the seconds `left` allow."""
    values = {name: whole.layouts[name].unpack(v) if name in whole.layouts else v for name, v in whole.values.items()}
    values |= whole.sizes
    ends = {name: at for at, member in enumerate(members) for name in member.names.values()}
    samples: dict[Family, Sample] = {}
    for at, (family, names) in enumerate(members):
        if family not in codes or len(samples) == len(codes) or left() <= 0:
            break
        code, sizes = codes[family], family.schedule.sizes
        own = {name: names.get(name, name) for name in needed_inputs(code.program)}
        inputs = {name: values[outer] for name, outer in own.items() if outer in values}

        def call(method: str, *arguments: Any, timed: bool = False) -> Any:
            return client.call(method, *arguments, timeout=max(left(), 1.0), timed=timed)

        try:
            call("stage", code, case := make_case(code.program, sizes, inputs, DRAWS[0], zeros=True))
            seconds = call("run_once", timed=family not in samples)
            if family not in samples:
                seconds = seconds if seconds > SLOW_RUN else min(seconds, call("run_once", timed=True))
                samples[family] = Sample(seconds * len(family.regions), inputs)
            outputs, _ = call("outcome")
        except (InputError, *CandidateFault):
            break
        values |= {names[name]: case.layouts[name].unpack(flat) for name, flat in outputs.items()}
        for name in (name for name in names.values() if ends[name] == at):
            values.pop(name, None)
    return samples

"""One way to run a nest, with the parameters that are left to the search."""

import sys
from collections.abc import Iterable
from typing import Any

from loopwright.backends.device import Device
from loopwright.kernels.common import up_to
from loopwright.kernels.planning.blocks import blocks_of
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.transforms.recipe import Params


class Scheme:
    label: str
    limited: tuple[str, ...] = ()
    """The parameters that `allows` takes."""
    groups = sys.maxsize
    """How many work-groups it aims at, unless a parameter of that name says."""

    def __init__(self, nest: Nest, device: Device, cost: float) -> None:
        self.nest, self.device, self.cost = nest, device, cost
        self.axes: dict[str, list[Any]] = {}
        self.wishes: list[dict[str, Any]] = []
        """The points to try first, the most promising at the front."""

    def offer(self, usual: Params, others: Iterable[Params], **axes: Iterable[Any]) -> None:
        """Each of `others` lists how it differs from `usual`. The axes are widened to hold them all."""
        wishes = [{**usual, **other} for other in ({}, *others)]
        self.wishes = [wish for at, wish in enumerate(wishes) if wish not in wishes[:at]]
        self.axes = {name: sorted({*axes.get(name, ()), *(wish[name] for wish in wishes)}) for name in usual}

    def within(self, values: Iterable[int], iname: str | None, unit: int = 1) -> list[int]:
        """Those of the ascending `values` that make a difference as lengths along a loop, in `unit`s."""
        return up_to(values, blocks_of(self.nest.extents[iname], unit) if iname else 1)

    def allows(self, **params: Any) -> bool:
        return True

    def spreads(self, params: Params) -> bool:
        """Whether it uses work-groups or work-items."""
        return params.get("groups", self.groups) > 1

    def build(self, attempt: Attempt, params: Params) -> None:
        raise NotImplementedError

"""The factored form of each DG operator, in which `mat` is applied once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from loopwright.transforms.schedule import Schedule


@dataclass(frozen=True)
class Operator:
    element: str
    """The loop over the elements."""
    summed: str
    """The loops of the contraction with `mat`."""
    before: str | None = None
    """What is combined with `jac` ahead of the contraction, as `precompute` names it."""
    copies: int = 1
    """Contractions for each node of the result, which are combined with `jac` afterwards."""

    @staticmethod
    def of(s: Schedule) -> Operator:
        return _OPERATORS[s._knl.name]

    def terms(self, s: Schedule) -> int:
        """The elements of `mat` that go into one node of the result."""
        return self.copies * math.prod(map(s.extent, self.summed.split(",")))

    def hoisted(self, s: Schedule) -> Schedule:
        """With the sums nested as the factored form has them."""
        return s.hoist("x") if self.before == "x" else s.hoist("j") if self.copies > 1 else s

    def shared(self, s: Schedule) -> Schedule:
        """With the gradient's contractions computed once, for all three components."""
        if self.copies == 1:
            return s
        return s.tag(x="ilp", r="unr").precompute("j", "r", name="part").tag(part_r="ilp")


_OPERATORS = {
    "dg_diff": Operator("k", "j"),
    "dg_grad": Operator("e", "j", copies=3),
    "dg_div": Operator("e", "r,j", before="x"),
    "dg_lift": Operator("e", "f,j", before="jac*vec"),
}

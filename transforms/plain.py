"""Steps in the shape of loopy's own transformations."""

import loopy as lp

from loopwright.common.errors import StepError
from loopwright.ir.prepare import Kernel
from loopwright.transforms.kernel import Names
from loopwright.transforms.schedule import Schedule


def decouple_domain(knl: Kernel, inames: Names | None = None, parent_inames: Names = ()) -> Kernel:
    """Move `inames` out of their domain into one of their own, whose parameters are `parent_inames` and the sizes.

    Takes a `TranslationUnit` or a `LoopKernel`, and returns the same type. Raises `IllegalStep`, and names the parents
    that would work, if the parts would run other iterations than the whole. With no inames, it decouples all it can.
    """
    if isinstance(knl, lp.TranslationUnit) and len(knl.entrypoints) > 1:
        raise StepError("the kernel has several entry points. Decouple one, as in `unit[name]`, and put it back.")
    s = Schedule(knl).decouple(inames, parent_inames)
    return s._knl.copy(name=knl.name) if isinstance(knl, lp.LoopKernel) else s._unit

"""The schemes that suit a nest, the most promising first."""

from loopwright.ir.loops import Kind
from loopwright.kernels.planning.blocks import near_bytes
from loopwright.kernels.planning.derived import cpu, estimate, gpu
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.cpu_elements import for_elements
from loopwright.kernels.planning.derived.cpu_product import Product
from loopwright.kernels.planning.derived.gpu_product import with_tensor_cores
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule

_HOPELESS = 2.0
"""Schemes whose estimate is this many times the best are not worth a build."""


def schemes(s: Schedule, nest: Nest) -> list[Scheme]:
    found = sorted(_on_cpu(s, nest) if s.device.kind == "cpu" else _on_gpu(s, nest), key=lambda scheme: scheme.cost)
    return [scheme for scheme in found if scheme.cost <= _HOPELESS * found[0].cost]


def _on_cpu(s: Schedule, nest: Nest) -> list[Scheme]:
    found: list[Scheme] = []
    choices = estimate.lane_choices(nest, cpu.width_for(s, nest), can_pack=True) if nest.free else []
    if nest.is_scalar or Kind.LANES in nest.tagged:
        choices = [choice for choice in choices if not choice[1]]
    for cost, lanes in choices:
        if cost > 2 * _HOPELESS * choices[0][0]:
            continue
        lane, penalty = lanes[0] if lanes else "", 1.0
        if row := Product.row_for(nest, lane):
            near = near_bytes(s.device)
            sizes = [(use, nest.footprint(use) // nest.count(use.strides.keys() & set(nest.band) - {lane, row}))
                     for use in estimate.moving(nest)]  # fmt: skip
            is_small = any(size <= near // 4 for _, size in sizes) and nest.count(nest.summed) <= 512
            is_strided = any(use.strides.get(lane, 0) > 1 for use, _ in sizes) and not nest.summed <= nest.constant
            penalty = 1.0 if is_small and not is_strided else 5.0
            is_mirror = any(isinstance(other, Product) and {other.row, other.lane} == {row, lane} for other in found)
            if not is_mirror and (not is_small or is_strided or not nest.summed <= nest.constant):
                # Both operands can be packed, but the result is added to where it lies.
                is_turned = _writes_along(nest, row) and Product.row_for(nest, row) == lane
                is_turned &= nest.extents[row] >= cpu.width_for(s, nest)
                found.append(Product(s, nest, *((row, lane) if is_turned else (lane, row)), 1.1 * cost))
        elif cpu.Down.suits(nest, lane, s.device):
            found.append(cpu.Down(s, nest, lane, cost))
            penalty = 1.9
        elif row := cpu.Crossed.row_for(nest, lane):
            found.append(cpu.Crossed(s, nest, lane, row, 0.5 * cost))
        found.append(cpu.Streamed(s, nest, lanes, cost * penalty))
    return found + (for_elements(s, nest, 0.8 * min(scheme.cost for scheme in found)) if found else [])


def _writes_along(nest: Nest, iname: str) -> bool:
    return any(use.is_write and use.strides.get(iname) == 1 for body in nest.bodies for use in body.uses)


def _on_gpu(s: Schedule, nest: Nest) -> list[Scheme]:
    if nest.is_shared_out:
        return []
    choices = estimate.lane_choices(nest, max(s.device.warp_size, 32), can_pack=not nest.computed)
    plain: list[Scheme] = [
        gpu.Items(s, nest, lanes[0], cost) if lanes[0] in nest.band else gpu.Across(s, nest, lanes, cost)
        for cost, lanes in choices
        if lanes
    ]
    return with_tensor_cores(s, nest, plain)


class Plain(Scheme):
    """The outermost parallel loop on work-groups of 64."""

    label = "plain"

    def __init__(self, s: Schedule, nest: Nest) -> None:
        super().__init__(nest, s.device, nest.work)
        self.offer({}, [])

    def build(self, attempt: Attempt, params: Params) -> None:
        iname, items = self.nest.band[0], min(64, self.device.max_group_size)
        attempt.tried(f"share out loop {iname}", lambda s: s.split(iname, items, outer="g.0", inner="l.0"))

"""A sequential loop that stays inside one work-group of a GPU, with a barrier in place of each launch."""

from loopwright.kernels.planning.blocks import group_sizes
from loopwright.kernels.planning.derived import estimate
from loopwright.kernels.planning.derived.attempt import Attempt
from loopwright.kernels.planning.derived.scheme import Scheme
from loopwright.kernels.planning.derived.structure import Nest
from loopwright.transforms.recipe import Params
from loopwright.transforms.schedule import Schedule


class OneGroup(Scheme):
    """The items share one inner loop of each body."""

    label = "one_group"

    def __init__(self, s: Schedule, nest: Nest) -> None:
        super().__init__(nest, s.device, nest.work)
        choices = estimate.lane_choices(nest, max(s.device.warp_size, 32), can_pack=False)
        self.lanes = next((lanes for _, lanes in choices if lanes), ())
        sizes = group_sizes(s, [32, 64, 128, 256, 512], max((nest.extents[i] for i in self.lanes), default=1))
        self.offer({"items": sizes[-1]}, [{"items": size} for size in sizes[-2:-1]], items=sizes)

    def build(self, attempt: Attempt, params: Params) -> None:
        for iname in self.lanes:
            attempt.cut(iname, params["items"], (f"{iname}_pass", f"{iname}_item"), "l.0")

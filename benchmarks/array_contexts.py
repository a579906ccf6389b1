"""grudge's operators through `lw.autotuned`, beside grudge's own lazy, eager and NumPy array contexts.

python benchmarks/array_contexts.py [ROW ...] [--time-limit SECONDS] [--peers lazy,eager,numpy] [--store PATH] [--log]

It needs grudge, meshmode, arraycontext and pytato.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.tools
from arraycontext import flatten
from grudge import array_context as contexts
from grudge.discretization import make_discretization_collection
from grudge.models import em, euler, wave
from meshmode.dof_array import DOFArray
from meshmode.mesh import BTAG_ALL
from meshmode.mesh.generation import generate_regular_rect_mesh, generate_warped_rect_mesh
from pytools import obj_array
from timing import alternate

import loopwright as lw


def waves(actx: Any, dcoll: Any, field: Callable[..., Any]) -> tuple[Callable[[Any], Any], Any]:
    operator = wave.WeakWaveOperator(dcoll, 0.1, flux_type="upwind")
    return lambda state: operator.operator(0.0, state), obj_array.new_1d([field() for _ in range(dcoll.dim + 1)])


def light(actx: Any, dcoll: Any, field: Callable[..., Any]) -> tuple[Callable[[Any], Any], Any]:
    operator = em.MaxwellOperator(dcoll, 1.0, 1.0, flux_type=0.5, dimensions=dcoll.dim)
    return lambda state: operator.operator(0.0, state), obj_array.new_1d([field() for _ in range(6)])


def gas(actx: Any, dcoll: Any, field: Callable[..., Any]) -> tuple[Callable[[Any], Any], Any]:
    operator = euler.EulerOperator(dcoll, bdry_conditions={BTAG_ALL: euler.InviscidWallBC()}, flux_type="lf")
    momentum = obj_array.new_1d([field() for _ in range(dcoll.dim)])
    state = euler.ConservedEulerField(mass=field(2.0), energy=field(20.0), momentum=momentum)
    return lambda state: operator.operator(actx, 0.0, state), state


class Row(NamedTuple):
    model: Callable[..., tuple[Callable[[Any], Any], Any]]
    dimensions: int
    cells: int
    """Along each side of the cube."""
    order: int
    is_curved: bool = False

    def mesh(self) -> Any:
        if self.is_curved:
            return generate_warped_rect_mesh(self.dimensions, self.order, nelements_side=self.cells)
        corners = [(end,) * self.dimensions for end in (-0.5, 0.5)]
        return generate_regular_rect_mesh(*corners, nelements_per_axis=(self.cells,) * self.dimensions)


ROWS = {
    "wave": Row(waves, 3, 10, 3),
    "wave-curved": Row(waves, 2, 70, 4, is_curved=True),
    "maxwell": Row(light, 3, 10, 3),
    "euler": Row(gas, 2, 80, 3),
}


def prepared(row: Row, actx: Any, queue: cl.CommandQueue) -> tuple[Callable[[], Any], np.ndarray]:
    """One evaluation of the operator, which waits for its work, and the result of the first."""
    dcoll, random = make_discretization_collection(actx, row.mesh(), order=row.order), np.random.default_rng(0)

    def field(least: float = 0.0) -> Any:
        shapes = [(group.nelements, group.nunit_dofs) for group in dcoll.discr_from_dd("vol").groups]
        return DOFArray(actx, tuple(actx.from_numpy(least + random.random(shape)) for shape in shapes))

    operator, state = row.model(actx, dcoll, field)

    def rhs(state: Any) -> Any:
        return operator(state)

    compiled, state = actx.compile(rhs), actx.thaw(actx.freeze(state))

    def call() -> Any:
        result = compiled(state)
        queue.finish()
        return result

    return call, flatten(actx.to_numpy(call()), contexts.NumpyArrayContext())


def measured(row: Row, peers: list[str], options: dict[str, Any]) -> tuple[dict[str, float], float]:
    """Seconds for a call in each context, and for ours to set up and to tune."""

    class Autotuned(contexts.PytatoPyOpenCLArrayContext):
        def transform_loopy_program(self, t_unit: Any) -> Any:
            return lw.autotuned(t_unit, **options)

    platform = next(each for each in cl.get_platforms() if "Oclgrind" not in each.name)
    queue = cl.CommandQueue(cl.Context(platform.get_devices()[:1]))
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
    kinds = {"lazy": contexts.PytatoPyOpenCLArrayContext, "eager": contexts.PyOpenCLArrayContext, "ours": Autotuned}
    calls = {}
    calls["numpy"], expected = prepared(row, contexts.NumpyArrayContext(), queue)
    for name in [*(peer for peer in peers if peer != "numpy"), "ours"]:
        began = time.perf_counter()
        calls[name], found = prepared(row, kinds[name](queue, allocator=pool), queue)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10 * np.abs(expected).max(), err_msg=name)
    first = time.perf_counter() - began
    return alternate({name: calls[name] for name in [*peers, "ours"]}, rounds=5, seconds=0.3, patience=3.0), first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--time-limit", type=float, default=60.0, help="of each search")
    parser.add_argument("--peers", default="lazy,eager,numpy")
    parser.add_argument("--store", help="to keep the winners in. By default every run starts with an empty one.")
    parser.add_argument("--log", action="store_true", help="say what becomes of each kernel")
    args = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("loopwright").setLevel(logging.INFO if args.log else logging.WARNING)
    peers = args.peers.split(",")
    if unknown := {*args.rows} - ROWS.keys() | {*peers} - {"lazy", "eager", "numpy"}:
        parser.error(f"no row or peer {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", module="grudge|meshmode|arraycontext|pytato|loopy|modepy")
    print(f"| Operator | {' | '.join(peers)} | `lw.autotuned` | Over the best (target 5) | First call |")
    print("|---" * (len(peers) + 4) + "|")
    with tempfile.TemporaryDirectory() as folder:
        options = {"time_limit": args.time_limit, "store": args.store or f"{folder}/store.sqlite"}
        for name in args.rows or ROWS:
            seconds, first = measured(ROWS[name], peers, options)
            times = " | ".join(f"{1e3 * each:.1f} ms" for each in seconds.values())
            gain = min(seconds[peer] for peer in peers) / seconds["ours"]
            print(f"| `{name}` | {times} | {gain:.1f} | {first:.0f} s |", flush=True)


if __name__ == "__main__":
    main()

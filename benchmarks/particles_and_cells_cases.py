"""sumpy's and TSFC's kernels, with inputs. Each function imports the package that it needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import loopy as lp
import numpy as np


@dataclass
class Case:
    kernel: lp.TranslationUnit
    """As its project would run it."""
    inputs: dict[str, Any]
    output: str


def parts(rows: Any) -> np.ndarray:
    """An array of arrays, as loopy takes one with a `sep` axis."""
    held = np.empty(len(rows), object)
    held[:] = [np.array(row) for row in rows]
    return held


def _interaction(physics: str) -> tuple[list[Any], dict[str, Any], type]:
    from sumpy.kernel import AxisTargetDerivative, HelmholtzKernel, LaplaceKernel

    if physics == "helmholtz":
        return [HelmholtzKernel(3)], {"k": np.float64(5)}, np.complex128
    gradient = [AxisTargetDerivative(axis, LaplaceKernel(3)) for axis in range(3)]
    return [LaplaceKernel(3), *gradient * (physics == "gradient")], {}, np.float64


def _typed(kernel: lp.TranslationUnit, inputs: dict[str, Any]) -> Case:
    dtypes = {name: (v[0] if v.dtype == object else v).dtype for name, v in inputs.items()}
    return Case(lp.add_dtypes(kernel, dtypes), inputs, "result")


def _on_itself(points: np.ndarray, results: int, dtype: type) -> dict[str, Any]:
    count = points.shape[1]
    return {
        "sources": parts(points),
        "targets": parts(points),
        "strength": parts([np.random.default_rng(1).random(count).astype(dtype)]),
        "target_to_source": np.arange(count, dtype=np.int32),
        "result": parts(np.zeros((results, count), dtype)),
    }


def dense(physics: str, count: int, context: Any) -> Case:
    """Every particle acts on every other."""
    from sumpy.p2p import P2P

    kernels, constants, dtype = _interaction(physics)
    kernel = P2P(context, kernels, exclude_self=True).get_optimized_kernel(True, True)
    return _typed(kernel, _on_itself(np.random.default_rng(0).random((3, count)), len(kernels), dtype) | constants)


def by_lists(physics: str, side: int, context: Any) -> Case:
    """A cube of boxes with 30 particles on average. Each box meets the 27 around it, as in a multipole method."""
    from sumpy.p2p import P2PFromCSR

    points = np.random.default_rng(0).random((3, 30 * side**3))
    box = np.ravel_multi_index((points * side).astype(int), (side,) * 3)
    counts, places = np.bincount(box, minlength=side**3), np.indices((side,) * 3).reshape(3, -1).T
    near = np.abs(places[:, None] - places).max(axis=2) <= 1
    lists = {
        "target_boxes": np.arange(side**3),
        "source_box_starts": np.cumsum([0, *near.sum(axis=1)]),
        "source_box_lists": near.nonzero()[1],
    }
    for end in ("source", "target"):
        lists |= {f"box_{end}_starts": np.cumsum(counts) - counts, f"box_{end}_counts_nonchild": counts}
    kernels, constants, dtype = _interaction(physics)
    most = int(counts.max())
    kernel = P2PFromCSR(context, kernels, exclude_self=True).get_optimized_kernel(most, most, None, None)
    inputs = _on_itself(points[:, np.argsort(box, kind="stable")], len(kernels), dtype) | constants
    return _typed(kernel, inputs | {name: values.astype(np.int32) for name, values in lists.items()})


def _tetrahedra(side: int, degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A slightly bent cube, six cells to a small cube: its vertices, and each cell's vertices and Lagrange nodes."""
    from FIAT import Lagrange, ufc_simplex

    corners = np.indices((side,) * 3).reshape(3, -1).T
    paths = [np.cumsum([[0, 0, 0], *np.eye(3, dtype=int)[list(axes)]], 0) for axes in itertools.permutations(range(3))]
    cells = (corners[:, None, None] + np.array(paths)).reshape(-1, 4, 3)
    nodes = np.array([next(iter(dual.pt_dict)) for dual in Lagrange(ufc_simplex(3), degree).dual_basis()])
    weights = np.rint(degree * np.column_stack([1 - nodes.sum(axis=1), nodes])).astype(int)

    def numbered(places: np.ndarray, across: int) -> np.ndarray:
        return np.ravel_multi_index(tuple(np.moveaxis(places, 2, 0)), (across,) * 3).astype(np.int32, order="C")

    vertices = np.indices((side + 1,) * 3).reshape(3, -1).T / side
    vertices = np.ascontiguousarray(vertices + np.random.default_rng(0).random(vertices.shape) * 0.1 / side)
    return vertices, numbered(cells, side + 1), numbered(weights @ cells, degree * side + 1)


def _local_kernel(form: str, degree: int) -> lp.TranslationUnit:
    import tsfc
    import ufl
    from finat.ufl import FiniteElement, VectorElement

    mesh = ufl.Mesh(VectorElement("P", ufl.tetrahedron, 1))
    element = (FiniteElement if form == "helmholtz" else VectorElement)("P", ufl.tetrahedron, degree)
    space = ufl.FunctionSpace(mesh, element)
    u, v = ufl.Coefficient(space), ufl.TestFunction(space)
    if form == "helmholtz":
        integrand = ufl.inner(ufl.grad(u), ufl.grad(v)) + u * v
    else:
        stretch = ufl.Identity(3) + ufl.grad(u)
        strain = (stretch.T * stretch - ufl.Identity(3)) / 2
        integrand = ufl.inner(stretch * (1.25 * ufl.tr(strain) * ufl.Identity(3) + 2 * strain), ufl.grad(v))
    (compiled,) = tsfc.compile_form(integrand * ufl.dx, prefix="form")
    return compiled.ast


def assembly(form: str, degree: int, side: int, context: Any) -> Case:
    """A form's residual: gather a cell's values, call TSFC's kernel, and add its results to the global vector."""
    local = _local_kernel(form, degree)
    vertices, corners, nodes = _tetrahedra(side, degree)
    count, width = nodes.shape[1], 1 if form == "helmholtz" else 3
    callee = local.default_entrypoint
    lengths = {"p": 4, "q": 3, "i": count, "j": width, "k": count, "l": width, "x": 12, "w": count * width}
    lengths |= {"a": count * width, "z": count * width}
    wrapper = lp.make_kernel(
        ["{[cell]: 0 <= cell < cells}", *(f"{{[{name}]: 0 <= {name} < {n}}}" for name, n in lengths.items())],
        f"""
        for cell
            here[3*p + q] = vertices[corners[cell, p], q] {{id=place}}
            given[{width}*i + j] = u[nodes[cell, i], j] {{id=gather}}
            found[z] = 0 {{id=zero}}
            [a]: found[a] = {callee.name}([a]: found[a], [x]: here[x], [w]: given[w]) {{id=call, dep=place:gather:zero}}
            residual[nodes[cell, k], l] = residual[nodes[cell, k], l] + found[{width}*k + l] {{dep=call}}
        end
        """,
        [
            lp.GlobalArg("residual", np.float64, ("unknowns", width), is_input=True, is_output=True),
            lp.GlobalArg("u", np.float64, ("unknowns", width)),
            lp.GlobalArg("vertices", np.float64, ("points", 3)),
            lp.GlobalArg("corners", np.int32, ("cells", 4)),
            lp.GlobalArg("nodes", np.int32, ("cells", count)),
            lp.ValueArg("cells, points, unknowns", np.int32),
            lp.TemporaryVariable("here", np.float64, (12,)),
            lp.TemporaryVariable("given", np.float64, (count * width,)),
            lp.TemporaryVariable("found", np.float64, (count * width,)),
        ],
        name="assemble",
        target=callee.target,
        lang_version=(2018, 2),
    )
    u = np.random.default_rng(1).random((nodes.max() + 1, width)) * 0.1 / side
    inputs = {"residual": np.zeros_like(u), "u": u, "vertices": vertices, "corners": corners, "nodes": nodes}
    return Case(lp.merge([wrapper, local]).with_entrypoints("assemble"), inputs, "residual")


CASES: dict[str, Callable[[Any], Case]] = {
    "dense-laplace": partial(dense, "laplace", 4096),
    "dense-gradient": partial(dense, "gradient", 4096),
    "dense-helmholtz": partial(dense, "helmholtz", 2048),
    "lists-laplace": partial(by_lists, "laplace", 10),
    "lists-gradient": partial(by_lists, "gradient", 10),
    "helmholtz-p2": partial(assembly, "helmholtz", 2, 28),
    "helmholtz-p3": partial(assembly, "helmholtz", 3, 20),
    "hyperelastic-p2": partial(assembly, "hyperelastic", 2, 20),
}
"""Each takes an OpenCL context."""

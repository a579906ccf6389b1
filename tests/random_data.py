"""A random kernel's data, on which sums are exact in any order, and its results by plain Python."""

import functools
from dataclasses import dataclass

import numpy as np

SQUARE = ("p", "q", "w", "z", "e", "top", "at")
DATA = ("tame", "special", "infinite", "zeros", "nans")


@dataclass
class Sample:
    kernel: object
    text: str
    python: str | None
    family: str
    dtypes: dict[str, np.dtype]
    sizes: list[str]
    length: str
    pieces: list[str]
    """Some of its subexpressions, as `precompute` names them."""
    kinds: set[str]
    rounding: float
    """The relative error allowed in `e`, the one array whose values are not exact."""

    def inputs(self, sizes, data, seed):
        rng, length = np.random.default_rng(seed), eval(self.length, dict(sizes))
        return {name: self._array(rng, name, (length,) * (1 + (name in SQUARE)), data) for name in self.dtypes}

    def _array(self, rng, name, shape, data):
        dtype = self.dtypes[name]
        if name in ("idx", "perm"):
            return (rng.integers(0, 3, shape) if name == "idx" else rng.permutation(*shape)).astype(dtype)
        values = (rng.choice([-1, 1], shape) if name == "sign" else rng.integers(-2, 3, shape)).astype(dtype)
        if data == "tame" or self.family == "counts":  # A NaN or an infinity has no value as an integer.
            return values
        if dtype.kind == "f":
            odd = {
                "special": [np.nan, -0.0, -0.0],
                "infinite": [np.inf, -np.inf, -0.0],
                "zeros": [-0.0],
                "nans": [np.nan],
            }
            share = {"zeros": rng.choice([0.5, 1, 1]), "nans": rng.choice([0, 1, 1])}.get(data, 0.06)
            return np.where(rng.random(shape) < share, rng.choice(odd[data], shape), values).astype(dtype)
        if "float" in self.family:
            return values
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        limits = rng.choice(np.array([low, low + 1, high - 1, high], dtype), shape)
        wild = limits if data in ("zeros", "nans") else rng.integers(low, high, shape, dtype, endpoint=True)
        return np.where(rng.random(shape) < 0.7, wild, values) | (name == "sign")

    def evaluate(self, sizes, inputs):
        """By the plain Python. It leaves out `e`."""
        dtype = next(dtype for name, dtype in self.dtypes.items() if name not in ("idx", "perm", "at", "e"))
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        operations = {"sum": (np.add, 0), "product": (np.multiply, 1), "max": (np.fmax, low), "min": (np.fmin, high)}

        def fold(operation, terms):
            function, start = operations[operation]
            return functools.reduce(function, terms, dtype.type(start))

        def argmax(pairs):
            return functools.reduce(lambda best, new: new if new[0] >= best[0] else best, pairs, (low, -1))

        scope = {name: value.copy() for name, value in inputs.items()} | sizes
        scope |= {"fold": fold, "argmax": argmax, "T": dtype.type, "row": {}}
        with np.errstate(all="ignore"):
            exec(self.python, scope | {"maximum": np.fmax, "minimum": np.fmin, "fmax": np.fmax, "fmin": np.fmin})
        return {name: scope[name] for name in inputs if name != "e"}

"""Generated arithmetic, scalar and in vectors, against Python's own evaluation of the same text."""

import re

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw
from loopwright.backends.opencl.oclgrind import simulate

pytestmark = pytest.mark.devices("native", "opencl")

TYPES = {
    "x": "f4", "y": "f4", "d": "f8", "h": "f2", "z": "c8", "w": "c16",
    "k": "i4", "m": "i4", "u": "u4", "c": "i1", "b": "u1", "s": "i2", "q": "i8", "t": "?", "at": "i4",
}  # fmt: skip

# Each line is an output's type and an expression. Arrays have the length n, but for `wide`, which has 3n + 2.
GROUPS = {
    "accesses": """
        f4 wide[i + 2] - wide[3*i + 4 - 3] + x[n - 1 - i] + x[i // 2] + y[0] + x[(i + 3) % n]
        f4 x[at[i]] + y[at[at[n - 1 - i]]]
        f4 (x[i - 1] if i > 0 else 0) + (x[i + 1] if i + 1 < n else -1)
        f4 x[k[i]] if k[i] >= 0 and k[i] < n else y[i]
        f4 (x[i] if y[i] > 0 else -x[i]) if x[0] > 0 or not t[i] else d[i]
        f4 x[2*i] if 2*i < n else i
        f8 d[n - 1 - i] + d[at[i]] + 0.1*i + n
        f2 h[i]*h[n - 1 - i] + h[at[i]]
        c8 z[n - 1 - i] + z[at[i]] + z[0]
        """,
    "functions": """
        f4 sin(x[i]) + cos(y[i])*exp(x[i]) - tanh(y[0]) + atan2(x[i], 2)
        f4 sqrt(abs(x[i])) + log(1 + y[i]**2) + floor(3*x[i]) + ceil(y[i])
        f4 minimum(x[i], y[i]) - fmax(x[i], 0.25) + maximum(k[i], y[i])
        f4 x[i]**3 + abs(y[i])**x[i] + 2**x[i] + (3 + x[i])**-2 + y[i]**0
        f4 x[i] // 0.3 + y[i] % 0.7 + k[i]/m[i] + (x[i] > y[i])*2
        f8 exp(d[i])/3 + d[i]*x[i] + sqrt(2.0)
        f8 d[i] if x[i] < d[i] else (1 if k[i] == 0 else 1e-3)
        f4 fma(x[i], y[i], 2) + hypot(x[i], 1) + copysign(3, y[i]) + rsqrt(2 + x[i])
        f4 fma(x[i], y[i], sqrt(2 + x[i])) + exp(log1p(x[i]/2)) + sqrt(hypot(cos(x[i]), expm1(y[i])))
        f8 1 % (0.1 + 0*d[i]) + 1e9 // (-0.1 + 0*d[i]) + d[i] % -0.3
        i4 10*x[i]
        """,
    "integers": """
        i4 k[i] // m[i] + 100*(k[i] % m[i])
        i4 k[i] // 4 + k[i] % 3 + (i - 5) // 3 + (i - 5) % 4 + k[i] // -3
        i4 100 // k[i] if k[i] != 0 else 7
        i4 abs(k[i]) + minimum(k[i], m[i]) - maximum(k[i], 1) + k[i]**2 + m[i]**abs(m[i])
        i4 (k[i] & 6) + (k[i] | m[i]) + (k[i] ^ 5) + ~m[i] + (k[i] >> 1) + (1 << abs(m[i]))
        u4 u[i] // 7 + u[i] % 10 + (u[i] >> 3) + minimum(u[i], 9)
        i4 c[i]*b[i] - s[i] + c[i] // 3 + abs(c[i])
        i1 c[i] if b[i] > 100 else c[0]
        u1 b[i] + 200
        i8 q[i]*3 + q[i] // m[i] + q[i] % 1000 + 5000000000*i + u[i]
        i8 q[i] & ((1 << 40) - 1)
        i8 q[i] if u[i] > k[i] and c[i] < 0 else k[i]
        ? (x[i] > 0 and not t[i]) or q[i] < 0
        ? k[i]
        """,
    "complex": """
        c8 z[i]*z[0] + x[i] - conj(z[i])*2 + 1j*y[i] + a*z[i]
        c8 x[i]/z[i] + z[i]/(a - z[i]) + z[i]/2 + 1/a
        c8 z[i]**2 + z[i]**-3 + z[i]**0.5 + 2**z[i] + z[i]**a
        c8 exp(z[i]) + log(z[i]) + sqrt(z[i]) + sin(z[i])*cosh(z[i]) + tanh(z[i]) + tan(z[i]/2)
        f4 abs(z[i]) + real(z[i]*a) - imag(z[i])
        c8 z[i] if x[i] > 0 and z[i] != z[0] else 1
        c8 (z[i - 1]*z[i] if i > 0 else x[i]) if y[0] < 9 else a
        c16 w[i]/z[i] - d[i]*w[n - 1 - i] + (1 + 2j)
        c8 (1e25*z[i])/(1e25*z[0])
        """,
}

NUMPY = {name: getattr(np, name) for name in "sin cos tan cosh tanh exp log sqrt floor ceil conj real imag".split()}  # noqa: SIM905
NUMPY |= {"log1p": np.log1p, "expm1": np.expm1}
NUMPY |= {"hypot": np.hypot, "copysign": np.copysign, "fma": lambda a, b, c: a * b + c, "rsqrt": lambda a: a**-0.5}


def inputs(n):
    rng = np.random.default_rng(n)
    arrays = {name: rng.uniform(-1, 1, n) + 1j * rng.uniform(-1, 1, n) for name in "zw"}
    arrays |= {name: rng.uniform(-1, 1, n) for name in "xydh"}
    arrays |= {name: rng.integers(np.iinfo(TYPES[name]).min // 4, np.iinfo(TYPES[name]).max // 4, n) for name in "qs"}
    arrays |= {"k": rng.integers(-9, 10, n), "m": rng.choice([-4, -3, -1, 2, 3, 5], n), "at": rng.integers(0, n, n)}
    arrays |= {"u": rng.integers(0, 2**32, n), "c": rng.integers(-128, 128, n), "b": rng.integers(0, 256, n)}
    arrays = {name: values.astype(TYPES[name]) for name, values in (arrays | {"t": rng.random(n) < 0.5}).items()}
    return arrays | {"wide": rng.random(3 * n + 2, np.float32), "a": np.complex64(0.5 - 2j)}


def evaluated(text, dtype, given, n):
    """With Python's numbers, which have the precision and the range to serve for every type."""
    names = (
        NUMPY
        | {"atan2": np.arctan2, "minimum": min, "maximum": max, "fmax": max, "n": n}
        | {name: value.tolist() for name, value in given.items()}
    )
    return np.array([eval(text, names | {"i": i}) for i in range(n)]).astype(dtype)


def vectorized(s, width, iname="i"):
    if width == 1:
        return s
    return s.split(iname, 3, inner="vec") if width == 3 else s.vectorize(iname, width=width)


def group_case(group, width):
    lines = [line.split(maxsplit=1) for line in GROUPS[group].strip().splitlines()]
    used = set(re.findall(r"\w+", GROUPS[group]))
    args = [lp.GlobalArg(name, kind, shape="n") for name, kind in TYPES.items() if name in used]
    args += [lp.GlobalArg("wide", "f4", shape="3*n + 2")] * ("wide" in used) + [lp.ValueArg("a", "c8")] * ("a" in used)
    args += [lp.GlobalArg(f"out{at}", kind, shape="n") for at, (kind, _) in enumerate(lines)]
    statements = [f"out{at}[i] = {text} {{inames=i}}" for at, (_, text) in enumerate(lines)]
    knl = lp.make_kernel("{[i]: 0<=i<n}", statements, [*args, ...], lang_version=(2018, 2))
    return vectorized(lw.Schedule(knl), width), lines, used


@pytest.mark.parametrize(
    ("group", "width"),
    [*((group, 1) for group in GROUPS), ("accesses", 8), ("functions", 3), ("integers", 4), ("complex", 4)],
)
def test_expressions(device, group, width):
    s, lines, used = group_case(group, width)
    run = s.compile(device)
    for n in (1, 16, 37):
        given = {name: value for name, value in inputs(n).items() if name in used}
        found = run(**given)
        for at, (kind, text) in enumerate(lines):
            expected = evaluated(text, kind, given, n)
            if np.dtype(kind).kind in "fc":
                error = 2e-3 if kind == "f2" else 1e-4 if kind in ("f4", "c8") or "z[" in text else 1e-13
                np.testing.assert_allclose(found[f"out{at}"], expected, rtol=error, atol=error, err_msg=text)
            else:
                np.testing.assert_array_equal(found[f"out{at}"], expected, err_msg=text)


CALLS = {
    **{name: f"{name}(x[i])" for name in "cbrt exp2 expm1 log1p log2 rint trunc".split()},  # noqa: SIM905
    **{f"arc{name}": f"a{name}(x[i])" for name in ("cosh", "sinh")},
    **{name: f"{name}(x[i], i + 2)" for name in ("hypot", "fmod", "copysign", "pow")},
}


@pytest.mark.devices("native", "opencl", "emulator")
def test_a_temporary_takes_the_type_of_its_function(device):
    x, i = np.array([1.3, 2.6, 5.2], "f4"), np.arange(3)
    expected = {text: getattr(np, name)(*(x, i + 2)[: 1 + ("," in text)]) for name, text in CALLS.items()}
    expected |= {"rsqrt(i + 1)": (i + 1) ** -0.5, "atan2(i, 2)": np.arctan2(i, 2), "pow(i, 2)": i**2}
    expected |= {"atanh(1/x[i])": np.arctanh(1 / x), "exp10(x[i])": 10**x, "round(x[i])": [1, 3, 5]}
    expected |= {"fdim(x[i], 2)": [0, 0.6, 3.2], "tgamma(i + 2)": [1, 2, 6], "lgamma(i + 2)": np.log([1, 2, 6])}
    lines = [f"<>t{at} = 1 + {text}\ny[{at}, i] = t{at} - 1" for at, text in enumerate(expected)]
    s = schedule("{[i]: 0<=i<3}", "\n".join(lines), {"x": "3", "y": f"{len(lines)},3"})
    agrees(s, quickest(device), ({"x": x}, {"y": list(expected.values())}))


def test_functions_in_conditions_subscripts_and_reductions(device):
    statements = """
        if abs(x[i]) > 1 and hypot(x[i], 1) < 4
            y[pow(i, 2)] = 1
        end
        total = sum(j, 1 + hypot(x[j], 0.5))
        """
    x = np.array([-3, 0.5, 2, 4], "f4")
    s = schedule("{[i,j]: 0<=i,j<4}", statements, {"x": "4", "y": "10", "total": ""})
    expected = {"y": np.isin(range(10), [0, 4]), "total": np.sum(1 + np.hypot(x, 0.5))}
    agrees(s, quickest(device), ({"x": x}, expected))


@pytest.mark.devices("opencl")
def test_functions_in_a_kernel_that_goes_to_loopys_generator(device):
    x = np.array([-3, 0.5, 2, 4], "f4")
    shapes = {"x": "4", "most": "", "at": ("", "i4")}
    s = schedule("{[i]: 0<=i<4}", "most, at = argmax(i, fma(x[i], x[i], hypot(x[i], 1)), i)", shapes)
    agrees(s, quickest(device), ({"x": x}, {"at": 3}))


@pytest.mark.parametrize("width", [1, 4])
def test_subscripts_that_pass_through_large_numbers(width):
    """The emulator narrows its indices to 32 bits, as a GPU does."""
    rng, i = np.random.default_rng(0), np.arange(70000, 70007)
    keys = {
        "q": rng.integers(-(2**60), 2**60, 7),
        "u": rng.integers(0, 2**32, 7, "u4"),
        "v": rng.integers(2**63, 2**64, 7, "u8"),
    }
    q, u, v = keys.values()
    expected = {"q[i - 70000]": q, "u[i - 70000]*2654435761": u.astype("i8") * 2654435761, "v[i - 70000]": v}
    expected |= {"i*i": i * i, "48271*i": 48271 * i}
    statements = [f"y[{at}, i - 70000] = x[({text}) % 5]" for at, text in enumerate(expected)]
    shapes = {name: ("n - 70000", key.dtype) for name, key in keys.items()} | {"x": "5", "y": "5,n - 70000"}
    s = vectorized(schedule("{[i]: 70000<=i<n}", statements, shapes), width)
    agrees(s, "cuda-cpu", (keys | {"x": np.arange(5, dtype="f4")}, {"y": [key % 5 for key in expected.values()]}))


def test_narrow_terms_are_added_in_32_bits(device):
    shapes = {"b": ("n", "u1"), "total": ("", "i4"), "count": ("", "i4")}
    s = schedule("{[i]: 0<=i<n}", "total = simul_reduce(sum, i, b[i])\ncount = simul_reduce(sum, i, b[i] > 0)", shapes)
    case = {"b": np.full(19, 100, "u1")}, {"total": 1900, "count": 19}
    agrees(s, quickest(device), case)
    agrees(s.chunks("i", 2, 2, length=4).vectorize("i_inner"), "cuda-cpu", case)


def test_an_integer_total_cuts_off_each_fraction(device):
    case = {"x": np.full(5, -0.5, "f4"), "y": np.array([3], "i4")}, {"y": [0]}
    for options in ("", "{atomic}"):
        s = schedule("{[i]: 0<=i<n}", f"y[0] = y[0] + x[i] {options}", {"x": "n", "y": ("1", "i4")})
        agrees(s, quickest(device), case)
        with pytest.raises(lw.IllegalStep, match="lanes"):
            s.vectorize("i", width=4)


def test_idle_lanes_touch_nothing_outside_their_arrays(simulator):
    s, _, used = group_case("accesses", 8)
    _, faults = simulate(s.program("opencl"), {name: value for name, value in inputs(11).items() if name in used}, 200)
    assert faults == []


def test_stores_and_predicates(device):
    statements = """
        back[n - 1 - i] = x[i]
        apart[2*i] = x[i]
        turned[i] = 1j*turned[i]
        mirrored[n - 1 - i] = turned0[i]
        if x[i] > 0
            some[i] = x[i]
            halves[i] = x[i]
        end
        """
    shapes = {"x": "n", "back": "n", "apart": "2*n", "some": "n", "halves": ("n", "f2")}
    shapes |= dict.fromkeys(["turned", "turned0", "mirrored"], ("n", "c8"))
    s = schedule("{[i]: 0<=i<n}", statements, shapes).vectorize("i", width=4)
    for n in (1, 11):
        x, z, old = numbers(n), numbers(n, dtype="c8"), np.full(n, 9, "f4")
        given = {"x": x, "turned": z, "turned0": z, "apart": np.zeros(2 * n, "f4"), "some": old}
        kept = np.where(x > 0, x, old)
        expected = {"back": x[::-1], "apart": np.kron(x, [1, 0]), "turned": 1j * z, "mirrored": z[::-1], "some": kept}
        agrees(s, device, (given | {"halves": old.astype("f2")}, expected | {"halves": kept}))


def test_reductions_over_lanes(device):
    reductions = {
        "total": ("f4", "sum", "x[i]"),
        "least": ("f4", "min", "5 + x[i]"),
        "most": ("i4", "max", "k[i] - 5"),
        "lowest": ("u4", "min", "u[i]"),
        "short": ("i2", "max", "s[i]"),
        "half": ("f2", "min", "h[i]"),
        "times": ("c8", "product", "(1j if x[i] > 0 else 1)*z[0]/z[0]"),
        "count": ("i4", "sum", "1 if x[i] > 0 else 0"),
        "some": ("?", "any", "k[i] == 4"),
    }
    statements = [f"{name} = simul_reduce({op}, i, {term})" for name, (_, op, term) in reductions.items()]
    shapes = {name: ("n", TYPES[name]) for name in "xkuzsh"} | {
        name: ("", kind) for name, (kind, *_) in reductions.items()
    }
    s = schedule("{[i]: 0<=i<n}", statements, shapes).vectorize("i", width=8)
    for n in (1, 29):
        x, k, u = numbers(n), numbers(n, dtype="i4"), np.arange(n, dtype="u4") + 2**31
        expected = {"total": x.sum(), "least": 5 + x.min(), "most": k.max() - 5, "lowest": 2**31, "short": k.max() - 9}
        expected |= {"times": 1j ** (x > 0).sum(), "count": (x > 0).sum(), "some": (k == 4).any(), "half": x.min()}
        agrees(
            s,
            device,
            ({"x": x, "k": k, "u": u, "z": np.ones(n, "c8"), "s": (k - 9).astype("i2"), "h": x.astype("f2")}, expected),
        )


@pytest.mark.parametrize("width", [1, 4])
def test_atomics(device, width):
    statements = """
        counts[at[i]] = counts[at[i]] + 1 {atomic}
        sums[at[i]] = sums[at[i]] - x[i] {atomic}
        peaks[at[i]] = maximum(peaks[at[i]], x[i]) {atomic}
        doubled[0] = 2*doubled[0] + 1 {atomic, inames=i}
        """
    kinds = {"counts": "i4", "sums": "f4", "peaks": "f8", "doubled": "i8"}
    args = [lp.GlobalArg(name, kind, shape=3, for_atomic=True) for name, kind in kinds.items()]
    args += [lp.GlobalArg("x", "f4", shape="n"), lp.GlobalArg("at", "i4", shape="n"), ...]
    s = lw.Schedule(lp.make_kernel("{[i]: 0<=i<n}", statements, args, lang_version=(2018, 2)))
    s = vectorized(s.assume_independent("doubled").split("i", 8, outer="g.0"), width, "i_inner")
    x, at = numbers(13), np.arange(13, dtype="i4") % 3
    expected = {"counts": np.bincount(at), "sums": -np.bincount(at, x), "doubled": [2**13 - 1, 0, 0]}
    expected["peaks"] = [max(0, *x[at == bin_]) for bin_ in range(3)]
    agrees(s, device, ({name: np.zeros(3, kind) for name, kind in kinds.items()} | {"x": x, "at": at}, expected))


def test_reserved_words_as_names(device):
    statements = "<> half = float4[int] + local\nkernel[int] = half*sin(new[int]) + lw_1[int]"
    s = schedule("{[int]: 0<=int<long}", statements, dict.fromkeys(["float4", "new", "lw_1", "kernel"], "long"))
    s = s.with_dtypes({"local": np.float32}).vectorize("int", width=4)
    x = numbers(7)
    agrees(s, device, ({"float4": x, "new": x, "lw_1": x, "local": 2}, {"kernel": (x + 2) * np.sin(x) + x}))


def test_a_repeated_part_is_written_once(device):
    rules = ["f0 := sin(x[i])", *(f"f{n + 1} := f{n}*f{n} - f{n}" for n in range(4))]
    s = schedule("{[i]: 0<=i<n}", [*rules, "y[i] = f4"], {"x": "n", "y": "n"})
    assert s.code().count("sin(") == 1
    assert len(s.code()) < 1000
    y = np.sin(x := numbers(5))
    for _ in range(4):
        y = y * y - y
    agrees(s, device, ({"x": x}, {"y": y}))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x[i] = z[i]", "complex"),
        ("x[i] = 1 if z[i] < z[0] else 0", "no order"),
        ("z[i] = z[x[i]]", "integer|integral"),
        ("x[i] = 1 + sqr(x[i])", "no function 'sqr'.* Did you mean 'sqrt'"),
        ("x[i] = hypot(x[i])", "hypot takes 2"),
    ],
)
def test_what_has_no_meaning(statement, message):
    with pytest.raises(lw.Error, match=message):
        schedule("{[i]: 0<=i<n}", statement, {"x": "n", "z": ("n", "c8")}).code()

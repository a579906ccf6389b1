"""Whole kernels, drawn over loopy's features. Most parts lie in one loop, ``i``, so that a kernel can have several."""

import functools

import islpy as isl
import loopy as lp
import numpy as np
import pymbolic.primitives as p
from constantdict import constantdict
from random_drafts import LANGUAGE, Draft
from random_expressions import COMPLEX, INTEGERS, REALS, SINGLE

WIDE = ("i4", "i8", "f4", "f8")


def arithmetic(d):
    for _ in range(d.rng.randint(2, 4)):
        dtype = d.rng.choice([*INTEGERS, *REALS, *REALS, *COMPLEX])
        value, form = d.expressions.of_type(dtype, d.rng.randint(1, 3)), d.rng.choice(["plain"] * 3 + ["if", "kept"])
        out = f"{d.output(dtype, error=value.error, is_passed=form == 'if')}[{d.i}]"
        if form == "if":
            d.say(f"if {d.expressions.fitting(lambda: d.expressions.test(1))}", f"{out} = {value.text}", "end")
        elif form == "kept":
            d.say(f"<{np.dtype(dtype)}> {(kept := d.name('t'))} = {value.text}", f"{out} = {kept}")
        else:
            d.say(f"{out} = {value.text}")


def inferred_types(d):
    value = d.expressions.of_type(d.rng.choice(["f4", "f4", "c8"]), d.rng.randint(1, 2))
    error = max(value.error, SINGLE * value.size * (value.error > 0))
    d.say(f"<> {(kept := d.name('t'))} = {value.text}", f"{d.output(None, error=error)}[{d.i}] = {kept}")


def _rows(d, dtype, kind="any"):
    """A matrix, a loop along its rows, and the element."""
    m = d.size("m", [1, 3, 4, 7])
    k = d.loop("k", m)
    return m, k, f"{d.array(dtype, (d.n, m), kind)}[{d.i}, {k}]"


def reduction(d):
    operation = d.rng.choice(["sum", "product", "min", "max"])
    dtype = d.rng.choice([*WIDE, "u4", *(COMPLEX if operation == "sum" else ())])
    _, k, element = _rows(d, dtype, "few" if operation == "product" else "any")
    d.say(f"{d.output(d.rng.choice([dtype, None]))}[{d.i}] = {operation}({k}, {element})")


def _pair_dtype(d):
    """loopy gives all such reductions in a kernel the types of the last."""
    dtype = d.rng.choice(WIDE)
    d.pair_dtype = d.pair_dtype or dtype
    return d.pair_dtype


def argmax(d):
    _, k, element = _rows(d, dtype := _pair_dtype(d), "few")
    index = d.rng.choice([k, k, f"2*{k} + {d.i}"])
    outputs = f"{d.output(d.rng.choice([dtype, None]))}[{d.i}], {d.output('i4')}[{d.i}]"
    d.say(f"{outputs} = {d.rng.choice(['argmin', 'argmax'])}({k}, {element}, {index})")


def segmented_reduction(d):
    m, k, element = _rows(d, dtype := _pair_dtype(d), "few")
    flags, operation = d.array("i4", (d.n, m), "flags"), d.rng.choice(["sum", "product"])
    outputs = f"{d.output(dtype)}[{d.i}], {d.output('i4')}[{d.i}]"
    d.say(f"{outputs} = reduce(segmented({operation}), {k}, {element}, {flags}[{d.i}, {k}])")


def scan(d):
    m, dtype = d.size("m", [1, 3, 6]), d.rng.choice(WIDE)
    j, k, a = d.name("j"), d.name("k"), d.array(dtype, (d.n, m), "few")
    d.domains.append(f"{{[{j}, {k}]: 0 <= {j} < {m} and 0 <= {k} <= {j}}}")
    out, element = f"{d.output(dtype, (d.n, m))}[{d.i}, {j}]", f"{a}[{d.i}, {k}]"
    if (operation := d.rng.choice(["sum", "max", "segmented"])) == "segmented":
        flags, seen = d.array("i4", (d.n, m), "flags"), d.output("i4", (d.n, m))
        d.say(f"{out}, {seen}[{d.i}, {j}] = reduce(segmented(sum), {k}, {element}, {flags}[{d.i}, {k}])")
        d.features.append("segmented scan")
    else:
        d.say(f"{out} = {operation}({k}, {element})")
    if d.parts == [scan] and d.rng.random() < 0.7:
        d.edits.append(lambda unit: lp.realize_reduction(lp.infer_unknown_types(unit), force_scan=True))


def callee(d):
    """It takes a slice and a scalar by position, and gives a slice and perhaps a number."""
    rng, dtype, length = d.rng, d.rng.choice(WIDE), d.rng.randint(2, 4)
    function, start, step = f"callee{len(d.callees)}", rng.randint(0, 3), rng.choice([1, 1, 2])
    # It may share names with the caller.
    x, y, k, s = rng.choice([("x", "y", "k", "s"), ("x", "y", d.i, d.n)])
    args = [lp.GlobalArg(x, dtype, shape=length), lp.ValueArg(s, np.int32), lp.GlobalArg(y, dtype, shape=length)]
    body = [rng.choice([f"{y}[{k}] = {s}*{x}[{length - 1} - {k}] + {k}", f"<> t = {x}[{k}] - {s}\n{y}[{k}] = t*t"])]
    a, read, written = d.array(dtype, (d.n, start + step * length)), d.loop("r", length), d.loop("w", length)
    shift = rng.randint(0, 2)
    out = d.output(dtype, (d.n, length + shift), is_passed=shift > 0)
    targets = [f"[{written}]: {out}[{d.i}, {written} + {shift}]"]
    if rng.random() < 0.5:
        args.append(lp.GlobalArg("total", dtype, shape=()))
        body.append(f"total = sum(l, {x}[l])")
        targets.append(f"[]: {d.output(dtype)}[{d.i}]")
        d.features.append("several results")
    domains = [f"{{[{name}]: 0 <= {name} < {length}}}" for name in [k, "l"][: len(targets)]]
    d.callees.append(lp.make_function(domains, "\n".join(body), args, name=function, **LANGUAGE))
    scalar = rng.choice(["3", d.i, f"{d.i} + {d.n}", d.leaf("i4", "count").text])
    d.say(f"{', '.join(targets)} = {function}([{read}]: {a}[{d.i}, {start} + {step}*{read}], {scalar})")


def separate_axis(d):
    count, dtype = d.rng.randint(2, 3), d.rng.choice(WIDE)
    axis, a = d.loop("d", count), d.array(dtype, (count, d.n), dim_tags="sep,c")
    parts = np.empty(count, object)
    parts[:] = [row.copy() for row in d.values[a]]
    d.values[a] = parts
    d.edit(lp.tag_inames, {axis: "unr"})
    if d.rng.random() < 0.5:
        d.say(f"{d.output(dtype)}[{d.i}] = sum({axis}, {a}[{axis}, {d.i}]*({axis} + 1))")
    else:
        d.say(f"{d.output(dtype, (count, d.n), dim_tags='sep,c')}[{axis}, {d.i}] = {a}[{axis}, {d.i}] + {axis}")


def vector_axis(d):
    lanes, dtype = d.rng.choice([2, 4]), d.rng.choice(WIDE)
    lane, a = d.loop("v", lanes), d.array(dtype, (d.n, lanes), dim_tags="c,vec")
    tag, factor = d.rng.choice(["vec", "unr"]), d.leaf(dtype, "positive").text
    d.edit(lp.tag_inames, {lane: tag})
    out = d.output(dtype, (d.n, lanes), is_passed=True, dim_tags="c,vec")
    d.say(f"{out}[{d.i}, {lane}] = {a}[{d.i}, {lane}]*{factor} + {a}[{d.i}, {lane}]")


@functools.cache
def _struct(formats):
    """Its dtype, and the C that declares it."""
    from pyopencl.tools import dtype_to_ctype, get_or_register_dtype

    name = f"drawn_{'_'.join(formats)}"
    dtype = get_or_register_dtype(name, np.dtype([(f"m{at}", form) for at, form in enumerate(formats)], align=True))
    return dtype, f"typedef struct {{ {' '.join(f'{dtype_to_ctype(dtype[m])} {m};' for m in dtype.names)} }} {name};"


def struct(d):
    dtype, declaration = _struct(tuple(d.rng.choices([*WIDE, "i1", "u2"], k=d.rng.randint(2, 3))))
    d.options.setdefault("preambles", []).append((f"00_{declaration}", declaration))
    d.values[a := d.name("a")] = values = np.zeros(d.values[d.n], dtype)
    d.args.append(lp.GlobalArg(a, dtype, shape=d.n))
    for member in dtype.names:
        values[member] = d.numbers(dtype[member], (d.n,))
    d.say(f"{d.output('f8')}[{d.i}] = {a}[{d.i}].m0 + {a}[{d.i}].m1")
    if d.rng.random() < 0.6:
        out, kept = d.output(dtype), d.name("t")
        d.say(f"<> {kept} = {a}[{d.i}]", f"{out}[{d.i}] = {kept}", f"{out}[{d.i}].m1 = {d.i} + 1")


def base_storage(d):
    """Two arrays take turns in one storage, or the second shows what was put into the first."""
    dtype, length, storage = d.rng.choice(WIDE), d.rng.randint(2, 4), d.name("pool")
    first, second, loops = d.name("t"), d.name("t"), [d.loop("j", length) for _ in range(4)]
    shared = {"shape": (length,), "base_storage": storage, "address_space": lp.AddressSpace.PRIVATE}
    d.args += [lp.TemporaryVariable(name, dtype, **shared) for name in (first, second)]
    one, two = (d.output(dtype, (d.n, length)) for _ in range(2))
    d.say(
        f"{first}[{loops[0]}] = {d.exact(dtype)} + {loops[0]}",
        f"{one}[{d.i}, {loops[1]}] = {first}[{length - 1} - {loops[1]}]",
        f"{second}[{loops[2]}] = {d.exact(dtype)} - {loops[2]}",
        f"{two}[{d.i}, {loops[3]}] = {second}[{length - 1} - {loops[3]}]",
    )
    if lp.allocate_temporaries_for_base_storage not in d.edits:
        d.edits.append(lp.allocate_temporaries_for_base_storage)


class _Polynomial(lp.ScalarCallable):
    """``x*y + GAIN``, from a preamble."""

    def with_types(self, arg_id_to_dtype, callables):
        if (dtype := arg_id_to_dtype.get(0)) is None or arg_id_to_dtype.get(1) is None:
            return self.copy(arg_id_to_dtype=constantdict(arg_id_to_dtype)), callables
        types = constantdict(dict.fromkeys((-1, 0, 1), dtype))
        return self.copy(name_in_target=f"polynomial_{dtype.numpy_dtype}", arg_id_to_dtype=types), callables

    def generate_preambles(self, target):
        kind = {"int32": "int", "int64": "long", "float32": "float", "float64": "double"}[self.name_in_target[11:]]
        yield "60_gain", "#ifndef GAIN\n#define GAIN 1\n#endif"
        yield f"61_{kind}", f"static inline {kind} {self.name_in_target}({kind} x, {kind} y) {{ return x*y + GAIN; }}"


def _with_polynomial(unit):
    return lp.register_callable(unit, "polynomial", _Polynomial("polynomial"))


def _build_options(d):
    if d.rng.random() < 0.5:
        options = d.rng.choice([["-DGAIN=5"], ["-D", "GAIN=3", "-cl-mad-enable"]])
        d.edits.append(lambda unit: lp.set_options(unit, build_options=options))
        d.features.append("build options")


def custom_callable(d):
    dtype = d.rng.choice(WIDE)
    x, y = (d.leaf(dtype, kind).text for kind in ("nonzero", "positive"))
    d.say(f"{d.output(dtype)}[{d.i}] = 2*polynomial({x}, {y})")
    if _with_polynomial not in d.edits:
        d.edits.insert(0, _with_polynomial)
    _build_options(d)


def c_instruction(d):
    """C text is the user's own, so it holds none of the awkward names."""
    awkward, d.awkward = d.awkward, []
    dtype, counter = d.rng.choice(WIDE), d.name("c")
    a, out = d.array(dtype, (d.n,)), d.output(dtype)
    d.awkward = awkward
    d.options.setdefault("preambles", []).append(("60_gain", "#ifndef GAIN\n#define GAIN 1\n#endif"))
    text = f"{out}[{counter}] = {a}[{counter}] > 0 ? GAIN * {a}[{counter}] : (signed) sizeof({counter}) - {counter};"
    place = p.Variable(d.n) - 1 - p.Variable(d.i)
    variables = {"read_variables": frozenset([a]), "assignees": [p.Variable(out)[place]]}
    d.raw.append(lp.CInstruction([(counter, place)], text, within_inames=frozenset([d.i]), **variables))
    _build_options(d)


def assumption(d):
    """loopy takes what is assumed to be positive to need no rounding down."""
    s = d.scalar(np.int32(d.rng.choice([2, 4, 6])))
    fact = d.rng.choice([f"{s} >= 1", f"{s} mod 2 = 0 and {s} > 0", f"0 < {s} < 7 and {d.n} >= 1"])
    d.edit(lp.assume, isl.BasicSet(f"[{s}, {d.n}] -> {{: {fact}}}"))
    x = d.leaf("i4", "nonzero").text
    d.say(f"{d.output('i4')}[{d.i}] = {x} // {s} + {d.i} % {s} + ({s} - 3) // 2")


def conflict_groups(d):
    """The groups share a temporary, and their priorities say which of them has the last word."""
    dtype, kept, d.options["seq_dependencies"] = d.rng.choice(WIDE), d.name("t"), False
    last, priorities = d.output(dtype), d.rng.sample(range(1, 9), 2)
    d.say(f"<{np.dtype(dtype)}> {kept} = 0 {{id=clear}}")
    for own, other, priority in zip(("one", "two"), ("two", "one"), priorities, strict=True):
        group = f"groups={own}, conflicts={other}, priority={priority}"
        d.say(
            f"{kept} = {d.exact(dtype)} {{id=set_{own}, dep=clear, {group}}}",
            f"{d.output(dtype)}[{d.i}] = {kept} {{id=use_{own}, dep=set_{own}, {group}}}",
        )
    d.say(f"{last}[{d.i}] = {kept} {{dep=use_one:use_two}}")


def _over_the_grid(d, items=4):
    d.edit(lp.split_iname, d.i, items, outer_tag="g.0", inner_tag="l.0")


def across_barriers(d):
    """Work-items swap values through a global array, and keep others of their own across the barrier."""
    dtype, kept, swapped = d.rng.choice(WIDE), d.name("t"), d.name("t")
    d.args.append(lp.TemporaryVariable(swapped, dtype, shape=(d.n,), address_space=lp.AddressSpace.GLOBAL))
    d.say(
        f"<{np.dtype(dtype)}> {kept} = {d.exact(dtype)}",
        f"{swapped}[{d.i}] = {d.exact(dtype)}",
        "... gbarrier",
        f"{d.output(dtype)}[{d.i}] = {kept} + {swapped}[{d.n} - 1 - {d.i}]",
    )
    _over_the_grid(d)
    d.edits.append(lambda unit: lp.save_and_reload_temporaries(lp.linearize(lp.preprocess_kernel(unit))))
    d.edits.append(lambda unit: unit.with_kernel(lp.get_one_linearized_kernel(unit["drawn"], unit.callables_table)))


def across_work_items(d):
    """A reduction in which the work-items of a group take part, ties and all."""
    dtype, length = d.rng.choice(WIDE), d.rng.choice([2, 5, 8])
    k, a, operation = (
        d.loop("k", length),
        d.array(dtype, (d.n, length), "few"),
        d.rng.choice(["argmin", "argmax", "sum"]),
    )
    if operation == "sum":
        d.say(f"{d.output(dtype)}[{d.i}] = sum({k}, {a}[{d.i}, {k}])")
    else:
        d.say(f"{d.output(dtype)}[{d.i}], {d.output('i4')}[{d.i}] = {operation}({k}, {a}[{d.i}, {k}], {k})")
    d.edit(lp.tag_inames, {d.i: "g.0", k: "l.0"})


MIXED = {
    arithmetic: 20, inferred_types: 6, reduction: 2, argmax: 3, segmented_reduction: 2, scan: 3, callee: 4,
    separate_axis: 2, vector_axis: 1, struct: 1, base_storage: 2, custom_callable: 2, c_instruction: 2, assumption: 2,
}  # fmt: skip
"""The parts that can share a kernel, with their weights."""
ALONE = {conflict_groups: 2, across_barriers: 1, across_work_items: 1}
ONLY_OPENCL = {vector_axis, struct, across_barriers, across_work_items}


def draw_parts(rng):
    parts = rng.choices([*MIXED, *ALONE], [*MIXED.values(), *ALONE.values()])
    if parts[0] in MIXED and rng.random() < 0.4:
        parts += rng.choices([*MIXED], [*MIXED.values()])
    return parts


def draw(seed, is_plain=False):
    d = Draft(seed, is_plain, draw_parts)
    parts = d.parts
    for part in parts:
        d.features.append(part.__name__.replace("_", " "))
        part(d)
    if parts[0] in MIXED and scan not in parts and (form := d.rng.random()) < 0.2:
        d.features.append("split")
        if form < 0.1 and base_storage not in parts:
            d.edit(lp.split_iname, d.i, 4, outer_tag="g.0")
        else:
            d.edit(lp.split_iname, d.i, 2, inner_tag="unr")
    return d.finish(needs_opencl=not ONLY_OPENCL.isdisjoint(parts))

"""The user's own C, on every target: instructions, functions, symbols and preambles."""

import loopy as lp
import numpy as np
import pytest
from constantdict import constantdict
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")

LOOP = "{[i]: 0<=i<n}"
DEFINITIONS = {
    "soft": "inline float soft(float x, uint by) { return x / (by + fabs(x)); }",
    "halves": """
        __constant int ten[1] = {10};
        int halves(int x, int *rest)
        {
          *rest = x % ten[0];
          return x / ten[0];
        }
    """,
    "turned": "cfloat_t turned(cfloat_t z) { return cfloat_mul(z, cfloat_new(0, 1)); }",
}
SIGNATURES = {
    "soft": {-1: "f4", 0: "f4", 1: "u4"},
    "halves": {-2: "i4", -1: "i4", 0: "i4"},
    "turned": {-1: "c8", 0: "c8"},
}


class Own(lp.ScalarCallable):
    def with_types(self, arg_id_to_dtype, context):
        types = constantdict({at: lp.to_loopy_type(np.dtype(name)) for at, name in SIGNATURES[self.name].items()})
        return self.copy(name_in_target=self.name, arg_id_to_dtype=types), context

    def generate_preambles(self, target):
        yield f"20_{self.name}", DEFINITIONS[self.name]


def with_functions(s, *names):
    knl = s.kernel
    for name in names:
        knl = lp.register_callable(knl, name, Own(name))
    return lw.Schedule(knl)


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("width", [1, 4])
def test_functions_symbols_and_generated_preambles(device, width):
    statements = ["y[i] = 2*soft(x[i] + 1, i + 1) * GAIN", "<> tens, <> ones = halves(7*i)", "k[i] = 100*ones + tens"]

    def gain(knl, name):
        return (lp.to_loopy_type(np.float32), "the_gain") if name == "GAIN" else None

    def preambles(info):
        yield "gain", f"#define the_gain {len(info.seen_functions) + 1}.0f"

    options = {"symbol_manglers": [gain], "preamble_generators": [preambles]}
    args = [lp.GlobalArg("x,y", "f4", shape="n"), lp.GlobalArg("k", "i4", shape="n"), lp.ValueArg("n", "i4")]
    s = lw.Schedule(
        lp.make_kernel(LOOP, "\n".join(["for i", *statements, "end"]), args, lang_version=(2018, 2), **options)
    )
    s, x, i = with_functions(s, "soft", "halves"), numbers(7), np.arange(7)
    expected = {"y": 6 * (x + 1) / (i + 1 + abs(x + 1)), "k": 7 * i % 10 * 100 + 7 * i // 10}
    agrees(s.vectorize("i", width=width) if width > 1 else s, quickest(device), ({"x": x}, expected))


@pytest.mark.devices("native", "opencl", "emulator")
def test_complex_numbers_have_pyopencls_types(device):
    pytest.importorskip("pyopencl")
    statements = ["w[i] = turned(z[i] + 1)", lp.CInstruction("i", "y[i] = z[i].imag;", ["z"], "y[i]")]
    s, z = schedule(LOOP, statements, {"z": ("n", "c8"), "w": ("n", "c8"), "y": "n"}), numbers(5, dtype="c8")
    agrees(with_functions(s, "turned"), quickest(device), ({"z": z}, {"w": 1j * (z + 1), "y": z.imag}))


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("tag", ["for", "ilp", "vec"])
def test_an_instruction_sees_variables_as_loopy_declares_them(device, tag):
    code = """
    // t and i stay as they are in a comment, and in "a string".
    t = 32 - clz(i) + popcount(n);
    new[i] = sizeof(i) + sizeof(n) + sizeof("t");
    """
    own = lp.CInstruction("i", code, ["n"], "t; new[i]", id="own")
    args = [lp.GlobalArg("y,new", "i4", shape="n"), lp.ValueArg("n", "i4"), lp.TemporaryVariable("t", "i4", shape=())]
    knl = lp.make_kernel(LOOP, [own, "y[i] = t {dep=own}"], args, lang_version=(2018, 2))
    s = lw.Schedule(lp.split_iname(knl, "i", 4, inner_tag=tag))
    agrees(s, quickest(device), ({"n": 7}, {"y": [i.bit_length() + 3 for i in range(7)], "new": 10}))


def test_what_a_target_lacks_is_named(device):
    s = schedule(LOOP, [lp.CInstruction("i", "y[i] = get_global_size(0);", assignees="y[i]")], {"y": "n"})
    with pytest.raises(lw.Error, match="get_global_size"):
        s.compile(device)(n=3)


@pytest.mark.devices("native", "opencl", "emulator")
def test_a_variable_may_have_the_name_of_a_macro_or_a_function(device):
    macros = "M_PI M_E_F FLT_MAX INT_MIN CHAR_BIT MAXFLOAT CLK_RGBA cl_khr_fp64"
    names = f"{macros} image2d_t _Bool as_int min u_min_ half4".split()
    statements = [f"{name}[i] = dot[i] + step[i] + {number}" for number, name in enumerate(names)]
    values = {"initializer": np.array([1, 2], "f4"), "read_only": True, "address_space": lp.AddressSpace.GLOBAL}
    args = [
        lp.GlobalArg(",".join(names), "f4", shape=2),
        *(lp.TemporaryVariable(n, shape=lp.auto, **values) for n in ("dot", "step")),
    ]
    s = lw.Schedule(lp.make_kernel("{[i]: 0<=i<2}", statements, args, lang_version=(2018, 2)))
    agrees(s, device, ({}, {name: [2 + number, 4 + number] for number, name in enumerate(names)}))


def random_numbers(name, word, key_width):
    """For the counter (i, 0, 0, 0) and a key of zeros: four words, and then four floats and four doubles."""
    statements = f"""
    for i
        <> key = make_{word}{key_width}({", ".join("0" * key_width)})
        <> words, <> second = {name}(make_{word}4(i, 0, 0, 0), key)
        <> floats, <> third = {name}_f32(second, key)
        <> doubles, <> fourth = {name}_f64(third, key)
        w[i] = words
        f[i] = floats
        d[i] = doubles
    end
    """
    return lp.make_kernel("{[i]: 0<=i<3}", statements, lang_version=(2018, 2))


RANDOM = {
    ("philox4x32", "uint", 2): 0x6627E8D5,
    ("philox4x64", "ulong", 2): 0x16554D9ECA36314C,
    ("threefry4x32", "uint", 4): 0x9C6CA96A,
    ("threefry4x64", "ulong", 4): 0x09218EBDE6C85537,
}
"""Each with its first word for a counter and a key of zeros, as its authors publish it."""


@pytest.mark.parametrize("generator", RANDOM)
def test_random_numbers_are_the_published_ones(device, generator):
    assert lw.Schedule(random_numbers(*generator)).compile(device)()["w"]["s0"][0] == RANDOM[generator]


def test_random_numbers_are_loopys_on_every_target(native, opencl, emulator, queue):
    knl = lp.set_options(random_numbers("philox4x32", "uint", 2), return_dict=True)
    _, expected = knl.executor(queue.context)(queue, out_host=True)
    for device in (native, opencl, emulator):
        found = lw.Schedule(knl).vectorize("i", width=2).compile(device)()
        assert all(found[name].tobytes() == expected[name].tobytes() for name in "wfd")


@pytest.mark.devices("opencl", "emulator")
def test_a_keyword_in_the_users_c_is_no_variable(device):
    own = lp.CInstruction("i", "y[i] = (float) ((int) (1.5f * i));", assignees="y[i]")
    s = schedule("{[i]: 0<=i<int}", [own, "float[i] = i"], {"y": "int", "float": "int"})
    agrees(s, quickest(device), ({"int": 3}, {"y": [0, 1, 3], "float": [0, 1, 2]}))


@pytest.mark.devices("opencl", "emulator")
def test_a_size_may_have_the_name_of_one_of_our_helpers(device):
    domain = "{[i]: 0<=i<index and i<floor_div + load + position}"
    s = schedule(domain, "y[i] = x[(i - 5) // load % 2]", {"x": "2", "y": "index"}).vectorize("i", width=2)
    sizes = {"index": 4, "floor_div": 1, "load": 3, "position": 9}
    agrees(s, quickest(device), ({"x": np.array([5, 7], "f4"), **sizes}, {"y": [5, 5, 7, 7]}))

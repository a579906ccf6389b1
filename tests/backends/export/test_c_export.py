"""Exports of the native device, built and run as their users will: with no Loopwright."""

import dataclasses
import functools
import importlib.util
import json
import os
import platform
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import loopy as lp
import numpy as np
import portfolios
import pytest
from c_programs import run

import loopwright as lw
from loopwright.backends.devices import resolve
from loopwright.backends.export.formats import render, write
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.program import Array
from loopwright.cli import main

pytestmark = pytest.mark.slow

NAMES = ("gemm", "dot", "cauchy")
STRICT = ["-Wall", "-Wextra", "-Werror"]
MANUAL = (Path(__file__).parents[3] / "docs" / "export.md").read_text(encoding="utf-8")

OPENING = r"""
#include <stdio.h>
#include <stdlib.h>
#define CHECK(condition) do { if (!(condition)) { printf("false: %s\n", #condition); exit(1); } } while (0)
"""

FILES = r"""
static void *load(const char *path, size_t bytes)
{
  void *data = calloc(bytes, 1);
  FILE *file = fopen(path, "rb");
  if (file) { CHECK(fread(data, 1, bytes, file) == bytes); fclose(file); }
  return data;
}

static void save(const char *path, void *data, size_t bytes)
{
  FILE *file = fopen(path, "wb");
  CHECK(fwrite(data, 1, bytes, file) == bytes);
  fclose(file);
  free(data);
}
"""

SMALL_KERNELS = """
  flips_plan flips;
  int32_t u[5] = {0, 1, 2, 3, 4}, v[5];
  CHECK(flips_create(&flips, -1) == flips_BAD_ARGUMENT);
  CHECK(flips_create(&flips, 2) == 0);
  CHECK(flips_launch(&flips, u, v, 5, 3) == 0);
  CHECK(u[0] == 7 && u[1] == 6 && u[4] == 3);
  CHECK(flips_launch(&flips, u, v, 5, 101) == flips_NO_VARIANT && u[0] == 7);
  CHECK(flips_select(&flips, 5, 101) == -1 && flips_select(&flips, 5, 100) == 0);
  CHECK(flips_launch(&flips, NULL, v, 5, 3) == flips_BAD_ARGUMENT);
  CHECK(flips_launch(&flips, NULL, NULL, 0, 3) == 0);
  flips_destroy(&flips);
  flips_destroy(&flips);
  CHECK(flips_launch(&flips, u, v, 5, 3) == flips_BAD_ARGUMENT && flips_select(&flips, 5, 3) == -1);

  odd_plan odd;
  odd_complex64 single = {1, 2};
  odd_complex128 twice = {10, 20}, out[2];
  uint16_t halves[2] = {0x3c00, 0x4000};
  CHECK(odd_create(&odd, 0) == 0);
  CHECK(odd_launch(&odd, -3, single, 60000, 0.5f, twice, 1, (int64_t) 1 << 40, halves, out) == 0);
  CHECK(out[0].re == 1099511627776.0 + 60009.5 && out[0].im == 22 && out[1].re == out[0].re + 0.5);
  odd_destroy(&odd);
"""


@functools.cache
def native():
    return resolve("native")


def kernel(name, domain, statements, arguments, **options):
    knl = lp.make_kernel(domain, statements, arguments, name=name, lang_version=(2018, 2), **options)
    return lw.Schedule(knl, device=native())


def alone(schedule):
    return portfolios.in_order(native(), schedule.program("c"))


@functools.cache
def flips():
    """A host loop, and an assumption."""
    statements = "for t\nv[i] = u[n-1-i] + 1\n... gbarrier\nu[j] = v[j]\n... gbarrier\nend"
    arguments = [lp.GlobalArg("u,v", "int32", "n"), lp.ValueArg("n,steps", "int32")]
    domain, options = "{[t,i,j]: 0<=t<steps and 0<=i,j<n}", {"assumptions": "steps <= 100", "seq_dependencies": True}
    return alone(kernel("flips", domain, statements, arguments, **options).split("i", 2, outer="g.0"))


ODD = {
    "EXIT_FAILURE": "int8",
    "plan": "complex64",
    "INT32_MAX": "uint16",
    "s": "float16",
    "MAP_SHARED": "complex128",
    "status": "bool",
    "int": "int64",
}


@functools.cache
def odd():
    """Scalars of many types, with the names of macros and of the export's own variables."""
    arguments = [lp.ValueArg(name, dtype) for name, dtype in ODD.items()]
    arguments += [lp.GlobalArg("free", "float16", 2), lp.GlobalArg("RAND_MAX", "complex128", 2)]
    statement = "RAND_MAX[i] = MAP_SHARED + plan + EXIT_FAILURE + INT32_MAX + status + int + s * free[i]"
    return alone(kernel("odd", "{[i]: 0<=i<2}", statement, arguments))


def installed(program):
    return program if shutil.which(program) else pytest.skip(f"{program} is not installed")


def needs(cc, folder, *flags):
    """Skips unless an empty program can be built with these flags, and runs."""
    command = [cc, *flags, "-x", "c", "-", "-o", folder / "probe"]
    built = subprocess.run(command, input=b"int main(void) { return 0; }", capture_output=True)
    if built.returncode or subprocess.run(folder / "probe", capture_output=True).returncode:
        pytest.skip(f"{cc} lacks a working library for {' '.join(flags)}")


@pytest.fixture(params=["gcc", "clang"])
def cc(request):
    return installed(request.param)


def recommended():
    """The flags that a header's comment gives."""
    flags = re.search(r"cc -c flips\.c (.*)", render(flips(), ".h"))[1]
    return (flags if platform.machine() == "x86_64" else flags.replace("-march", "-mcpu")).split()


def simulate(folder, *command):
    """Builds one program from five exports, runs it, and checks all that it computes."""
    lines, results = [], []
    for name in NAMES:
        portfolio = portfolios.library(name, native())
        write(portfolio, folder / f"{name}.c", name)
        lines += [f"{name}_plan {name};", f"CHECK({name}_create(&{name}, 3) == 0);"]
        for number, problem in enumerate(portfolios.cases(name)):
            inputs, values, saves, outputs = problem.inputs(), [], [], {}
            arrays = problem.reference(**inputs) | inputs
            for argument in portfolio.interface.arguments:
                if not isinstance(argument, Array):
                    values.append(str(problem.sizes[argument.name]))
                    continue
                data, file = np.asarray(arrays[argument.name], argument.dtype), f"{name}{number}_{argument.name}"
                if argument.name in inputs:
                    data.tofile(folder / file)
                if argument.is_output:
                    outputs[argument.name] = folder / file, data
                lines.append(f'void *{file} = load("{file}", {data.nbytes});')
                saves.append(f'save("{file}", {file}, {data.nbytes});')
                values.append(file)
            lines += [f"CHECK({name}_launch(&{name}, {', '.join(values)}) == 0);", *saves]
            results.append((problem, outputs))
        lines.append(f"{name}_destroy(&{name});")
    write(flips(), folder / "flips.h")
    write(odd(), folder / "odd.h")
    names = (*NAMES, "flips", "odd")
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    body = "\n".join(lines) + SMALL_KERNELS
    (folder / "sim.c").write_text(f"{OPENING}{includes}{FILES}\nint main(void)\n{{\n{body}return 0;\n}}\n")
    run(folder, *command, "sim.c", *(f"{name}.c" for name in names), "-lm")
    run(folder, "./a.out")
    for problem, outputs in results:
        found = {name: np.fromfile(file, like.dtype).reshape(like.shape) for name, (file, like) in outputs.items()}
        portfolios.assert_right(problem, found)


def test_the_cases_have_what_they_are_here_for():
    gemm = portfolios.library("gemm", native())
    three = dataclasses.replace(native(), compute_units=3)
    assert {gemm.choose(problem.sizes, three) for problem in portfolios.cases("gemm")} == {0, 1}
    assert portfolios.library("dot", native()).interface.temporaries
    assert flips().interface.launches[0].counter == "t"


def test_a_program_is_right_with_no_flags(cc, tmp_path):
    simulate(tmp_path, cc)
    for standard in ("gnu99", "c11"):
        run(tmp_path, cc, f"-std={standard}", *STRICT, "-fsyntax-only", *tmp_path.glob("*.c"))
    run(tmp_path, cc, "-std=c99", "-pedantic", *STRICT, "-fsyntax-only", "sim.c")


def test_a_program_is_right_and_free_of_warnings_with_the_recommended_flags(cc, tmp_path):
    needs(cc, tmp_path, "-fopenmp")
    simulate(tmp_path, cc, "-std=c11", *STRICT, *recommended())


def test_a_program_is_clean_under_the_sanitizers(tmp_path):
    flags = ["-fopenmp", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    needs(installed("gcc"), tmp_path, *flags)
    simulate(tmp_path, "gcc", *flags)


def test_a_cpp_caller_selects_as_the_dispatcher_does(cc, tmp_path):
    needs(cc, tmp_path, "-fopenmp")
    cpp = installed({"gcc": "g++", "clang": "clang++"}[cc])
    portfolio, rng = portfolios.library("gemm", native()), random.Random(0)
    names = portfolio.interface.size_names
    sizes = [{name: round(2 ** rng.uniform(0, 12)) for name in names} for _ in range(100)]
    sizes += [known["sizes"] for known in portfolio.selector["known"]]
    write(portfolio, tmp_path / "gemm.h")
    calls = "".join(f'printf("%d ", gemm_select(&plan, {", ".join(str(at[n]) for n in names)}));\n' for at in sizes)
    (tmp_path / "main.cpp").write_text(
        f'{OPENING}#include "gemm.h"\n#include "gemm.h"\nint main(int, char **words) {{\n'
        f"gemm_plan plan;\nCHECK(gemm_create(&plan, atoi(words[1])) == 0);\n{calls}"
        "const float a[] = {1, 2}, b[] = {3, 4};\nfloat c;\n"
        "CHECK(gemm_launch(&plan, a, b, &c, 2, 1, 1) == 0 && c == 11);\ngemm_destroy(&plan);\n}\n"
    )
    run(tmp_path, cc, "-fopenmp", "-c", "gemm.c")
    run(tmp_path, cpp, "-std=c++11", "-pedantic", *STRICT, "-fopenmp", "main.cpp", "gemm.o")
    chosen = {}
    for asked, units in ((1, 1), (native().compute_units, native().compute_units), (0, 48)):
        chosen[units] = [portfolio.choose(at, dataclasses.replace(native(), compute_units=units)) for at in sizes]
        printed = run(tmp_path, "./a.out", str(asked), env={**os.environ, "OMP_NUM_THREADS": "48"})
        assert list(map(int, printed.split())) == chosen[units]
    assert chosen[1] != chosen[48]


def test_the_manuals_fortran_runs(tmp_path):
    write(portfolios.library("gemm", native()), tmp_path / "gemm.c")
    (tmp_path / "sim.f90").write_text(re.search(r"```fortran\n(.*?)```", MANUAL, re.DOTALL)[1])
    run(tmp_path, installed("gcc"), "-c", "gemm.c")
    run(tmp_path, installed("gfortran"), "-std=f2008", "sim.f90", "gemm.o")
    assert float(run(tmp_path, "./a.out")) == 300


def test_a_failed_allocation_is_reported_and_the_plan_lives_on(cc, tmp_path):
    arguments = [lp.GlobalArg("out", "float64", 1), lp.ValueArg("n", "int64")]
    arguments.append(lp.TemporaryVariable("big", "float64", ("n", "n"), address_space=lp.AddressSpace.GLOBAL))
    statements = "big[i,j] = i + j\n... gbarrier\nout[0] = sum(k, big[k,k])"
    trace = alone(kernel("trace", "{[i,j,k]: 0<=i,j,k<n}", statements, arguments, seq_dependencies=True))
    write(trace, tmp_path / "t.c")
    (tmp_path / "sim.c").write_text(
        f'{OPENING}#include "t.h"\nint main(void) {{\ntrace_plan plan;\ndouble out;\n'
        "CHECK(trace_create(&plan, 0) == 0);\n"
        "CHECK(trace_launch(&plan, &out, 3) == 0 && out == 6);\n"
        "CHECK(trace_launch(&plan, &out, 1 << 28) == trace_NO_MEMORY);\n"
        "CHECK(trace_launch(&plan, &out, (int64_t) 1 << 32) == trace_NO_MEMORY);\n"
        "CHECK(trace_launch(&plan, &out, 600) == 0 && out == 600 * 599);\n"
        "trace_destroy(&plan);\n}\n"
    )
    run(tmp_path, cc, "sim.c", "t.c", "-lm")
    run(tmp_path, "./a.out")
    with pytest.raises(MemoryError):
        imported(trace, tmp_path).run(n=1 << 28)


def test_integers_wrap_under_gcc_without_the_flag(tmp_path):
    arguments = [lp.GlobalArg("x,out", "int32", 1)]
    write(alone(kernel("wraps", "{:}", "out[0] = 1 if x[0] + 1 > x[0] else 0", arguments)), tmp_path / "wraps.c")
    (tmp_path / "sim.c").write_text(
        f'{OPENING}#include "wraps.h"\nint main(void) {{\nwraps_plan plan;\nint32_t x = INT32_MAX, out = 7;\n'
        "CHECK(!wraps_create(&plan, 0) && !wraps_launch(&plan, &x, &out) && out == 0);\n}\n"
    )
    run(tmp_path, installed("gcc"), "-O2", "sim.c", "wraps.c", "-lm")
    run(tmp_path, "./a.out")


def test_text_stays_text_and_equal_input_gives_equal_bytes(cc, tmp_path):
    nasty = 'a */ """ \\\n#error ??/ é\\'
    winner = portfolios.variant(flips().interface, nasty, note=nasty)
    portfolio = Portfolio.of_one("3 " + nasty, dataclasses.replace(native(), name=nasty), winner)
    write(portfolio, tmp_path / 'one "é".c')
    write(Portfolio.from_dict(portfolio.to_dict()), tmp_path / "two.h")
    for suffix in (".c", ".h"):
        assert (tmp_path / f'one "é"{suffix}').read_bytes() == (tmp_path / f"two{suffix}").read_bytes()
    run(tmp_path, cc, "-std=c11", *STRICT, "-fsyntax-only", "two.c", "two.h")
    assert [winner.program.source] == imported(portfolio, tmp_path).SOURCES


def test_neither_file_is_written_unless_both_can_be(tmp_path, monkeypatch):
    def contents():
        return {file.name: file.is_file() and file.read_bytes() for file in tmp_path.iterdir()}

    write(flips(), tmp_path / "old.h")
    (tmp_path / "sim.c").write_text("int main(void) {}\n")
    (tmp_path / "folder.h").mkdir()
    before = contents()
    for file, name, message in [
        ("sim.h", None, r"would write over \S*sim\.c"),
        ("folder.c", None, "it is a folder"),
        ("old.cl", None, r"must end in \.c or \.h"),
        ("old.c", "a b", "C identifier"),
        ("old.c", "lw", "another name"),
    ]:
        with pytest.raises(lw.Error, match=message):
            write(odd(), tmp_path / file, name)

    def fill_up(file, data, write_bytes=Path.write_bytes):
        if b"LW_NAME" not in data:
            raise OSError(28, "No space left on device")
        write_bytes(file, data)

    with monkeypatch.context() as patch, pytest.raises(lw.Error, match="No space left"):
        patch.setattr(Path, "write_bytes", fill_up)
        write(odd(), tmp_path / "old.c")
    assert contents() == before
    write(odd(), tmp_path / "old.c")
    assert "odd_launch" in (tmp_path / "old.h").read_text()


def test_the_command_and_the_function_write_the_same_pair(tmp_path, monkeypatch, capsys):
    def command(*words, status=0):
        assert main(["export", *words]) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    dispatcher = lw.Dispatcher([portfolios.library("gemm", native())], [])
    dispatcher.save("saved.json")
    lw.export(dispatcher, "python.c")
    source, header = Path("python.c").read_text(), Path("python.h").read_text()

    assert command("saved.json", "--out", "new/gemm.h").err == "wrote new/gemm.c and new/gemm.h\n"
    assert (Path("new/gemm.c").read_text(), Path("new/gemm.h").read_text()) == (source, header)
    data = json.loads(command("saved.json", "--out", "new/gemm.c", "--json").out)
    assert (data["file"], data["files"]) == ("new/gemm.c", ["new/gemm.c", "new/gemm.h"])
    assert command("saved.json").out == command("saved.json", "--format", "c").out == source
    data = json.loads(command("saved.json", "--json").out)
    assert (data["text"], data["header"]) == (source, header)

    shutil.copy("saved.json", "saved.c")
    assert "the file being read" in command("saved.c", "--out", "saved.h", status=1).err


def imported(portfolio, folder):
    write(portfolio, folder / "tuned.py")
    spec = importlib.util.spec_from_file_location("tuned", folder / "tuned.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


USER = """
import glob, os, signal
import numpy as np
import gemm_tuned

kernel = gemm_tuned.Kernel(2)
for path in glob.glob("*-in.npz"):
    np.savez(path.replace("-in", "-out"), **kernel(**np.load(path)))
a = np.ones((64, 64), np.float32)
kernel(a=a, b=a)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(kernel(a=a, b=a)["c"].min() != 64))
assert os.wait()[1] == 0
"""


def test_a_module_runs_with_numpy_and_a_compiler_and_in_a_forked_child(cc, tmp_path):
    write(portfolios.library("gemm", native()), tmp_path / "gemm_tuned.py")
    for number, problem in enumerate(problems := portfolios.cases("gemm")):
        np.savez(tmp_path / f"{number}-in.npz", **problem.inputs())
    environment = portfolios.without(tmp_path, "loopy", "loopwright", "pyopencl", "islpy") | {"CC": cc}
    run(tmp_path, sys.executable, "-c", USER, env=environment)
    for number, problem in enumerate(problems):
        with np.load(tmp_path / f"{number}-out.npz") as outputs:
            portfolios.assert_right(problem, dict(outputs))


def test_a_module_copies_only_what_it_must(tmp_path, monkeypatch):
    module = imported(flips(), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Install GCC or Clang"):
        patch.setenv("CC", str(tmp_path / "missing"))
        module.run(u=np.ones(1, np.int32), v=np.ones(1, np.int32), steps=3)

    copied, copy_of = [], module.Caller.copy_of
    monkeypatch.setattr(module.Caller, "copy_of", lambda *args: copied.append(args[1]) or copy_of(*args))
    for step, expected in ((1, []), (2, ["u"]), (-1, ["u", "u"])):
        u = np.zeros(10, np.int32)[::step][:5]
        u[:], v = range(5), np.zeros(5, np.int32)
        assert module.run(u=u, v=v, steps=3)["u"] is u
        assert u.tolist() == v.tolist() == [7, 6, 5, 4, 3]
        assert copied == expected


def test_a_module_passes_scalars_of_every_kind(tmp_path):
    scalars = dict(zip(ODD, (-3, 1 + 2j, 60000, 0.5, 10 + 20j, True, 1 << 40), strict=True))
    out = imported(odd(), tmp_path).run(free=np.array([1, 2], np.float16), **scalars)["RAND_MAX"]
    assert out.tolist() == [2**40 + 60009.5 + 22j, 2**40 + 60010 + 22j]


def test_a_module_leaves_denormals_alone_and_works_after_a_fork(cc, tmp_path):
    write(flips(), tmp_path / "flips.py")
    script = """
import os, signal, numpy as np, flips
kernel, u = flips.Kernel(), np.arange(3, dtype=np.int32)
kernel(u=u, v=u.copy(), steps=1)
if not os.fork():
    signal.alarm(20)
    os._exit(int(kernel(u=u, v=u.copy(), steps=1)["u"].tolist() != [2, 3, 4]))
print(os.wait()[1], np.float32(1e-38) * np.float32(0.01) > 0)
"""
    assert run(tmp_path, sys.executable, "-c", script, env={**os.environ, "CC": f"{cc} -ffast-math"}).split() == [
        "0",
        "True",
    ]

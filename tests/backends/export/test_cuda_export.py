"""Exported CUDA. It is compiled everywhere, and run where there is a driver."""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import c_programs
import numpy as np
import portfolios
import pytest

from loopwright.backends.cuda import nvrtc
from loopwright.backends.devices import resolve
from loopwright.backends.export.formats import render, write

pytestmark = pytest.mark.slow

NAMES = ("gemm", "dot", "cauchy")


def shipped(package, pattern):
    """A file that one of NVIDIA's wheels installs. Those for CUDA 12 have other names."""
    for name in (package, f"{package}-cu12"):
        for found in importlib.metadata.distributions(name=name):
            return next(Path(file.locate()) for file in found.files if file.match(pattern))
    pytest.skip(f"needs the package {package}")


def includes():
    headers = (shipped("nvidia-cuda-runtime", "cuda.h"), shipped("nvidia-cuda-nvrtc", "nvrtc.h"))
    return [word for header in headers for word in ("-isystem", header.parent)]


@pytest.fixture
def gpu():
    return portfolios.gpu()


def test_source_modules_and_headers_compile(tmp_path):
    profile = resolve("sm_90")
    gemm = portfolios.library("gemm", profile)
    *_, log = nvrtc.compile_source(render(gemm, ".cu"), "sm_90", ("-DLW_VARIANT=1",))
    assert all(f"'{launch.name}'" in log for launch in gemm.variants[1].program.functions)

    for name in NAMES:
        portfolio = portfolios.library(name, profile)
        write(portfolio, tmp_path / f"{name}_tuned.py")
        write(portfolio, tmp_path / "tuned.h", "tuned")
        c_programs.write_main(tmp_path, portfolio, portfolios.cases(name))
        for compiler in (["gcc", "-std=c99"], ["g++", "-x", "c++"])[: 1 + (name == "gemm")]:
            c_programs.run(tmp_path, *compiler, *c_programs.STRICT, *includes(), "-fsyntax-only", "main.c")
    script = "".join(
        f"import {name}_tuned as m\nassert m.build(0, 'sm_90').startswith(b'\\x7fELF')\n" for name in NAMES
    )
    environment = portfolios.without(tmp_path, "loopy", "loopwright", "pyopencl")
    c_programs.run(tmp_path, sys.executable, "-c", script, env=environment)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_module_runs(name, gpu, tmp_path):
    write(portfolios.library(name, gpu), tmp_path / "tuned.py")
    spec = importlib.util.spec_from_file_location("tuned", tmp_path / "tuned.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    portfolios.show_to_stand_in(module)
    kernel = module.Kernel()
    for problem in portfolios.cases(name):
        portfolios.assert_right(problem, kernel(**problem.inputs()))

    # Device arrays that start one element into their memory, which wide loads must not assume to be aligned.
    from loopwright.backends.devices import open_runtime

    runtime, problem = open_runtime(gpu), portfolios.cases(name)[0]
    inputs = problem.inputs()
    dtype = next(iter(inputs.values())).dtype
    outputs = {key: np.zeros(np.shape(value), dtype) for key, value in problem.reference(**inputs).items()}
    arrays = {}
    for key, host in (inputs | outputs).items():
        memory = runtime.view(runtime.allocate(host.nbytes + host.itemsize), host.itemsize, host.nbytes)
        runtime.write(memory, host)
        described = {"shape": host.shape, "typestr": host.dtype.str, "data": (memory.address, False), "version": 3}
        arrays[key] = SimpleNamespace(__cuda_array_interface__=described, memory=memory)
    with pytest.raises(TypeError, match="pass the output"):
        kernel(**{key: arrays[key] for key in inputs})
    for key, array in kernel(**arrays).items():
        runtime.read(array.memory, outputs[key])
    portfolios.assert_right(problem, outputs)
    kernel.close()
    portfolios.assert_right(problem, kernel(**inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_c_program_runs_the_header(name, gpu, tmp_path):
    portfolio, problems = portfolios.library(name, gpu), portfolios.cases(name)
    write(portfolio, tmp_path / "tuned.h", "tuned")
    c_programs.write_main(tmp_path, portfolio, problems)
    compiler = shipped("nvidia-cuda-nvrtc", "libnvrtc.so.1?")
    libraries = [compiler, f"-Wl,-rpath,{compiler.parent}", "-l:libcuda.so.1"]
    libraries += [f"-L{folder}" for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    c_programs.run(tmp_path, "gcc", "-std=c99", *includes(), "main.c", *libraries, "-o", "main")
    paths = os.pathsep.join(filter(None, [str(compiler.parent), os.environ.get("LD_LIBRARY_PATH")]))
    c_programs.run(tmp_path, "./main", env={**os.environ, "LD_LIBRARY_PATH": paths})
    for problem, outputs in zip(problems, c_programs.outputs(tmp_path, portfolio, problems), strict=True):
        portfolios.assert_right(problem, outputs)

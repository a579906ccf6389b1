"""Slow cases, most of which repeat a test on a further kernel, device or compiler. `make test-all` runs them too."""

import re

_PATTERNS = [
    r"^tests/(api|search)/(?!executor/).*::(?!test_each_way_of_being_wrong).*\[(.*-)?opencl(-.*)?\]",
    r"test_devices.py::test_unwritable_caches_break_nothing\[opencl",
    r"test_peaks.py::test_a_real_device_is_measured\[opencl",
    r"test_derived.py::.*\[(.*-)?opencl(-.*)?\]",
    r"test_catalog.py::test_a_drawn_.*\[(cauchy-|depthwise-[bu]|dg-(div|grad|lift)).*-(opencl|gpu-\d+-native)\]",
    r"test_derived_gpu.py::test_the_first_candidate_.*\[(?!jacobi_2d|atax|softmax|csr_matvec|histogram)",
    r"cuda/test_library.py::test_sampled_.*\[cuda-cpu-(cauchy-|depthwise-[bu]|dg-(div|grad|lift))",
    r"test_samples.py::test_random_steps_on_random_kernels\[(gcc|neon)",
    r"test_samples.py::test_first_starts_.*\[.*(depthwise|cauchy|gemv|ger)",
    r"test_samples.py::test_code_for_wide_vectors_.*\[avx2",
    r"test_moves.py::test_at_every_alignment_and_length\[[28]-",
    r"test_lying_driver.py::test_(a_search_measures|a_driver_that_never|an_old_dispatcher)",
    r"test_halves.py::test_a_library_built_for_narrower",
    r"test_rescheduled.py::test_the_first_plan_.*\[(cholesky|with_a_multiplier|in_a_batch)",
    r"test_notebooks.py::test_a_notebook_runs_.*\[[134]-",
]

is_repeat = re.compile("|".join(_PATTERNS)).search

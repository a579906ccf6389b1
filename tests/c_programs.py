"""C programs that call an exported header. They read their inputs from files, and write their outputs to others."""

import subprocess

import numpy as np

from loopwright.backends.program import Array

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]

_COMMON = r"""
#include <stdio.h>
#define MUST(call) do { int code = (call); if (code) { printf("%s gave %d\n", #call, code); exit(1); } } while (0)

static void *slurp(const char *path, size_t bytes)
{
  void *data = calloc(bytes, 1);
  FILE *file = fopen(path, "rb");
  if (file) { MUST(fread(data, 1, bytes, file) != bytes); fclose(file); }
  return data;
}

static void spill(const char *path, void *data, size_t bytes)
{
  FILE *file = fopen(path, "wb");
  MUST(fwrite(data, 1, bytes, file) != bytes);
  fclose(file);
}
"""
_TARGETS = {
    "opencl": r"""
static cl_context context;
static cl_command_queue queue;

static void start(const char *wanted)
{
  cl_platform_id platforms[16];
  cl_device_id devices[16];
  cl_uint count, found;
  char name[512];
  MUST(clGetPlatformIDs(16, platforms, &count));
  while (count--) {
    if (clGetDeviceIDs(platforms[count], CL_DEVICE_TYPE_ALL, 16, devices, &found)) continue;
    while (found-- && !queue) {
      MUST(clGetDeviceInfo(devices[found], CL_DEVICE_NAME, sizeof name, name, NULL));
      if (!strstr(name, wanted)) continue;
      context = clCreateContext(NULL, 1, &devices[found], NULL, NULL, NULL);
      queue = clCreateCommandQueue(context, devices[found], 0, NULL);
    }
  }
  MUST(!queue);
}

static cl_mem load(const char *path, size_t bytes)
{
  return clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, slurp(path, bytes), NULL);
}

static void save(const char *path, cl_mem buffer, size_t bytes)
{
  void *data = malloc(bytes);
  MUST(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, bytes, data, 0, NULL, NULL));
  spill(path, data, bytes);
}
""",
    "cuda": r"""
static CUstream queue;

static void start(int ordinal)
{
  CUdevice device;
  CUcontext context;
  MUST(cuInit(0));
  MUST(cuDeviceGet(&device, ordinal));
  MUST(cuDevicePrimaryCtxRetain(&context, device));
  MUST(cuCtxPushCurrent(context));
}

static CUdeviceptr load(const char *path, size_t bytes)
{
  CUdeviceptr buffer;
  MUST(cuMemAlloc(&buffer, bytes));
  MUST(cuMemcpyHtoD(buffer, slurp(path, bytes), bytes));
  return buffer;
}

static void save(const char *path, CUdeviceptr buffer, size_t bytes)
{
  void *data = malloc(bytes);
  MUST(cuMemcpyDtoH(data, buffer, bytes));
  spill(path, data, bytes);
}
""",
}


def write_main(folder, portfolio, problems, extra=""):
    """It includes tuned.h, whose functions start with `tuned`, and runs each problem."""
    device, lines = portfolio.device, []
    for number, problem in enumerate(problems):
        inputs, values, saves = problem.inputs(), [], []
        arrays = problem.reference(**inputs) | inputs
        for argument in portfolio.interface.arguments:
            name = f"{argument.name}{number}"
            if not isinstance(argument, Array):
                values.append(str(problem.sizes[argument.name]))
                continue
            data = np.asarray(arrays[argument.name], argument.dtype)
            if argument.name in inputs:
                data.tofile(folder / name)
            lines.append(f'tuned_buffer {name} = load("{name}", {data.nbytes});')
            saves += [f'save("{name}", {name}, {data.nbytes});'] * argument.is_output
            values.append(name)
        lines += [f"MUST(tuned_launch(&plan, {', '.join(values)}));", *saves]
    which = f'"{device.name}"' if device.target == "opencl" else "0"
    body = [f"start({which});", "tuned_plan plan;", "MUST(tuned_create(&plan, queue));", *lines, extra]
    text = f'#include "tuned.h"\n{_COMMON}{_TARGETS[device.target]}\nint main(void)\n{{\n'
    (folder / "main.c").write_text(text + "\n".join(body) + "\ntuned_destroy(&plan);\nreturn 0;\n}\n")


def outputs(folder, portfolio, problems):
    dtypes = {array.name: array.dtype for array in portfolio.interface.arrays}
    for number, problem in enumerate(problems):
        expected = problem.reference(**problem.inputs())
        yield {n: np.fromfile(folder / f"{n}{number}", dtypes[n]).reshape(np.shape(v)) for n, v in expected.items()}


def run(folder, *command, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout

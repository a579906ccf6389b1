#include <stdio.h>

#include <cuda.h>
#include <nvrtc.h>

/* No variant is valid at these sizes within the device's limits. */
#define ${name}_NO_VARIANT CUDA_ERROR_INVALID_VALUE
/* A null array that has elements, or two outputs that overlap. */
#define ${name}_BAD_ARGUMENT CUDA_ERROR_INVALID_VALUE

typedef CUdeviceptr ${name}_buffer;

typedef struct ${name}_built {
  struct ${name}_built *next;
  const char *const *source;
  char *options;
  CUmodule module;
} ${name}_built;

typedef struct {
  CUstream stream;
  int arch;
  ${name}_limits limits;
  ${name}_built *built;
  CUdeviceptr scratch[${slots}];
  long long scratch_bytes[${slots}];
} ${name}_plan;

/* The stream's context must be current, here and in every later call. With the runtime API, cudaSetDevice makes it so. */
static inline int ${name}_create(${name}_plan *plan, CUstream stream)
{
  static const CUdevice_attribute keys[9] = {
    CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
  };
  int values[9];
  CUdevice device;
  memset(plan, 0, sizeof *plan);
  CUresult status = cuCtxGetDevice(&device);
  for (int at = 0; !status && at < 9; ++at) status = cuDeviceGetAttribute(&values[at], keys[at], device);
  if (status) return status;
  ${name}_limits limits = {1, 1, values[3], values[4], {values[0], values[1], values[2]}, values[5], values[6]};
  plan->limits = limits;
  plan->arch = 10 * values[7] + values[8];
  plan->stream = stream;
  return 0;
}

static inline void ${name}_destroy(${name}_plan *plan)
{
  if (plan->built) cuStreamSynchronize(plan->stream);
  while (plan->built) {
    ${name}_built *built = plan->built;
    plan->built = built->next;
    cuModuleUnload(built->module);
    free(built->options);
    free(built);
  }
  for (int slot = 0; slot < ${slots}; ++slot)
    if (plan->scratch[slot]) cuMemFree(plan->scratch[slot]);
  memset(plan, 0, sizeof *plan);
}

static inline int ${name}_check(CUdeviceptr buffer, long long bytes)
{
  return bytes > 0 && !buffer ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

static inline int ${name}_reserve(${name}_plan *plan, int slot, long long bytes)
{
  CUresult status;
  if (plan->scratch[slot] && plan->scratch_bytes[slot] >= bytes) return 0;
  if (plan->scratch[slot] && ((status = cuStreamSynchronize(plan->stream)) || (status = cuMemFree(plan->scratch[slot]))))
    return status;
  plan->scratch[slot] = 0;
  plan->scratch_bytes[slot] = bytes = ${name}_max(1, bytes);
  return cuMemAlloc(&plan->scratch[slot], (size_t) bytes);
}

static inline int ${name}_overlap(CUdeviceptr a, long long a_bytes, CUdeviceptr b, long long b_bytes)
{
  return ${name}_meet((long long) a, a_bytes, (long long) b, b_bytes);
}

static inline int ${name}_set_aside(${name}_plan *plan, int slot, CUdeviceptr buffer, long long bytes)
{
  const int status = ${name}_reserve(plan, slot, bytes);
  return status ? status : (int) cuMemcpyDtoDAsync(plan->scratch[slot], buffer, (size_t) bytes, plan->stream);
}

static inline int ${name}_compile(const ${name}_plan *plan, const ${name}_step *step, CUmodule *module)
{
  char arch[48];
  const char *const pieces[] = {arch, step->options, NULL};
  snprintf(arch, sizeof arch, "--gpu-architecture=sm_%d --std=c++17", plan->arch);
  char *text = ${name}_join(step->source), *words = ${name}_join(pieces), *cubin = NULL;
  const char **flags = words ? (const char **) malloc(strlen(words) * sizeof *flags) : NULL;
  nvrtcProgram program;
  CUresult status = CUDA_ERROR_OUT_OF_MEMORY;
  if (text && flags && !nvrtcCreateProgram(&program, text, "kernel.cu", 0, NULL, NULL)) {
    int count = 0;
    size_t bytes;
    flags[count++] = words;
    for (char *gap = words; (gap = strchr(gap, ' ')); flags[count++] = ++gap) *gap = 0;
    status = CUDA_ERROR_INVALID_SOURCE;
    if (!nvrtcCompileProgram(program, count, flags) && !nvrtcGetCUBINSize(program, &bytes)
        && (cubin = (char *) malloc(bytes)) && !nvrtcGetCUBIN(program, cubin))
      status = cuModuleLoadData(module, cubin);
    nvrtcDestroyProgram(&program);
  }
  free(cubin);
  free(flags);
  free(words);
  free(text);
  return status;
}

static inline int ${name}_module(${name}_plan *plan, const ${name}_step *step, CUmodule *module)
{
  ${name}_built *built;
  for (built = plan->built; built; built = built->next) {
    *module = built->module;
    if (built->source == step->source && !strcmp(built->options, step->options)) return 0;
  }
  const char *const pieces[] = {step->options, NULL};
  ${name}_built made = {plan->built, step->source, ${name}_join(pieces), NULL};
  built = (${name}_built *) malloc(sizeof made);
  int status = built && made.options ? ${name}_compile(plan, step, &made.module) : (int) CUDA_ERROR_OUT_OF_MEMORY;
  if (status) {
    free(made.options);
    free(built);
    return status;
  }
  *built = made;
  plan->built = built;
  *module = made.module;
  return 0;
}

static inline int ${name}_enqueue(${name}_plan *plan, const ${name}_step *step)
{
  const long long *groups = step->groups;
  const size_t *items = step->items;
  int dynamic = step->local_bytes > 48 * 1024 ? (int) step->local_bytes : 0, status;
  void *values[${arguments}] = {NULL};
  CUmodule module = NULL;
  CUfunction function;
  if (groups[0] < 1 || groups[1] < 1 || groups[2] < 1) return 0;
  if ((groups[0] | groups[1] | groups[2]) > INT32_MAX) return CUDA_ERROR_INVALID_VALUE;
  for (int at = 0; step->arguments[at].value; ++at) values[at] = step->arguments[at].value;
  if ((status = ${name}_module(plan, step, &module)) || (status = cuModuleGetFunction(&function, module, step->function)))
    return status;
  if (dynamic && (status = cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)))
    return status;
  return cuLaunchKernel(function, (unsigned) groups[0], (unsigned) groups[1], (unsigned) groups[2], (unsigned) items[0],
      (unsigned) items[1], (unsigned) items[2], (unsigned) dynamic, plan->stream, values, NULL);
}

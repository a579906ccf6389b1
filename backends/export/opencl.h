#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#ifdef __APPLE__
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif

/* No variant is valid at these sizes within the device's limits. */
#define ${name}_NO_VARIANT CL_INVALID_VALUE
/* Two outputs overlap. */
#define ${name}_BAD_ARGUMENT CL_MEM_COPY_OVERLAP

typedef cl_mem ${name}_buffer;

typedef struct ${name}_built {
  struct ${name}_built *next;
  const char *const *source;
  const char *function;
  char options[${options}];
  cl_program program;
  cl_kernel kernel;
} ${name}_built;

typedef struct {
  cl_command_queue queue;
  cl_context context;
  cl_device_id device;
  cl_device_fp_config singles;
  ${name}_limits limits;
  ${name}_built *built;
  cl_mem scratch[${slots}];
  long long scratch_bytes[${slots}];
} ${name}_plan;

/* The queue must be in order. */
static inline int ${name}_create(${name}_plan *plan, cl_command_queue queue)
{
  cl_command_queue_properties properties;
  cl_device_type type;
  cl_device_fp_config doubles = 0;
  cl_uint units;
  cl_ulong local, constant;
  size_t items, shape[16];
  int status;
  memset(plan, 0, sizeof *plan);
  if ((status = clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof plan->context, &plan->context, NULL))
      || (status = clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof plan->device, &plan->device, NULL))
      || (status = clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_TYPE, sizeof type, &type, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof plan->singles, &plan->singles, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof items, &items, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof shape, shape, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof local, &local, NULL))
      || (status = clGetDeviceInfo(plan->device, CL_DEVICE_MAX_CONSTANT_BUFFER_SIZE, sizeof constant, &constant, NULL)))
    return status;
  if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) return CL_INVALID_QUEUE_PROPERTIES;
  plan->limits.is_gpu = !(type & CL_DEVICE_TYPE_CPU);
  plan->limits.has_double =
      !clGetDeviceInfo(plan->device, CL_DEVICE_DOUBLE_FP_CONFIG, sizeof doubles, &doubles, NULL) && doubles;
  plan->limits.units = (int) units;
  plan->limits.items = (long long) items;
  for (int axis = 0; axis < 3; ++axis) plan->limits.shape[axis] = (long long) shape[axis];
  plan->limits.local_bytes = (long long) local;
  plan->limits.constant_bytes = (long long) constant;
  if (!(status = clRetainCommandQueue(queue))) plan->queue = queue;
  return status;
}

static inline void ${name}_destroy(${name}_plan *plan)
{
  while (plan->built) {
    ${name}_built *built = plan->built;
    plan->built = built->next;
    clReleaseKernel(built->kernel);
    clReleaseProgram(built->program);
    free(built);
  }
  for (int slot = 0; slot < ${slots}; ++slot)
    if (plan->scratch[slot]) clReleaseMemObject(plan->scratch[slot]);
  if (plan->queue) clReleaseCommandQueue(plan->queue);
  memset(plan, 0, sizeof *plan);
}

static inline int ${name}_check(cl_mem buffer, long long bytes)
{
  size_t held = 0;
  int status = bytes > 0 ? clGetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof held, &held, NULL) : 0;
  return status ? status : (long long) held < bytes ? CL_INVALID_BUFFER_SIZE : 0;
}

static inline int ${name}_reserve(${name}_plan *plan, int slot, long long bytes)
{
  cl_int status = 0;
  if (plan->scratch[slot] && plan->scratch_bytes[slot] >= bytes) return 0;
  if (plan->scratch[slot]) clReleaseMemObject(plan->scratch[slot]);
  plan->scratch_bytes[slot] = bytes = ${name}_max(1, bytes);
  plan->scratch[slot] = clCreateBuffer(plan->context, CL_MEM_READ_WRITE, (size_t) bytes, NULL, &status);
  return status;
}

/* Replaces a sub-buffer by the buffer that it is part of, and says where it starts there. */
static inline long long ${name}_origin(cl_mem *buffer)
{
  cl_mem whole = NULL;
  size_t offset = 0;
  clGetMemObjectInfo(*buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof whole, &whole, NULL);
  clGetMemObjectInfo(*buffer, CL_MEM_OFFSET, sizeof offset, &offset, NULL);
  if (whole) *buffer = whole;
  return (long long) offset;
}

static inline int ${name}_overlap(cl_mem a, long long a_bytes, cl_mem b, long long b_bytes)
{
  if (a_bytes < 1 || b_bytes < 1) return 0;
  const long long a_start = ${name}_origin(&a), b_start = ${name}_origin(&b);
  return a == b && ${name}_meet(a_start, a_bytes, b_start, b_bytes);
}

static inline int ${name}_set_aside(${name}_plan *plan, int slot, cl_mem buffer, long long bytes)
{
  const int status = ${name}_reserve(plan, slot, bytes);
  return status ? status : clEnqueueCopyBuffer(plan->queue, buffer, plan->scratch[slot], 0, 0, (size_t) bytes, 0, NULL, NULL);
}

static inline int ${name}_kernel(${name}_plan *plan, const ${name}_step *step, cl_kernel *kernel)
{
  ${name}_built made = {plan->built, step->source, step->function, "", NULL, NULL}, *built;
  cl_int status = 0;
  strcat(made.options, step->options);
  if (plan->singles & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) strcat(made.options, " -cl-fp32-correctly-rounded-divide-sqrt");
  for (built = plan->built; built; built = built->next) {
    if (built->source != step->source || strcmp(built->options, made.options)) continue;
    made.program = built->program;
    *kernel = built->kernel;
    if (!strcmp(built->function, step->function)) return 0;
  }
  if (made.program) {
    if ((status = clRetainProgram(made.program))) return status;
  } else {
    char *text = ${name}_join(step->source);
    if (!text) return CL_OUT_OF_HOST_MEMORY;
    const char *source = text;
    made.program = clCreateProgramWithSource(plan->context, 1, &source, NULL, &status);
    free(text);
    if (status) return status;
    status = clBuildProgram(made.program, 1, &plan->device, made.options, NULL, NULL);
  }
  if (!status) *kernel = made.kernel = clCreateKernel(made.program, step->function, &status);
  if (!status && (built = (${name}_built *) malloc(sizeof made))) {
    *built = made;
    plan->built = built;
    return 0;
  }
  if (made.kernel) clReleaseKernel(made.kernel);
  clReleaseProgram(made.program);
  return status ? status : CL_OUT_OF_HOST_MEMORY;
}

static inline int ${name}_enqueue(${name}_plan *plan, const ${name}_step *step)
{
  size_t grid[3];
  cl_kernel kernel = NULL;
  for (int axis = 0; axis < 3; ++axis) {
    if (step->groups[axis] < 1) return 0;
    grid[axis] = (size_t) step->groups[axis] * step->items[axis];
  }
  int status = ${name}_kernel(plan, step, &kernel);
  for (cl_uint at = 0; !status && step->arguments[at].value; ++at)
    status = clSetKernelArg(kernel, at, step->arguments[at].bytes, step->arguments[at].value);
  return status ? status : clEnqueueNDRangeKernel(plan->queue, kernel, step->axes, NULL, grid, step->items, 0, NULL, NULL);
}

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif
#ifndef LW_SIZE_steps
#define LW_SIZE_steps lw_steps
#endif

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#endif

// Launch with blocks of 8 threads.
extern "C" __global__ __launch_bounds__(8)
void loopy_kernel(
    float *__restrict__ a,
    float *__restrict__ b,
    const int lw_n,
    const int lw_steps,
    const int lw_t)
{
  const float w[2] = {0.25f, (INFINITY)};
  const lw_index n = LW_SIZE_n;
  const lw_index steps = LW_SIZE_steps;
  const lw_index t = lw_t;
  __builtin_assume(blockIdx.x < ((n + 6) >> 3));
  __builtin_assume(threadIdx.x < 8);
  const lw_index i_inner = (lw_index) threadIdx.x;
  const lw_index i_outer = (lw_index) blockIdx.x;
  if (8 * i_outer + i_inner >= 1 && 8 * i_outer + i_inner < n - 1 && t < steps && t >= 0) {
    b[8 * i_outer + i_inner] = w[0] * a[8 * i_outer + i_inner - 1] + w[1] * a[8 * i_outer + i_inner + 1];
  }
}

// Launch with blocks of 8 threads.
extern "C" __global__ __launch_bounds__(8)
void loopy_kernel_1(
    float *__restrict__ a,
    float *__restrict__ b,
    const int lw_n,
    const int lw_steps,
    const int lw_t)
{
  const lw_index n = LW_SIZE_n;
  const lw_index steps = LW_SIZE_steps;
  const lw_index t = lw_t;
  __builtin_assume(blockIdx.x < ((n + 6) >> 3));
  __builtin_assume(threadIdx.x < 8);
  const lw_index j_inner = (lw_index) threadIdx.x;
  const lw_index j_outer = (lw_index) blockIdx.x;
  if (8 * j_outer + j_inner >= 1 && 8 * j_outer + j_inner < n - 1 && t < steps && t >= 0) {
    a[8 * j_outer + j_inner] = b[8 * j_outer + j_inner];
  }
}

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif

__device__ inline double lw_sum_of_8_double(double value)
{
  const unsigned mask = 0xffu << ((threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) & 24);
  #pragma unroll
  for (int distance = 4; distance > 0; distance /= 2)
    value = value + __shfl_xor_sync(mask, value, distance);
  return value;
}

__device__ inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

// Launch with blocks of 8 threads.
extern "C" __global__ __launch_bounds__(8)
void loopy_kernel(
    const double *__restrict__ x,
    double *__restrict__ y,
    const int lw_n,
    double *__restrict__ y_parts)
{
  const lw_index n = LW_SIZE_n;
  __builtin_assume(blockIdx.x < lw_min(4, ((n + 7) >> 3)));
  __builtin_assume(threadIdx.x < 8);
  const lw_index acc_i_item_lane = (lw_index) threadIdx.x;
  const lw_index i_group = (lw_index) blockIdx.x;
  const lw_index i_item = (lw_index) threadIdx.x;
  const lw_index red_i_item = (lw_index) threadIdx.x;
  const lw_index red_i_item_s2 = (lw_index) threadIdx.x;
  __shared__ __align__(16) double acc_i_item[8];
  double acc_i_pass;
  double neutral_i_item;
  acc_i_item[red_i_item] = 0.0;
  neutral_i_item = 0.0;
  if (8 * i_group + i_item < n) {
    acc_i_pass = 0.0;
  }
  for (lw_index i_pass = 0; i_pass < ((n + 31 - i_item - 8 * i_group) >> 5); ++i_pass) {
    {
      const double lw_1 = x[32 * i_pass + 8 * i_group + i_item];
      acc_i_pass = acc_i_pass + lw_1 * lw_1;
    }
  }
  if (8 * i_group + i_item < n) {
    acc_i_item[i_item] = neutral_i_item + acc_i_pass;
  }
  acc_i_item[acc_i_item_lane] = lw_sum_of_8_double(acc_i_item[acc_i_item_lane]);
  if (red_i_item_s2 < 1 && red_i_item_s2 >= 0) {
    y_parts[i_group] = acc_i_item[0];
  }
}

// Launch with blocks of 1 threads.
extern "C" __global__ __launch_bounds__(1)
void loopy_kernel_1(
    const double *__restrict__ x,
    double *__restrict__ y,
    const int lw_n,
    double *__restrict__ y_parts)
{
  const lw_index n = LW_SIZE_n;
  double acc_i_group_final;
  acc_i_group_final = 0.0;
  for (lw_index i_group_final = 0; i_group_final < lw_min(4, ((n + 7) >> 3)); ++i_group_final) {
    acc_i_group_final = acc_i_group_final + y_parts[i_group_final];
  }
  y[0] = acc_i_group_final;
}

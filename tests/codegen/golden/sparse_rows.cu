#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif

// Launch with blocks of 1 threads.
extern "C" __global__ __launch_bounds__(1)
void loopy_kernel(
    const float *__restrict__ a,
    const float *__restrict__ x,
    const int *__restrict__ columns,
    const int lw_n,
    const int *__restrict__ rows,
    float *__restrict__ y)
{
  const lw_index n = LW_SIZE_n;
  __builtin_assume(blockIdx.x < ((n + 15) >> 4));
  const lw_index i_outer = (lw_index) blockIdx.x;
  float acc_j;
  long long first;
  long long last;
  if (16 * i_outer < n - 16) {
    for (lw_index i_inner = 0; i_inner < 16; ++i_inner) {
      first = (long long) rows[16 * i_outer + i_inner];
      last = (long long) rows[16 * i_outer + i_inner + 1];
      acc_j = 0.0f;
      for (lw_index j = (lw_index) first; j < (lw_index) last; ++j) {
        acc_j = acc_j + a[j] * x[(lw_index) columns[j]];
      }
      y[16 * i_outer + i_inner] = acc_j;
    }
  } else {
    for (lw_index i_inner = 0; i_inner < n - 16 * i_outer; ++i_inner) {
      first = (long long) rows[16 * i_outer + i_inner];
      last = (long long) rows[16 * i_outer + i_inner + 1];
      acc_j = 0.0f;
      for (lw_index j = (lw_index) first; j < (lw_index) last; ++j) {
        acc_j = acc_j + a[j] * x[(lw_index) columns[j]];
      }
      y[16 * i_outer + i_inner] = acc_j;
    }
  }
}

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif

// Launch with blocks of 4 threads.
extern "C" __global__ __launch_bounds__(4)
void loopy_kernel(
    float *__restrict__ h,
    long long *__restrict__ count,
    const int *__restrict__ at,
    const float *__restrict__ x,
    const int lw_n)
{
  const lw_index n = LW_SIZE_n;
  __builtin_assume(blockIdx.x < ((n + 3) >> 2));
  __builtin_assume(threadIdx.x < 4);
  const lw_index i_inner = (lw_index) threadIdx.x;
  const lw_index i_outer = (lw_index) blockIdx.x;
  if (4 * i_outer + i_inner < n) {
    {
      {
        {
          unsigned lw_old, lw_seen = atomicCAS((unsigned *) &h[(lw_index) at[4 * i_outer + i_inner]], 0, 0);
          do {
            lw_old = lw_seen;
            lw_seen = atomicCAS((unsigned *) &h[(lw_index) at[4 * i_outer + i_inner]], lw_old, __float_as_uint(fmaxf(__uint_as_float(lw_old), x[4 * i_outer + i_inner])));
          } while (lw_seen != lw_old);
        }
      }
    }
    {
      {
        const long long lw_1 = 1l;
        atomicAdd((unsigned long long *) &count[(lw_index) at[4 * i_outer + i_inner]], lw_1);
      }
    }
  }
}

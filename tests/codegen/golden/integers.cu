#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif

__device__ inline long long lw_pow_long_long(long long base, long long n)
{
  long long result = n < 0 && base != 1 && base != -1 ? 0 : 1;
  for (; n != 0; n /= 2, base *= base)
    if (n % 2 != 0) result *= base;
  return result;
}

__device__ inline long long lw_min_long(long long a, long long b)
{
  return b < a ? b : a;
}

// Launch with blocks of 1 threads.
extern "C" __global__ __launch_bounds__(1)
void loopy_kernel(
    const long long *__restrict__ a,
    const signed char *__restrict__ b,
    long long *__restrict__ y,
    signed char *__restrict__ z,
    const int lw_n)
{
  const lw_index n = LW_SIZE_n;
  for (lw_index i = 0; i < n; ++i) {
    {
      const long long lw_1 = a[i];
      const signed char lw_2 = b[i];
      const long long lw_3 = (long long) lw_2;
      const long long lw_4 = lw_1 % lw_3;
      const long long lw_5 = ((long long) i);
      const long long lw_6 = 3l;
      const long long lw_7 = lw_5 % lw_6;
      y[i] = ((lw_1 / lw_3 - (long long) ((lw_4 != 0l) && ((lw_1 ^ lw_3) < 0l)) + lw_pow_long_long(lw_1, (long long) lw_2)) << 2l) ^ ~lw_min_long(lw_1, lw_5 / lw_6 - (long long) ((lw_7 != 0l) && ((lw_5 ^ lw_6) < 0l)));
    }
    {
      int lw_4;
      if (a[i] < 0l) {
        lw_4 = 1;
      } else {
        const long long lw_1 = ((long long) i) * ((long long) i);
        const long long lw_2 = ((long long) n);
        const long long lw_3 = lw_1 % lw_2;
        lw_4 = (int) b[(lw_index) (lw_3 + (((lw_3 != 0l) && ((lw_1 ^ lw_2) < 0l)) ? lw_2 : 0l))] > 0;
      }
      z[i] = (signed char) lw_4;
    }
  }
}

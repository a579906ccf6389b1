#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

static inline long lw_pow_long(long base, long n)
{
  long result = n < 0 && base != 1 && base != -1 ? 0 : 1;
  for (; n != 0; n /= 2, base *= base)
    if (n % 2 != 0) result *= base;
  return result;
}

static inline long lw_min_long(long a, long b)
{
  #if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
  return a < b ? a : b;
  #else
  return min(a, b);
  #endif
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void loopy_kernel(
    __global const long *restrict a,
    __global const char *restrict b,
    __global long *restrict y,
    __global char *restrict z,
    const int lw_n)
{
  const lw_index n = lw_n;
  for (lw_index i = 0; i < n; ++i) {
    {
      const long lw_1 = a[i];
      const char lw_2 = b[i];
      const long lw_3 = (long) lw_2;
      const long lw_4 = lw_1 % lw_3;
      const long lw_5 = ((long) i);
      const long lw_6 = 3l;
      const long lw_7 = lw_5 % lw_6;
      y[i] = ((lw_1 / lw_3 - (long) ((lw_4 != 0l) && ((lw_1 ^ lw_3) < 0l)) + lw_pow_long(lw_1, (long) lw_2)) << 2l) ^ ~lw_min_long(lw_1, lw_5 / lw_6 - (long) ((lw_7 != 0l) && ((lw_5 ^ lw_6) < 0l)));
    }
    {
      int lw_4;
      if (a[i] < 0l) {
        lw_4 = 1;
      } else {
        const long lw_1 = ((long) i) * ((long) i);
        const long lw_2 = ((long) n);
        const long lw_3 = lw_1 % lw_2;
        lw_4 = (int) b[(lw_index) (lw_3 + (((lw_3 != 0l) && ((lw_1 ^ lw_2) < 0l)) ? lw_2 : 0l))] > 0;
      }
      z[i] = (char) lw_4;
    }
  }
}

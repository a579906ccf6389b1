#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

static inline float lw_fmax_float(float a, float b)
{
  #if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
  return a > b || b != b ? a : b;
  #else
  return fmax(a, b);
  #endif
}

#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable

__kernel __attribute__((reqd_work_group_size(4, 1, 1)))
void loopy_kernel(
    __global float *restrict h,
    __global long *restrict count,
    __global const int *restrict at,
    __global const float *restrict x,
    const int lw_n)
{
  const lw_index n = lw_n;
  const lw_index i_inner = (lw_index) get_local_id(0);
  const lw_index i_outer = (lw_index) get_group_id(0);
  if (4 * i_outer + i_inner < n) {
    {
      {
        {
          int lw_old, lw_seen = atomic_cmpxchg((volatile __global int *) &h[(lw_index) at[4 * i_outer + i_inner]], 0, 0);
          do {
            lw_old = lw_seen;
            lw_seen = atomic_cmpxchg((volatile __global int *) &h[(lw_index) at[4 * i_outer + i_inner]], lw_old, as_int(lw_fmax_float(as_float(lw_old), x[4 * i_outer + i_inner])));
          } while (lw_seen != lw_old);
        }
      }
    }
    {
      {
        const long lw_1 = 1l;
        atom_add((volatile __global long *) &count[(lw_index) at[4 * i_outer + i_inner]], lw_1);
      }
    }
  }
}

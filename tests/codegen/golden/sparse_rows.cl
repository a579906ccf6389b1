#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void loopy_kernel(
    __global const float *restrict a,
    __global const float *restrict x,
    __global const int *restrict columns,
    const int lw_n,
    __global const int *restrict rows,
    __global float *restrict y)
{
  const lw_index n = lw_n;
  const lw_index i_outer = (lw_index) get_group_id(0);
  float acc_j;
  long first;
  long last;
  if (16 * i_outer < n - 16) {
    for (lw_index i_inner = 0; i_inner < 16; ++i_inner) {
      first = (long) rows[16 * i_outer + i_inner];
      last = (long) rows[16 * i_outer + i_inner + 1];
      acc_j = 0.0f;
      for (lw_index j = (lw_index) first; j < (lw_index) last; ++j) {
        acc_j = acc_j + a[j] * x[(lw_index) columns[j]];
      }
      y[16 * i_outer + i_inner] = acc_j;
    }
  } else {
    for (lw_index i_inner = 0; i_inner < n - 16 * i_outer; ++i_inner) {
      first = (long) rows[16 * i_outer + i_inner];
      last = (long) rows[16 * i_outer + i_inner + 1];
      acc_j = 0.0f;
      for (lw_index j = (lw_index) first; j < (lw_index) last; ++j) {
        acc_j = acc_j + a[j] * x[(lw_index) columns[j]];
      }
      y[16 * i_outer + i_inner] = acc_j;
    }
  }
}

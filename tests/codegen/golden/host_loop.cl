#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

__constant float w[2] = {0.25f, (INFINITY)};

__kernel __attribute__((reqd_work_group_size(8, 1, 1)))
void loopy_kernel(
    __global float *restrict a,
    __global float *restrict b,
    const int lw_n,
    const int lw_steps,
    const int lw_t)
{
  const lw_index n = lw_n;
  const lw_index steps = lw_steps;
  const lw_index t = lw_t;
  const lw_index i_inner = (lw_index) get_local_id(0);
  const lw_index i_outer = (lw_index) get_group_id(0);
  if (8 * i_outer + i_inner >= 1 && 8 * i_outer + i_inner < n - 1 && t < steps && t >= 0) {
    b[8 * i_outer + i_inner] = w[0] * a[8 * i_outer + i_inner - 1] + w[1] * a[8 * i_outer + i_inner + 1];
  }
}

__kernel __attribute__((reqd_work_group_size(8, 1, 1)))
void loopy_kernel_1(
    __global float *restrict a,
    __global float *restrict b,
    const int lw_n,
    const int lw_steps,
    const int lw_t)
{
  const lw_index n = lw_n;
  const lw_index steps = lw_steps;
  const lw_index t = lw_t;
  const lw_index j_inner = (lw_index) get_local_id(0);
  const lw_index j_outer = (lw_index) get_group_id(0);
  if (8 * j_outer + j_inner >= 1 && 8 * j_outer + j_inner < n - 1 && t < steps && t >= 0) {
    a[8 * j_outer + j_inner] = b[8 * j_outer + j_inner];
  }
}

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

#pragma OPENCL EXTENSION cl_khr_fp64 : enable

static inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

__kernel __attribute__((reqd_work_group_size(8, 1, 1)))
void loopy_kernel(
    __global const double *restrict x,
    __global double *restrict y,
    const int lw_n,
    __global double *restrict y_parts)
{
  const lw_index n = lw_n;
  const lw_index i_group = (lw_index) get_group_id(0);
  const lw_index i_item = (lw_index) get_local_id(0);
  const lw_index red_i_item = (lw_index) get_local_id(0);
  const lw_index red_i_item_s0 = (lw_index) get_local_id(0);
  const lw_index red_i_item_s1 = (lw_index) get_local_id(0);
  const lw_index red_i_item_s2 = (lw_index) get_local_id(0);
  __local double acc_i_item[8];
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
  barrier(CLK_LOCAL_MEM_FENCE);
  if (red_i_item_s0 < 4) {
    acc_i_item[red_i_item_s0] = acc_i_item[red_i_item_s0] + acc_i_item[red_i_item_s0 + 4];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (red_i_item_s1 < 2) {
    acc_i_item[red_i_item_s1] = acc_i_item[red_i_item_s1] + acc_i_item[red_i_item_s1 + 2];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (red_i_item_s2 < 1 && red_i_item_s2 >= 0) {
    acc_i_item[red_i_item_s2] = acc_i_item[red_i_item_s2] + acc_i_item[red_i_item_s2 + 1];
    y_parts[i_group] = acc_i_item[0];
  }
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void loopy_kernel_1(
    __global const double *restrict x,
    __global double *restrict y,
    const int lw_n,
    __global double *restrict y_parts)
{
  const lw_index n = lw_n;
  double acc_i_group_final;
  acc_i_group_final = 0.0;
  for (lw_index i_group_final = 0; i_group_final < lw_min(4, ((n + 7) >> 3)); ++i_group_final) {
    acc_i_group_final = acc_i_group_final + y_parts[i_group_final];
  }
  y[0] = acc_i_group_final;
}

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

// On CPUs a cast to an unaligned vector type is up to twice as fast as vloadn.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define LW_UNALIGNED(type, n) typedef type##n __attribute__((aligned(sizeof(type)))) lw_unaligned_##type##n;
#define LW_LOAD(space, type, n, at) (*(const space lw_unaligned_##type##n *) (at))
#define LW_STORE(space, type, n, at, value) (*(space lw_unaligned_##type##n *) (at) = (value))
#else
#define LW_UNALIGNED(type, n)
#define LW_LOAD(space, type, n, at) vload##n(0, at)
#define LW_STORE(space, type, n, at, value) vstore##n(value, 0, at)
#endif

LW_UNALIGNED(float, 2)

static inline float2 lw_load_some_global_float2(const __global float *at, int2 mask)
{
  union { float2 whole; float lane[2]; } value;
  union { int2 whole; int lane[2]; } on = {mask};
  for (int l = 0; l < 2; ++l)
    value.lane[l] = on.lane[l] ? *(at + l) : 0;
  return value.whole;
}

static inline void lw_store_some_private_float2(__private float *at, float2 whole, int2 mask)
{
  union { float2 whole; float lane[2]; } value = {whole};
  union { int2 whole; int lane[2]; } on = {mask};
  for (int l = 0; l < 2; ++l)
    if (on.lane[l]) *(at + l) = value.lane[l];
}

static inline lw_index lw_floor_div(lw_index a, lw_index b)
{
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

__kernel __attribute__((reqd_work_group_size(8, 4, 1)))
void loopy_kernel(
    __global const float *restrict a,
    __global const float *restrict b,
    __global float *restrict c,
    const int lw_k,
    const int lw_m,
    const int lw_n)
{
  const lw_index k = lw_k;
  const lw_index m = lw_m;
  const lw_index n = lw_n;
  const lw_index a_fetch_item_0 = (lw_index) get_local_id(0);
  const lw_index a_fetch_item_1 = (lw_index) get_local_id(1);
  const lw_index b_fetch_item_0 = (lw_index) get_local_id(0);
  const lw_index b_fetch_item_1 = (lw_index) get_local_id(1);
  const lw_index i_inner = (lw_index) get_local_id(1);
  const lw_index j_inner = (lw_index) get_local_id(0);
  const lw_index j_outer = (lw_index) get_group_id(0);
  __local float a_fetch[48];
  float a_fetch_next[2];
  float acc_slab_step;
  __local float b_fetch[96] __attribute__((aligned(64)));
  float b_fetch_next[2];
  {
    lw_index i_outer = 0;
    do {
      if (4 * i_outer < m) {
        #pragma unroll
        for (lw_index a_fetch_pass_0 = 0; a_fetch_pass_0 < 1; ++a_fetch_pass_0) {
          LW_STORE(__private, float, 2, &a_fetch_next[2 * a_fetch_pass_0], ((float2)(0.0f)));
        }
        if (k >= 1) {
          #pragma unroll
          for (lw_index a_fetch_pass_1 = 0; a_fetch_pass_1 < 1; ++a_fetch_pass_1) {
            if (((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
              if (4 * i_outer + ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < m) {
                const int2 lw_1 = (((int2)(0, 1)) < ((int) (k - 2 * ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3))));
                if (!((4 * i_outer < m - 10) && (k >= 6))) {
                  lw_store_some_private_float2(&a_fetch_next[2 * a_fetch_pass_1], lw_load_some_global_float2(&a[2 * ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3))], lw_1), lw_1);
                }
              }
            }
          }
        }
      }
      if (k >= 6 && 4 * i_outer < m - 10) {
        #pragma unroll
        for (lw_index a_fetch_pass_2 = 0; a_fetch_pass_2 < 1; ++a_fetch_pass_2) {
          if (((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
            LW_STORE(__private, float, 2, &a_fetch_next[2 * a_fetch_pass_2], LW_LOAD(__global, float, 2, &a[2 * ((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3))]));
          }
        }
      }
      if (4 * i_outer < m) {
        #pragma unroll
        for (lw_index b_fetch_row_0 = 0; b_fetch_row_0 < 1; ++b_fetch_row_0) {
          #pragma unroll
          for (lw_index b_fetch_column_0 = 0; b_fetch_column_0 < 1; ++b_fetch_column_0) {
            LW_STORE(__private, float, 2, &b_fetch_next[2 * b_fetch_column_0 + 2 * b_fetch_row_0], ((float2)(0.0f)));
          }
        }
        if (k >= 1) {
          #pragma unroll
          for (lw_index b_fetch_row_1 = 0; b_fetch_row_1 < 1; ++b_fetch_row_1) {
            #pragma unroll
            for (lw_index b_fetch_column_1 = 0; b_fetch_column_1 < 1; ++b_fetch_column_1) {
              {
                const int2 lw_1 = (((int2)(0, 1)) < ((int) (n - 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) - 8 * b_fetch_column_1 - 8 * j_outer)));
                if (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                  if (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < k) {
                    if (!((8 * j_outer < n - 7) && (k >= 8))) {
                      lw_store_some_private_float2(&b_fetch_next[2 * b_fetch_column_1 + 2 * b_fetch_row_1], lw_load_some_global_float2(&b[8 * b_fetch_column_1 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2))], lw_1), lw_1);
                    }
                  }
                }
              }
            }
          }
        }
        if (k >= 8 && 8 * j_outer < n - 7) {
          #pragma unroll
          for (lw_index b_fetch_row_2 = 0; b_fetch_row_2 < 1; ++b_fetch_row_2) {
            #pragma unroll
            for (lw_index b_fetch_column_2 = 0; b_fetch_column_2 < 1; ++b_fetch_column_2) {
              if (8 * b_fetch_row_2 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                LW_STORE(__private, float, 2, &b_fetch_next[2 * b_fetch_column_2 + 2 * b_fetch_row_2], LW_LOAD(__global, float, 2, &b[8 * b_fetch_column_2 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_2 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2))]));
              }
            }
          }
        }
      }
      if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
        acc_slab_step = 0.0f;
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      {
        lw_index slab = 0;
        do {
          if (4 * i_outer < m) {
            if (6 * slab < k) {
              #pragma unroll
              for (lw_index a_fetch_pass_5 = 0; a_fetch_pass_5 < 1; ++a_fetch_pass_5) {
                if (((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                  const float2 lw_1 = LW_LOAD(__private, float, 2, &a_fetch_next[2 * a_fetch_pass_5]);
                  a_fetch[24 * (slab & 1) + 8 * ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)] = lw_1.s0;
                  a_fetch[24 * (slab & 1) + 8 * ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) + 4] = lw_1.s1;
                }
              }
              #pragma unroll
              for (lw_index b_fetch_row_5 = 0; b_fetch_row_5 < 1; ++b_fetch_row_5) {
                #pragma unroll
                for (lw_index b_fetch_column_5 = 0; b_fetch_column_5 < 1; ++b_fetch_column_5) {
                  if (8 * b_fetch_row_5 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                    LW_STORE(__local, float, 2, &b_fetch[64 * b_fetch_row_5 + 48 * (slab & 1) + 8 * b_fetch_column_5 + 8 * ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3)], LW_LOAD(__private, float, 2, &b_fetch_next[2 * b_fetch_column_5 + 2 * b_fetch_row_5]));
                  }
                }
              }
            }
            if (6 * slab < k - 6) {
              #pragma unroll
              for (lw_index a_fetch_pass_3 = 0; a_fetch_pass_3 < 1; ++a_fetch_pass_3) {
                if (((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                  if (4 * i_outer + ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < m) {
                    const int2 lw_1 = (((int2)(0, 1)) < ((int) (k - 2 * ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) - 6 * slab - 6)));
                    if (!((4 * i_outer < m - 10) && (6 * slab < k - 11))) {
                      lw_store_some_private_float2(&a_fetch_next[2 * a_fetch_pass_3], lw_load_some_global_float2(&a[6 * slab + 2 * ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)) + 6], lw_1), lw_1);
                    }
                  }
                }
              }
            }
          }
          if (6 * slab < k - 11 && 4 * i_outer < m - 10) {
            #pragma unroll
            for (lw_index a_fetch_pass_4 = 0; a_fetch_pass_4 < 1; ++a_fetch_pass_4) {
              if (((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                LW_STORE(__private, float, 2, &a_fetch_next[2 * a_fetch_pass_4], LW_LOAD(__global, float, 2, &a[6 * slab + 2 * ((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)) + 6]));
              }
            }
          }
          if (4 * i_outer < m) {
            if (6 * slab < k - 6) {
              #pragma unroll
              for (lw_index b_fetch_row_3 = 0; b_fetch_row_3 < 1; ++b_fetch_row_3) {
                #pragma unroll
                for (lw_index b_fetch_column_3 = 0; b_fetch_column_3 < 1; ++b_fetch_column_3) {
                  {
                    const int2 lw_1 = (((int2)(0, 1)) < ((int) (n - 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) - 8 * b_fetch_column_3 - 8 * j_outer)));
                    if (8 * b_fetch_row_3 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                      if (8 * b_fetch_row_3 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < k - 6) {
                        if (!((8 * j_outer < n - 7) && (6 * slab < k - 13))) {
                          lw_store_some_private_float2(&b_fetch_next[2 * b_fetch_column_3 + 2 * b_fetch_row_3], lw_load_some_global_float2(&b[8 * b_fetch_column_3 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_3 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 6)], lw_1), lw_1);
                        }
                      }
                    }
                  }
                }
              }
            }
            if (6 * slab < k - 13 && 8 * j_outer < n - 7) {
              #pragma unroll
              for (lw_index b_fetch_row_4 = 0; b_fetch_row_4 < 1; ++b_fetch_row_4) {
                #pragma unroll
                for (lw_index b_fetch_column_4 = 0; b_fetch_column_4 < 1; ++b_fetch_column_4) {
                  if (8 * b_fetch_row_4 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                    LW_STORE(__private, float, 2, &b_fetch_next[2 * b_fetch_column_4 + 2 * b_fetch_row_4], LW_LOAD(__global, float, 2, &b[8 * b_fetch_column_4 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_4 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 6)]));
                  }
                }
              }
            }
          }
          barrier(CLK_LOCAL_MEM_FENCE);
          if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
            for (lw_index step = 0; step < lw_min(6, k - 6 * slab); ++step) {
              acc_slab_step = acc_slab_step + a_fetch[24 * (slab & 1) + 4 * step + i_inner] * b_fetch[48 * (slab & 1) + 8 * step + j_inner];
            }
          }
        } while (++slab < lw_floor_div(k + 5, 6));
      }
      if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
        c[8 * j_outer + j_inner + n * (4 * i_outer + i_inner)] = acc_slab_step;
      }
    } while (++i_outer < ((m + 3) >> 2));
  }
}

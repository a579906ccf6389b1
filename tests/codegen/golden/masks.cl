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

LW_UNALIGNED(int, 2)

static inline float2 lw_sqrt_float2(float2 a)
{
  #if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
  return (float2)(__builtin_sqrtf(a.s0), __builtin_sqrtf(a.s1));
  #else
  return sqrt(a);
  #endif
}

static inline float2 lw_load_some_global_float2(const __global float *at, int2 mask)
{
  union { float2 whole; float lane[2]; } value;
  union { int2 whole; int lane[2]; } on = {mask};
  for (int l = 0; l < 2; ++l)
    value.lane[l] = on.lane[l] ? *(at + l) : 0;
  return value.whole;
}

static inline void lw_store_some_global_float2(__global float *at, float2 whole, int2 mask)
{
  union { float2 whole; float lane[2]; } value = {whole};
  union { int2 whole; int lane[2]; } on = {mask};
  for (int l = 0; l < 2; ++l)
    if (on.lane[l]) *(at + l) = value.lane[l];
}

static inline int2 lw_load_some_global_int2(const __global int *at, int2 mask)
{
  union { int2 whole; int lane[2]; } value;
  union { int2 whole; int lane[2]; } on = {mask};
  for (int l = 0; l < 2; ++l)
    value.lane[l] = on.lane[l] ? *(at + l) : 0;
  return value.whole;
}

static inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void loopy_kernel(
    __global const int *restrict at,
    __global const float *restrict x,
    __global float *restrict y,
    __global float *restrict z,
    const int lw_n)
{
  const lw_index n = lw_n;
  {
    lw_index i_outer = 0;
    for (; i_outer < lw_min(((n + 1) >> 1), (n >> 1)); ++i_outer) {
      {
        const int2 lw_1 = (LW_LOAD(__global, float, 2, &x[2 * i_outer]) > 0.0f);
        LW_STORE(__global, float, 2, &y[2 * i_outer], (lw_1 ? ((float2)((lw_1.s0 != 0) ? x[(lw_index) at[2 * i_outer]] : 0.0f, (lw_1.s1 != 0) ? x[(lw_index) at[2 * i_outer + 1]] : 0.0f)) : ((float2)((-INFINITY)))));
      }
      {
        const int2 lw_1 = LW_LOAD(__global, int, 2, &at[2 * i_outer]);
        const int lw_2 = 3;
        const int2 lw_3 = lw_1 % lw_2;
        const int2 lw_4 = (lw_3 + (((lw_3 != 0) & ((lw_1 ^ lw_2) < 0)) ? ((int2)(lw_2)) : ((int2)(0))) == 0);
        const float2 lw_5 = LW_LOAD(__global, float, 2, &x[n - 2 * i_outer - 2]);
        const float2 lw_6 = lw_sqrt_float2(((float2)(lw_5.s1, lw_5.s0)));
        if (lw_4.s0 != 0) { z[(lw_index) at[2 * i_outer]] = lw_6.s0; }
        if (lw_4.s1 != 0) { z[(lw_index) at[2 * i_outer + 1]] = lw_6.s1; }
      }
    }
    for (; i_outer < ((n + 1) >> 1); ++i_outer) {
      {
        const int2 lw_1 = (((int2)(0, 1)) < ((int) (1)));
        const int2 lw_2 = lw_1 & (((int2)(0, 1)) >= ((int) (0)));
        const int2 lw_3 = (lw_load_some_global_float2(&x[2 * i_outer], lw_2) > 0.0f);
        const int2 lw_4 = lw_2 & lw_3;
        const int2 lw_5 = lw_2 & (~lw_3);
        lw_store_some_global_float2(&y[2 * i_outer], (lw_3 ? ((float2)((lw_4.s0 != 0) ? x[(lw_index) at[2 * i_outer]] : 0.0f, (lw_4.s1 != 0) ? x[(lw_index) at[2 * i_outer + 1]] : 0.0f)) : ((float2)((-INFINITY)))), lw_2);
      }
      {
        const int2 lw_1 = (((int2)(0, 1)) < ((int) (1)));
        const int2 lw_2 = lw_1 & (((int2)(0, 1)) >= ((int) (0)));
        const int2 lw_3 = lw_load_some_global_int2(&at[2 * i_outer], lw_2);
        const int lw_4 = 3;
        const int2 lw_5 = lw_3 % lw_4;
        const int2 lw_6 = lw_2 & (lw_5 + (((lw_5 != 0) & ((lw_3 ^ lw_4) < 0)) ? ((int2)(lw_4)) : ((int2)(0))) == 0);
        const float2 lw_7 = lw_sqrt_float2(((float2)((lw_6.s0 != 0) ? x[n - 2 * i_outer - 1] : 0.0f, (lw_6.s1 != 0) ? x[n - 2 * i_outer - 2] : 0.0f)));
        if (lw_6.s0 != 0) { z[(lw_index) at[2 * i_outer]] = lw_7.s0; }
        if (lw_6.s1 != 0) { z[(lw_index) at[2 * i_outer + 1]] = lw_7.s1; }
      }
    }
  }
}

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

LW_UNALIGNED(float, 4)

static inline float4 lw_fabs_float4(float4 a)
{
  #if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
  return (float4)(__builtin_fabsf(a.s0), __builtin_fabsf(a.s1), __builtin_fabsf(a.s2), __builtin_fabsf(a.s3));
  #else
  return fabs(a);
  #endif
}

static inline float4 lw_fmax_float4(float4 a, float4 b)
{
  #if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
  return a > b || b != b ? a : b;
  #else
  return fmax(a, b);
  #endif
}

static inline float4 lw_load_some_global_float4(const __global float *at, int4 mask)
{
  #if defined(__AVX__) && defined(__clang__)
  return as_float4(__builtin_ia32_maskloadps((const float4 *) (size_t) at, mask));
  #else
  union { float4 whole; float lane[4]; } value;
  union { int4 whole; int lane[4]; } on = {mask};
  for (int l = 0; l < 4; ++l)
    value.lane[l] = on.lane[l] ? *(at + l) : 0;
  return value.whole;
  #endif
}

static inline void lw_store_some_global_float4(__global float *at, float4 whole, int4 mask)
{
  #if defined(__AVX__) && defined(__clang__)
  __builtin_ia32_maskstoreps((float4 *) (size_t) at, mask, as_float4(whole));
  #else
  union { float4 whole; float lane[4]; } value = {whole};
  union { int4 whole; int lane[4]; } on = {mask};
  for (int l = 0; l < 4; ++l)
    if (on.lane[l]) *(at + l) = value.lane[l];
  #endif
}

static inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void loopy_kernel(
    __global const float *restrict z,
    __global const half *restrict h,
    __global float *restrict y,
    const int lw_n)
{
  const lw_index n = lw_n;
  {
    lw_index i_outer = 0;
    for (; i_outer < lw_min(((n + 3) >> 2), (n >> 2)); ++i_outer) {
      {
        const float4 lw_1 = LW_LOAD(__global, float, 4, &z[8 * i_outer]);
        const float4 lw_2 = LW_LOAD(__global, float, 4, &z[8 * i_outer + 4]);
        const float4 lw_3 = ((float4)(lw_1.s0, lw_1.s2, lw_2.s0, lw_2.s2));
        const float4 lw_4 = ((float4)(lw_1.s1, lw_1.s3, lw_2.s1, lw_2.s3));
        const float4 lw_5 = exp(lw_3);
        const float4 lw_6 = lw_3 * lw_3 - lw_4 * lw_4;
        const float4 lw_7 = lw_3 * lw_4 + lw_4 * lw_3;
        const float4 lw_8 = 1.0f / lw_fmax_float4(lw_fabs_float4(lw_6), lw_fabs_float4(lw_7));
        const float4 lw_9 = lw_6 * lw_8;
        const float4 lw_10 = lw_7 * lw_8;
        const float4 lw_11 = cos(lw_4) * lw_5;
        const float4 lw_12 = sin(lw_4) * lw_5;
        const float4 lw_13 = -lw_10;
        const float4 lw_14 = lw_8 / (lw_9 * lw_9 + lw_10 * lw_10);
        const float4 lw_15 = vload_half4(0, &h[8 * i_outer]);
        const float4 lw_16 = vload_half4(0, &h[8 * i_outer + 3]);
        const float4 lw_17 = (lw_11 * lw_9 - lw_12 * lw_13) * lw_14 + ((float4)(lw_15.s0, lw_15.s2, lw_16.s1, lw_16.s3));
        const float4 lw_18 = (lw_11 * lw_13 + lw_12 * lw_9) * lw_14;
        LW_STORE(__global, float, 4, &y[8 * i_outer], ((float4)(lw_17.s0, lw_18.s0, lw_17.s1, lw_18.s1)));
        LW_STORE(__global, float, 4, &y[8 * i_outer + 4], ((float4)(lw_17.s2, lw_18.s2, lw_17.s3, lw_18.s3)));
      }
    }
    for (; i_outer < ((n + 3) >> 2); ++i_outer) {
      {
        const int4 lw_1 = (((int4)(0, 1, 2, 3)) < ((int) (n - 4 * i_outer)));
        const float4 lw_2 = lw_load_some_global_float4(&z[8 * i_outer], ((int4)(lw_1.s0, lw_1.s0, lw_1.s1, lw_1.s1)));
        const float4 lw_3 = lw_load_some_global_float4(&z[8 * i_outer + 4], ((int4)(lw_1.s2, lw_1.s2, lw_1.s3, lw_1.s3)));
        const float4 lw_4 = ((float4)(lw_2.s0, lw_2.s2, lw_3.s0, lw_3.s2));
        const float4 lw_5 = ((float4)(lw_2.s1, lw_2.s3, lw_3.s1, lw_3.s3));
        const float4 lw_6 = exp(lw_4);
        const float4 lw_7 = lw_4 * lw_4 - lw_5 * lw_5;
        const float4 lw_8 = lw_4 * lw_5 + lw_5 * lw_4;
        const float4 lw_9 = 1.0f / lw_fmax_float4(lw_fabs_float4(lw_7), lw_fabs_float4(lw_8));
        const float4 lw_10 = lw_7 * lw_9;
        const float4 lw_11 = lw_8 * lw_9;
        const float4 lw_12 = cos(lw_5) * lw_6;
        const float4 lw_13 = sin(lw_5) * lw_6;
        const float4 lw_14 = -lw_11;
        const float4 lw_15 = lw_9 / (lw_10 * lw_10 + lw_11 * lw_11);
        const float4 lw_16 = (lw_12 * lw_10 - lw_13 * lw_14) * lw_15 + ((float4)((lw_1.s0 != 0) ? vload_half(0, &h[8 * i_outer]) : 0.0f, (lw_1.s1 != 0) ? vload_half(0, &h[8 * i_outer + 2]) : 0.0f, (lw_1.s2 != 0) ? vload_half(0, &h[8 * i_outer + 4]) : 0.0f, (lw_1.s3 != 0) ? vload_half(0, &h[8 * i_outer + 6]) : 0.0f));
        const float4 lw_17 = (lw_12 * lw_14 + lw_13 * lw_10) * lw_15;
        lw_store_some_global_float4(&y[8 * i_outer], ((float4)(lw_16.s0, lw_17.s0, lw_16.s1, lw_17.s1)), ((int4)(lw_1.s0, lw_1.s0, lw_1.s1, lw_1.s1)));
        lw_store_some_global_float4(&y[8 * i_outer + 4], ((float4)(lw_16.s2, lw_17.s2, lw_16.s3, lw_17.s3)), ((int4)(lw_1.s2, lw_1.s2, lw_1.s3, lw_1.s3)));
      }
    }
  }
}

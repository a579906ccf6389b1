#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

#if defined(__OPENCL_VERSION__) && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define LW_LOOK_AHEAD(array, byte) __builtin_prefetch((const void *) ((size_t) (array) + (byte)), 0, 2)
#else
#define LW_LOOK_AHEAD(array, byte) ((void) (byte))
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

static inline void lw_store_uncached_float4(__global float *at, float4 whole)
{
  #if defined(__clang__) && defined(__x86_64__)
  union { float4 whole; float4 piece[1]; int word[4]; } value = {whole};
  if ((size_t) at % 16) for (int n = 0; n < 4; ++n) __builtin_nontemporal_store(value.word[n], (__global int *) at + n);
  else for (int n = 0; n < 1; ++n) __builtin_nontemporal_store(value.piece[n], (__global float4 *) at + n);
  #else
  LW_STORE(__global, float, 4, at, whole);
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

#if defined(__clang__) && defined(__x86_64__)
#define LW_FINISH_STORES() __builtin_ia32_sfence()
#else
#define LW_FINISH_STORES()
#endif

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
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
  const lw_index i_outer = (lw_index) get_group_id(0);
  float4 acc_l[2];
  if (2 * i_outer < m - 1) {
    for (lw_index vector = 0; vector < ((n + 3) >> 2); ++vector) {
      #pragma unroll
      for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
        acc_l[i_inner] = ((float4)(0.0f));
      }
      if (4 * vector < n - 3) {
        for (lw_index l = 0; l < k; ++l) {
          {
            {
              const lw_index lw_at = 4 * vector + n * (l + 2);
              LW_LOOK_AHEAD(b, 4l * lw_at);
            }
          }
          #pragma unroll
          for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
            acc_l[i_inner] = acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * LW_LOAD(__global, float, 4, &b[4 * vector + n * l]);
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
          lw_store_uncached_float4(&c[4 * vector + n * (2 * i_outer + i_inner)], acc_l[i_inner]);
        }
      } else {
        for (lw_index l = 0; l < k; ++l) {
          {
            {
              const lw_index lw_at = 4 * vector + n * (l + 2);
              LW_LOOK_AHEAD(b, 4l * lw_at);
            }
          }
          #pragma unroll
          for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
            {
              const int4 lw_1 = (((int4)(0, 1, 2, 3)) < ((int) (n - 4 * vector)));
              acc_l[i_inner] = (lw_1 ? (acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load_some_global_float4(&b[4 * vector + n * l], lw_1)) : acc_l[i_inner]);
            }
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
          {
            const int4 lw_1 = (((int4)(0, 1, 2, 3)) < ((int) (n - 4 * vector)));
            lw_store_some_global_float4(&c[4 * vector + n * (2 * i_outer + i_inner)], acc_l[i_inner], lw_1);
          }
        }
      }
    }
  } else {
    for (lw_index vector = 0; vector < ((n + 3) >> 2); ++vector) {
      #pragma unroll
      for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
        acc_l[i_inner] = ((float4)(0.0f));
      }
      if (4 * vector < n - 3) {
        for (lw_index l = 0; l < k; ++l) {
          {
            {
              const lw_index lw_at = 4 * vector + n * (l + 2);
              LW_LOOK_AHEAD(b, 4l * lw_at);
            }
          }
          #pragma unroll
          for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
            acc_l[i_inner] = acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * LW_LOAD(__global, float, 4, &b[4 * vector + n * l]);
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
          lw_store_uncached_float4(&c[4 * vector + n * (2 * i_outer + i_inner)], acc_l[i_inner]);
        }
      } else {
        for (lw_index l = 0; l < k; ++l) {
          {
            {
              const lw_index lw_at = 4 * vector + n * (l + 2);
              LW_LOOK_AHEAD(b, 4l * lw_at);
            }
          }
          #pragma unroll
          for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
            {
              const int4 lw_1 = (((int4)(0, 1, 2, 3)) < ((int) (n - 4 * vector)));
              acc_l[i_inner] = (lw_1 ? (acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load_some_global_float4(&b[4 * vector + n * l], lw_1)) : acc_l[i_inner]);
            }
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
          {
            const int4 lw_1 = (((int4)(0, 1, 2, 3)) < ((int) (n - 4 * vector)));
            lw_store_some_global_float4(&c[4 * vector + n * (2 * i_outer + i_inner)], acc_l[i_inner], lw_1);
          }
        }
      }
    }
  }
  LW_FINISH_STORES();
}

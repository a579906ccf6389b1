#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif

// Define LW_ALIGN_x as 16 for wide loads and stores, where array x and each of its rows start on 16 bytes.
#ifndef LW_ALIGN_z
#define LW_ALIGN_z 4
#endif
#ifndef LW_ALIGN_y
#define LW_ALIGN_y 4
#endif

#define LW_INLINE __device__ __forceinline__
#define LW_EACH_LANE(n) _Pragma("unroll") for (int l = 0; l < (n); ++l)
#define LW_OPERATOR(op) \
  friend LW_INLINE lw_vector operator op(lw_vector a, lw_vector b) \
  { LW_EACH_LANE(N) a.s[l] = a.s[l] op b.s[l]; return a; }

// N values in registers, with arithmetic lane by lane.
template <typename T, int N> struct lw_vector
{
  static constexpr int lanes = N;
  T s[N];
  lw_vector() = default;
  LW_INLINE lw_vector(T all) { LW_EACH_LANE(N) s[l] = all; }
  template <typename... Rest> LW_INLINE lw_vector(T a, T b, Rest... rest) : s{a, b, T(rest)...} {}
  LW_OPERATOR(+) LW_OPERATOR(-) LW_OPERATOR(*) LW_OPERATOR(/)
  friend LW_INLINE lw_vector operator-(lw_vector a) { LW_EACH_LANE(N) a.s[l] = -a.s[l]; return a; }
  LW_OPERATOR(%) LW_OPERATOR(&) LW_OPERATOR(|) LW_OPERATOR(^) LW_OPERATOR(<<) LW_OPERATOR(>>)
  friend LW_INLINE lw_vector operator~(lw_vector a) { return a ^ T(-1); }
  // A comparison gives a mask: -1 in the lanes where it holds, and 0 in the others.
#define LW_COMPARISON(op) \
  friend LW_INLINE lw_vector<int, N> operator op(lw_vector a, lw_vector b) \
  { lw_vector<int, N> mask; LW_EACH_LANE(N) mask.s[l] = -(a.s[l] op b.s[l]); return mask; }
  LW_COMPARISON(==) LW_COMPARISON(!=) LW_COMPARISON(<) LW_COMPARISON(<=) LW_COMPARISON(>) LW_COMPARISON(>=)
};

typedef lw_vector<float, 4> lw_float4;
typedef lw_vector<int, 4> lw_int4;

// As much of N adjacent values as one instruction can move, if ALIGN divides their address.
template <typename T, int N, int ALIGN> struct lw_piece
{
  static constexpr int most = ALIGN > sizeof(T) ? ALIGN / sizeof(T) : 1, length = N < most ? N : most;
  struct alignas(length * sizeof(T)) type { T s[length]; };
};

template <typename V, int ALIGN, typename T> LW_INLINE V lw_load(const T *at)
{
  typedef lw_piece<T, V::lanes, ALIGN> P;
  typename P::type pieces[V::lanes / P::length];
  V value;
  LW_EACH_LANE(V::lanes / P::length) pieces[l] = ((const typename P::type *) at)[l];
  LW_EACH_LANE(V::lanes) value.s[l] = pieces[l / P::length].s[l % P::length];
  return value;
}

__device__ inline lw_float4 lw_exp_float4(lw_float4 a)
{
  LW_EACH_LANE(4) a.s[l] = expf(a.s[l]);
  return a;
}

__device__ inline lw_float4 lw_cos_float4(lw_float4 a)
{
  LW_EACH_LANE(4) a.s[l] = cosf(a.s[l]);
  return a;
}

__device__ inline lw_float4 lw_sin_float4(lw_float4 a)
{
  LW_EACH_LANE(4) a.s[l] = sinf(a.s[l]);
  return a;
}

__device__ inline lw_float4 lw_fabs_float4(lw_float4 a)
{
  LW_EACH_LANE(4) a.s[l] = fabsf(a.s[l]);
  return a;
}

__device__ inline lw_float4 lw_fmax_float4(lw_float4 a, lw_float4 b)
{
  LW_EACH_LANE(4) a.s[l] = fmaxf(a.s[l], b.s[l]);
  return a;
}

template <typename V, int ALIGN, typename T> LW_INLINE void lw_store(T *at, V value)
{
  typedef lw_piece<T, V::lanes, ALIGN> P;
  typename P::type pieces[V::lanes / P::length];
  LW_EACH_LANE(V::lanes) pieces[l / P::length].s[l % P::length] = value.s[l];
  LW_EACH_LANE(V::lanes / P::length) ((typename P::type *) at)[l] = pieces[l];
}

template <typename V, typename T> LW_INLINE V lw_load_some(const T *at, lw_vector<int, V::lanes> mask)
{
  V value = 0;
  LW_EACH_LANE(V::lanes) if (mask.s[l]) value.s[l] = at[l];
  return value;
}

template <typename V, typename T> LW_INLINE void lw_store_some(T *at, V value, lw_vector<int, V::lanes> mask)
{
  LW_EACH_LANE(V::lanes) if (mask.s[l]) at[l] = value.s[l];
}

__device__ inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

// Half precision, for storage only.
struct lw_half
{
  unsigned short bits;
  lw_half() = default;
  __device__ lw_half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { float value; asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value; }
};

// Launch with blocks of 1 threads.
extern "C" __global__ __launch_bounds__(1)
void loopy_kernel(
    const float *__restrict__ z,
    const lw_half *__restrict__ h,
    float *__restrict__ y,
    const int lw_n)
{
  z = (const float *) __builtin_assume_aligned(z, LW_ALIGN_z);
  y = (float *) __builtin_assume_aligned(y, LW_ALIGN_y);
  const lw_index n = LW_SIZE_n;
  {
    lw_index i_outer = 0;
    for (; i_outer < lw_min(((n + 3) >> 2), (n >> 2)); ++i_outer) {
      {
        const lw_float4 lw_1 = lw_load<lw_float4, LW_ALIGN_z>(&z[8 * i_outer]);
        const lw_float4 lw_2 = lw_load<lw_float4, LW_ALIGN_z>(&z[8 * i_outer + 4]);
        const lw_float4 lw_3 = lw_float4(lw_1.s[0], lw_1.s[2], lw_2.s[0], lw_2.s[2]);
        const lw_float4 lw_4 = lw_float4(lw_1.s[1], lw_1.s[3], lw_2.s[1], lw_2.s[3]);
        const lw_float4 lw_5 = lw_exp_float4(lw_3);
        const lw_float4 lw_6 = lw_3 * lw_3 - lw_4 * lw_4;
        const lw_float4 lw_7 = lw_3 * lw_4 + lw_4 * lw_3;
        const lw_float4 lw_8 = 1.0f / lw_fmax_float4(lw_fabs_float4(lw_6), lw_fabs_float4(lw_7));
        const lw_float4 lw_9 = lw_6 * lw_8;
        const lw_float4 lw_10 = lw_7 * lw_8;
        const lw_float4 lw_11 = lw_cos_float4(lw_4) * lw_5;
        const lw_float4 lw_12 = lw_sin_float4(lw_4) * lw_5;
        const lw_float4 lw_13 = -lw_10;
        const lw_float4 lw_14 = lw_8 / (lw_9 * lw_9 + lw_10 * lw_10);
        const lw_float4 lw_15 = (lw_11 * lw_9 - lw_12 * lw_13) * lw_14 + lw_float4(float(h[8 * i_outer]), float(h[8 * i_outer + 2]), float(h[8 * i_outer + 4]), float(h[8 * i_outer + 6]));
        const lw_float4 lw_16 = (lw_11 * lw_13 + lw_12 * lw_9) * lw_14;
        lw_store<lw_float4, LW_ALIGN_y>(&y[8 * i_outer], lw_float4(lw_15.s[0], lw_16.s[0], lw_15.s[1], lw_16.s[1]));
        lw_store<lw_float4, LW_ALIGN_y>(&y[8 * i_outer + 4], lw_float4(lw_15.s[2], lw_16.s[2], lw_15.s[3], lw_16.s[3]));
      }
    }
    for (; i_outer < ((n + 3) >> 2); ++i_outer) {
      {
        const lw_int4 lw_1 = (lw_int4(0, 1, 2, 3) < ((int) (n - 4 * i_outer)));
        const lw_float4 lw_2 = lw_load_some<lw_float4>(z + (8 * i_outer), lw_int4(lw_1.s[0], lw_1.s[0], lw_1.s[1], lw_1.s[1]));
        const lw_float4 lw_3 = lw_load_some<lw_float4>(z + (8 * i_outer + 4), lw_int4(lw_1.s[2], lw_1.s[2], lw_1.s[3], lw_1.s[3]));
        const lw_float4 lw_4 = lw_float4(lw_2.s[0], lw_2.s[2], lw_3.s[0], lw_3.s[2]);
        const lw_float4 lw_5 = lw_float4(lw_2.s[1], lw_2.s[3], lw_3.s[1], lw_3.s[3]);
        const lw_float4 lw_6 = lw_exp_float4(lw_4);
        const lw_float4 lw_7 = lw_4 * lw_4 - lw_5 * lw_5;
        const lw_float4 lw_8 = lw_4 * lw_5 + lw_5 * lw_4;
        const lw_float4 lw_9 = 1.0f / lw_fmax_float4(lw_fabs_float4(lw_7), lw_fabs_float4(lw_8));
        const lw_float4 lw_10 = lw_7 * lw_9;
        const lw_float4 lw_11 = lw_8 * lw_9;
        const lw_float4 lw_12 = lw_cos_float4(lw_5) * lw_6;
        const lw_float4 lw_13 = lw_sin_float4(lw_5) * lw_6;
        const lw_float4 lw_14 = -lw_11;
        const lw_float4 lw_15 = lw_9 / (lw_10 * lw_10 + lw_11 * lw_11);
        const lw_float4 lw_16 = (lw_12 * lw_10 - lw_13 * lw_14) * lw_15 + lw_float4((lw_1.s[0] != 0) ? float(h[8 * i_outer]) : 0.0f, (lw_1.s[1] != 0) ? float(h[8 * i_outer + 2]) : 0.0f, (lw_1.s[2] != 0) ? float(h[8 * i_outer + 4]) : 0.0f, (lw_1.s[3] != 0) ? float(h[8 * i_outer + 6]) : 0.0f);
        const lw_float4 lw_17 = (lw_12 * lw_14 + lw_13 * lw_10) * lw_15;
        lw_store_some<lw_float4>(y + (8 * i_outer), lw_float4(lw_16.s[0], lw_17.s[0], lw_16.s[1], lw_17.s[1]), lw_int4(lw_1.s[0], lw_1.s[0], lw_1.s[1], lw_1.s[1]));
        lw_store_some<lw_float4>(y + (8 * i_outer + 4), lw_float4(lw_16.s[2], lw_17.s[2], lw_16.s[3], lw_17.s[3]), lw_int4(lw_1.s[2], lw_1.s[2], lw_1.s[3], lw_1.s[3]));
      }
    }
  }
}

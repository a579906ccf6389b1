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
#ifndef LW_ALIGN_x
#define LW_ALIGN_x 4
#endif
#ifndef LW_ALIGN_y
#define LW_ALIGN_y 4
#endif
#ifndef LW_ALIGN_at
#define LW_ALIGN_at 4
#endif

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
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

typedef lw_vector<float, 2> lw_float2;
typedef lw_vector<int, 2> lw_int2;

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

template <typename V> LW_INLINE V lw_select(lw_vector<int, V::lanes> mask, V then, V otherwise)
{
  LW_EACH_LANE(V::lanes) then.s[l] = mask.s[l] ? then.s[l] : otherwise.s[l];
  return then;
}

template <typename V, int ALIGN, typename T> LW_INLINE void lw_store(T *at, V value)
{
  typedef lw_piece<T, V::lanes, ALIGN> P;
  typename P::type pieces[V::lanes / P::length];
  LW_EACH_LANE(V::lanes) pieces[l / P::length].s[l % P::length] = value.s[l];
  LW_EACH_LANE(V::lanes / P::length) ((typename P::type *) at)[l] = pieces[l];
}

__device__ inline lw_float2 lw_sqrt_float2(lw_float2 a)
{
  LW_EACH_LANE(2) a.s[l] = sqrtf(a.s[l]);
  return a;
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

// Launch with blocks of 1 threads.
extern "C" __global__ __launch_bounds__(1)
void loopy_kernel(
    const int *__restrict__ at,
    const float *__restrict__ x,
    float *__restrict__ y,
    float *__restrict__ z,
    const int lw_n)
{
  const lw_index n = LW_SIZE_n;
  {
    lw_index i_outer = 0;
    for (; i_outer < lw_min(((n + 1) >> 1), (n >> 1)); ++i_outer) {
      {
        const lw_int2 lw_1 = (lw_load<lw_float2, LW_ALIGN_x>(&x[2 * i_outer]) > 0.0f);
        lw_store<lw_float2, LW_ALIGN_y>(&y[2 * i_outer], lw_select<lw_float2>(lw_1, lw_float2((lw_1.s[0] != 0) ? x[(lw_index) at[2 * i_outer]] : 0.0f, (lw_1.s[1] != 0) ? x[(lw_index) at[2 * i_outer + 1]] : 0.0f), lw_float2((-INFINITY))));
      }
      {
        const lw_int2 lw_1 = lw_load<lw_int2, LW_ALIGN_at>(&at[2 * i_outer]);
        const int lw_2 = 3;
        const lw_int2 lw_3 = lw_1 % lw_2;
        const lw_int2 lw_4 = (lw_3 + lw_select<lw_int2>(((lw_3 != 0) & ((lw_1 ^ lw_2) < 0)), lw_int2(lw_2), lw_int2(0)) == 0);
        const lw_float2 lw_5 = lw_load<lw_float2, 4>(&x[n - 2 * i_outer - 2]);
        const lw_float2 lw_6 = lw_sqrt_float2(lw_float2(lw_5.s[1], lw_5.s[0]));
        if (lw_4.s[0] != 0) { z[(lw_index) at[2 * i_outer]] = lw_6.s[0]; }
        if (lw_4.s[1] != 0) { z[(lw_index) at[2 * i_outer + 1]] = lw_6.s[1]; }
      }
    }
    for (; i_outer < ((n + 1) >> 1); ++i_outer) {
      {
        const lw_int2 lw_1 = (lw_int2(0, 1) < ((int) (1)));
        const lw_int2 lw_2 = lw_1 & (lw_int2(0, 1) >= ((int) (0)));
        const lw_int2 lw_3 = (lw_load_some<lw_float2>(x + (2 * i_outer), lw_2) > 0.0f);
        const lw_int2 lw_4 = lw_2 & lw_3;
        const lw_int2 lw_5 = lw_2 & (~lw_3);
        lw_store_some<lw_float2>(y + (2 * i_outer), lw_select<lw_float2>(lw_3, lw_float2((lw_4.s[0] != 0) ? x[(lw_index) at[2 * i_outer]] : 0.0f, (lw_4.s[1] != 0) ? x[(lw_index) at[2 * i_outer + 1]] : 0.0f), lw_float2((-INFINITY))), lw_2);
      }
      {
        const lw_int2 lw_1 = (lw_int2(0, 1) < ((int) (1)));
        const lw_int2 lw_2 = lw_1 & (lw_int2(0, 1) >= ((int) (0)));
        const lw_int2 lw_3 = lw_load_some<lw_int2>(at + (2 * i_outer), lw_2);
        const int lw_4 = 3;
        const lw_int2 lw_5 = lw_3 % lw_4;
        const lw_int2 lw_6 = lw_2 & (lw_5 + lw_select<lw_int2>(((lw_5 != 0) & ((lw_3 ^ lw_4) < 0)), lw_int2(lw_4), lw_int2(0)) == 0);
        const lw_float2 lw_7 = lw_sqrt_float2(lw_float2((lw_6.s[0] != 0) ? x[n - 2 * i_outer - 1] : 0.0f, (lw_6.s[1] != 0) ? x[n - 2 * i_outer - 2] : 0.0f));
        if (lw_6.s[0] != 0) { z[(lw_index) at[2 * i_outer]] = lw_7.s[0]; }
        if (lw_6.s[1] != 0) { z[(lw_index) at[2 * i_outer + 1]] = lw_7.s[1]; }
      }
    }
  }
}

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long long lw_index;
#endif

// Define LW_SIZE_n as a number for faster code that is right at that size n only.
#ifndef LW_SIZE_k
#define LW_SIZE_k lw_k
#endif
#ifndef LW_SIZE_m
#define LW_SIZE_m lw_m
#endif
#ifndef LW_SIZE_n
#define LW_SIZE_n lw_n
#endif

// Define LW_ALIGN_x as 16 for wide loads and stores, where array x and each of its rows start on 16 bytes.
#ifndef LW_ALIGN_b
#define LW_ALIGN_b 4
#endif
#ifndef LW_ALIGN_c
#define LW_ALIGN_c 4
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

#if defined(__OPENCL_VERSION__) && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define LW_LOOK_AHEAD(array, byte) __builtin_prefetch((const void *) ((size_t) (array) + (byte)), 0, 2)
#else
#define LW_LOOK_AHEAD(array, byte) ((void) (byte))
#endif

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

template <typename V> LW_INLINE V lw_select(lw_vector<int, V::lanes> mask, V then, V otherwise)
{
  LW_EACH_LANE(V::lanes) then.s[l] = mask.s[l] ? then.s[l] : otherwise.s[l];
  return then;
}

template <typename V, typename T> LW_INLINE void lw_store_some(T *at, V value, lw_vector<int, V::lanes> mask)
{
  LW_EACH_LANE(V::lanes) if (mask.s[l]) at[l] = value.s[l];
}

// Launch with blocks of 1 threads.
extern "C" __global__ __launch_bounds__(1)
void loopy_kernel(
    const float *__restrict__ a,
    const float *__restrict__ b,
    float *__restrict__ c,
    const int lw_k,
    const int lw_m,
    const int lw_n)
{
  const lw_index k = LW_SIZE_k;
  const lw_index m = LW_SIZE_m;
  const lw_index n = LW_SIZE_n;
  __builtin_assume(blockIdx.x < ((m + 1) >> 1));
  const lw_index i_outer = (lw_index) blockIdx.x;
  lw_float4 acc_l[2];
  if (2 * i_outer < m - 1) {
    for (lw_index vector = 0; vector < ((n + 3) >> 2); ++vector) {
      #pragma unroll
      for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
        acc_l[i_inner] = lw_float4(0.0f);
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
            acc_l[i_inner] = acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load<lw_float4, LW_ALIGN_b>(&b[4 * vector + n * l]);
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
          lw_store<lw_float4, LW_ALIGN_c>(&c[4 * vector + n * (2 * i_outer + i_inner)], acc_l[i_inner]);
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
              const lw_int4 lw_1 = (lw_int4(0, 1, 2, 3) < ((int) (n - 4 * vector)));
              acc_l[i_inner] = lw_select<lw_float4>(lw_1, (acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load_some<lw_float4>(b + (4 * vector + n * l), lw_1)), acc_l[i_inner]);
            }
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
          {
            const lw_int4 lw_1 = (lw_int4(0, 1, 2, 3) < ((int) (n - 4 * vector)));
            lw_store_some<lw_float4>(c + (4 * vector + n * (2 * i_outer + i_inner)), acc_l[i_inner], lw_1);
          }
        }
      }
    }
  } else {
    for (lw_index vector = 0; vector < ((n + 3) >> 2); ++vector) {
      #pragma unroll
      for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
        acc_l[i_inner] = lw_float4(0.0f);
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
            acc_l[i_inner] = acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load<lw_float4, LW_ALIGN_b>(&b[4 * vector + n * l]);
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
          lw_store<lw_float4, LW_ALIGN_c>(&c[4 * vector + n * (2 * i_outer + i_inner)], acc_l[i_inner]);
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
              const lw_int4 lw_1 = (lw_int4(0, 1, 2, 3) < ((int) (n - 4 * vector)));
              acc_l[i_inner] = lw_select<lw_float4>(lw_1, (acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load_some<lw_float4>(b + (4 * vector + n * l), lw_1)), acc_l[i_inner]);
            }
          }
        }
        #pragma unroll
        for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
          {
            const lw_int4 lw_1 = (lw_int4(0, 1, 2, 3) < ((int) (n - 4 * vector)));
            lw_store_some<lw_float4>(c + (4 * vector + n * (2 * i_outer + i_inner)), acc_l[i_inner], lw_1);
          }
        }
      }
    }
  }
}

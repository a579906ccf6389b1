"""Definitions that CUDA source may need, since CUDA has no vector arithmetic and NVRTC no headers."""

VECTOR = r"""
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
  friend LW_INLINE lw_vector operator-(lw_vector a) { LW_EACH_LANE(N) a.s[l] = -a.s[l]; return a; }%s
};
"""

INTEGER_OPERATORS = """
  LW_OPERATOR(%) LW_OPERATOR(&) LW_OPERATOR(|) LW_OPERATOR(^) LW_OPERATOR(<<) LW_OPERATOR(>>)
  friend LW_INLINE lw_vector operator~(lw_vector a) { return a ^ T(-1); }"""

COMPARISONS = r"""
  // A comparison gives a mask: -1 in the lanes where it holds, and 0 in the others.
#define LW_COMPARISON(op) \
  friend LW_INLINE lw_vector<int, N> operator op(lw_vector a, lw_vector b) \
  { lw_vector<int, N> mask; LW_EACH_LANE(N) mask.s[l] = -(a.s[l] op b.s[l]); return mask; }
  LW_COMPARISON(==) LW_COMPARISON(!=) LW_COMPARISON(<) LW_COMPARISON(<=) LW_COMPARISON(>) LW_COMPARISON(>=)"""

NON_FINITE = """
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#endif
"""

HALF_TYPES = {"float16": "lw_half", "bfloat16": "lw_bfloat16"}

NAMED = {
    "lw_bfloat16": """
// The upper half of a float, for storage only. Stores round to the nearest, and ties to even.
struct lw_bfloat16
{
  unsigned short bits;
  lw_bfloat16() = default;
  __device__ lw_bfloat16(float value)
  {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const unsigned wide = __float_as_uint(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float((unsigned) bits << 16); }
};
""",
    "lw_half": """
// Half precision, for storage only.
struct lw_half
{
  unsigned short bits;
  lw_half() = default;
  __device__ lw_half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { float value; asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value; }
};
""",
    "lw_piece": """
// As much of N adjacent values as one instruction can move, if ALIGN divides their address.
template <typename T, int N, int ALIGN> struct lw_piece
{
  static constexpr int most = ALIGN > sizeof(T) ? ALIGN / sizeof(T) : 1, length = N < most ? N : most;
  struct alignas(length * sizeof(T)) type { T s[length]; };
};
""",
    "lw_load": """
template <typename V, int ALIGN, typename T> LW_INLINE V lw_load(const T *at)
{
  typedef lw_piece<T, V::lanes, ALIGN> P;
  typename P::type pieces[V::lanes / P::length];
  V value;
  LW_EACH_LANE(V::lanes / P::length) pieces[l] = ((const typename P::type *) at)[l];
  LW_EACH_LANE(V::lanes) value.s[l] = pieces[l / P::length].s[l % P::length];
  return value;
}
""",
    "lw_store": """
template <typename V, int ALIGN, typename T> LW_INLINE void lw_store(T *at, V value)
{
  typedef lw_piece<T, V::lanes, ALIGN> P;
  typename P::type pieces[V::lanes / P::length];
  LW_EACH_LANE(V::lanes) pieces[l / P::length].s[l % P::length] = value.s[l];
  LW_EACH_LANE(V::lanes / P::length) ((typename P::type *) at)[l] = pieces[l];
}
""",
    "lw_load_some": """
template <typename V, typename T> LW_INLINE V lw_load_some(const T *at, lw_vector<int, V::lanes> mask)
{
  V value = 0;
  LW_EACH_LANE(V::lanes) if (mask.s[l]) value.s[l] = at[l];
  return value;
}
""",
    "lw_store_some": """
template <typename V, typename T> LW_INLINE void lw_store_some(T *at, V value, lw_vector<int, V::lanes> mask)
{
  LW_EACH_LANE(V::lanes) if (mask.s[l]) at[l] = value.s[l];
}
""",
    "lw_convert": """
template <typename V, typename From> LW_INLINE V lw_convert(From from)
{
  V value;
  LW_EACH_LANE(V::lanes) value.s[l] = from.s[l];
  return value;
}
""",
    "lw_select": """
template <typename V> LW_INLINE V lw_select(lw_vector<int, V::lanes> mask, V then, V otherwise)
{
  LW_EACH_LANE(V::lanes) then.s[l] = mask.s[l] ? then.s[l] : otherwise.s[l];
  return then;
}
""",
    "lw_any": """
template <int N> LW_INLINE bool lw_any(lw_vector<int, N> mask)
{
  int found = 0;
  LW_EACH_LANE(N) found |= mask.s[l];
  return found != 0;
}
""",
}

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
#ifndef LW_ALIGN_a
#define LW_ALIGN_a 4
#endif
#ifndef LW_ALIGN_b
#define LW_ALIGN_b 4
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

template <typename V, int ALIGN, typename T> LW_INLINE V lw_load(const T *at)
{
  typedef lw_piece<T, V::lanes, ALIGN> P;
  typename P::type pieces[V::lanes / P::length];
  V value;
  LW_EACH_LANE(V::lanes / P::length) pieces[l] = ((const typename P::type *) at)[l];
  LW_EACH_LANE(V::lanes) value.s[l] = pieces[l / P::length].s[l % P::length];
  return value;
}

__device__ inline lw_index lw_floor_div(lw_index a, lw_index b)
{
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

__device__ inline lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}

// Launch with blocks of 8 x 4 threads.
extern "C" __global__ __launch_bounds__(32, 2)
void loopy_kernel(
    const float *a,
    const float *b,
    float *__restrict__ c,
    const int lw_k,
    const int lw_m,
    const int lw_n)
{
  const lw_index k = LW_SIZE_k;
  const lw_index m = LW_SIZE_m;
  const lw_index n = LW_SIZE_n;
  __builtin_assume(blockIdx.x < ((n + 7) >> 3));
  const lw_index a_fetch_item_0 = (lw_index) threadIdx.x;
  const lw_index a_fetch_item_1 = (lw_index) threadIdx.y;
  const lw_index b_fetch_item_0 = (lw_index) threadIdx.x;
  const lw_index b_fetch_item_1 = (lw_index) threadIdx.y;
  const lw_index i_inner = (lw_index) threadIdx.y;
  const lw_index j_inner = (lw_index) threadIdx.x;
  const lw_index j_outer = (lw_index) blockIdx.x;
  __shared__ __align__(16) float a_fetch[48];
  float a_fetch_next[2];
  float acc_slab_step;
  __shared__ __align__(16) float b_fetch[96];
  float b_fetch_next[2];
  {
    lw_index i_outer = 0;
    do {
      if (4 * i_outer < m) {
        #pragma unroll
        for (lw_index a_fetch_pass_0 = 0; a_fetch_pass_0 < 1; ++a_fetch_pass_0) {
          lw_store<lw_float2, 4>(&a_fetch_next[2 * a_fetch_pass_0], lw_float2(0.0f));
        }
        if (k >= 1) {
          #pragma unroll
          for (lw_index a_fetch_pass_1 = 0; a_fetch_pass_1 < 1; ++a_fetch_pass_1) {
            if (((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
              if (4 * i_outer + ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < m) {
                const lw_int2 lw_1 = (lw_int2(0, 1) < ((int) (k - 2 * ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3))));
                if (!((4 * i_outer < m - 10) && (k >= 6))) {
                  lw_store_some<lw_float2>(a_fetch_next + (2 * a_fetch_pass_1), lw_load_some<lw_float2>(a + (2 * ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3))), lw_1), lw_1);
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
            lw_store<lw_float2, 4>(&a_fetch_next[2 * a_fetch_pass_2], lw_load<lw_float2, LW_ALIGN_a>(&a[2 * ((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3))]));
          }
        }
      }
      if (4 * i_outer < m) {
        #pragma unroll
        for (lw_index b_fetch_row_0 = 0; b_fetch_row_0 < 1; ++b_fetch_row_0) {
          #pragma unroll
          for (lw_index b_fetch_column_0 = 0; b_fetch_column_0 < 1; ++b_fetch_column_0) {
            lw_store<lw_float2, 4>(&b_fetch_next[2 * b_fetch_column_0 + 2 * b_fetch_row_0], lw_float2(0.0f));
          }
        }
        if (k >= 1) {
          #pragma unroll
          for (lw_index b_fetch_row_1 = 0; b_fetch_row_1 < 1; ++b_fetch_row_1) {
            #pragma unroll
            for (lw_index b_fetch_column_1 = 0; b_fetch_column_1 < 1; ++b_fetch_column_1) {
              {
                const lw_int2 lw_1 = (lw_int2(0, 1) < ((int) (n - 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) - 8 * b_fetch_column_1 - 8 * j_outer)));
                if (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                  if (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < k) {
                    if (!((8 * j_outer < n - 7) && (k >= 8))) {
                      lw_store_some<lw_float2>(b_fetch_next + (2 * b_fetch_column_1 + 2 * b_fetch_row_1), lw_load_some<lw_float2>(b + (8 * b_fetch_column_1 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2))), lw_1), lw_1);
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
                lw_store<lw_float2, 4>(&b_fetch_next[2 * b_fetch_column_2 + 2 * b_fetch_row_2], lw_load<lw_float2, LW_ALIGN_b>(&b[8 * b_fetch_column_2 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_2 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2))]));
              }
            }
          }
        }
      }
      if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
        acc_slab_step = 0.0f;
      }
      __syncthreads();
      {
        lw_index slab = 0;
        do {
          if (4 * i_outer < m) {
            if (6 * slab < k) {
              #pragma unroll
              for (lw_index a_fetch_pass_5 = 0; a_fetch_pass_5 < 1; ++a_fetch_pass_5) {
                if (((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                  const lw_float2 lw_1 = lw_load<lw_float2, 4>(&a_fetch_next[2 * a_fetch_pass_5]);
                  a_fetch[24 * (slab & 1) + 8 * ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)] = lw_1.s[0];
                  a_fetch[24 * (slab & 1) + 8 * ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) + 4] = lw_1.s[1];
                }
              }
              #pragma unroll
              for (lw_index b_fetch_row_5 = 0; b_fetch_row_5 < 1; ++b_fetch_row_5) {
                #pragma unroll
                for (lw_index b_fetch_column_5 = 0; b_fetch_column_5 < 1; ++b_fetch_column_5) {
                  if (8 * b_fetch_row_5 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                    lw_store<lw_float2, 8>(&b_fetch[64 * b_fetch_row_5 + 48 * (slab & 1) + 8 * b_fetch_column_5 + 8 * ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3)], lw_load<lw_float2, 4>(&b_fetch_next[2 * b_fetch_column_5 + 2 * b_fetch_row_5]));
                  }
                }
              }
            }
            if (6 * slab < k - 6) {
              #pragma unroll
              for (lw_index a_fetch_pass_3 = 0; a_fetch_pass_3 < 1; ++a_fetch_pass_3) {
                if (((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                  if (4 * i_outer + ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < m) {
                    const lw_int2 lw_1 = (lw_int2(0, 1) < ((int) (k - 2 * ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) - 6 * slab - 6)));
                    if (!((4 * i_outer < m - 10) && (6 * slab < k - 11))) {
                      lw_store_some<lw_float2>(a_fetch_next + (2 * a_fetch_pass_3), lw_load_some<lw_float2>(a + (6 * slab + 2 * ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)) + 6), lw_1), lw_1);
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
                lw_store<lw_float2, 4>(&a_fetch_next[2 * a_fetch_pass_4], lw_load<lw_float2, LW_ALIGN_a>(&a[6 * slab + 2 * ((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)) + 6]));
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
                    const lw_int2 lw_1 = (lw_int2(0, 1) < ((int) (n - 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) - 8 * b_fetch_column_3 - 8 * j_outer)));
                    if (8 * b_fetch_row_3 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                      if (8 * b_fetch_row_3 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < k - 6) {
                        if (!((8 * j_outer < n - 7) && (6 * slab < k - 13))) {
                          lw_store_some<lw_float2>(b_fetch_next + (2 * b_fetch_column_3 + 2 * b_fetch_row_3), lw_load_some<lw_float2>(b + (8 * b_fetch_column_3 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_3 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 6)), lw_1), lw_1);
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
                    lw_store<lw_float2, 4>(&b_fetch_next[2 * b_fetch_column_4 + 2 * b_fetch_row_4], lw_load<lw_float2, LW_ALIGN_b>(&b[8 * b_fetch_column_4 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_4 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 6)]));
                  }
                }
              }
            }
          }
          __syncthreads();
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

#ifdef LW_NARROW_INDEX
typedef int lw_index;
#else
typedef long lw_index;
#endif

// C for GCC 9 or later, or for Clang. Build with: cc -O2 -march=native -fopenmp -fwrapv -fno-math-errno ... -lm
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wunused"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"

// To put several kernels in one file, define LW_NAME differently for each, and LW_ENTRY as static.
#ifndef LW_NAME
#define LW_NAME(name) name
#endif
#ifndef LW_ENTRY
#define LW_ENTRY
#endif

typedef float lw_float2 __attribute__((vector_size(8)));
typedef float lw_unaligned_float2 __attribute__((vector_size(8), aligned(4), may_alias));
typedef int lw_int2 __attribute__((vector_size(8)));

#ifndef LW_HAS_basics
#define LW_HAS_basics
#define LW_INLINE static inline __attribute__((always_inline))
#ifdef __clang__
// Left alone, Clang splits 64-byte vectors in two on Intel's processors.
#define LW_KERNEL static __attribute__((noinline, min_vector_width(512)))
#else
// GCC's loop optimiser may count an address from null. Looking in from outside, GCC then drops the call as useless.
#define LW_KERNEL static __attribute__((noipa))
#endif
#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif
typedef struct { float x, y; } lw_complex_float;
typedef struct { double x, y; } lw_complex_double;
#endif

#ifndef LW_HAS_launch
#define LW_HAS_launch
LW_INLINE long lw_size_min(long a, long b) { return a < b ? a : b; }
LW_INLINE long lw_size_max(long a, long b) { return a > b ? a : b; }
LW_INLINE long lw_size_div(long a, long b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
LW_INLINE long lw_size_mod(long a, long b) { return b ? a - b * lw_size_div(a, b) : 0; }

// The work-groups from `first` to below `last`, counted along axis 0 first. Axes 0 and 1 have `across` and `down`.
typedef struct { long first, last, across, down; } lw_groups;
typedef void lw_task(const void *arguments, const int *counters, lw_groups groups, char *scratch);

typedef struct {
  lw_task *task;
  const void *arguments;
  const int *counters;
  long count, across, down, threads, scratch_bytes;
  char *scratch;
} lw_job;

#if defined(_OPENMP) || defined(LW_GNU_OPENMP)
int omp_get_thread_num(void);
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);

// Each thread starts on a share of its own, which its caches may still hold, and then helps with the others'.
// The first word of a thread's scratch memory says how far its share has been taken.
static void lw_work(void *shared)
{
  const lw_job job = *(const lw_job *) shared;
  const long me = omp_get_thread_num(), piece = (job.count - 1) / (32 * job.threads) + 1;
  for (long turn = 0; turn < job.threads; ++turn) {
    const long owner = (me + turn) % job.threads, end = job.count * (owner + 1) / job.threads;
    long first, *next = (long *) (job.scratch + owner * job.scratch_bytes);
    while (__atomic_load_n(next, __ATOMIC_RELAXED) < end
           && (first = __atomic_fetch_add(next, piece, __ATOMIC_RELAXED)) < end) {
      const lw_groups groups = {first, lw_size_min(first + piece, end), job.across, job.down};
      job.task(job.arguments, job.counters, groups, job.scratch + me * job.scratch_bytes);
    }
  }
}
#endif

static void lw_launch(lw_task *task, const void *arguments, const int *counters, long across, long down, long deep,
                      char *scratch, long scratch_bytes, long threads)
{
  if (across < 1 || down < 1 || deep < 1) return;
  lw_job job = {task, arguments, counters, across * down * deep, across, down, threads, scratch_bytes, scratch};
#if defined(_OPENMP) || defined(LW_GNU_OPENMP)
  if (threads > 1 && job.count > 1) {
    for (long n = 0; n < threads; ++n) *(long *) (scratch + n * scratch_bytes) = job.count * n / threads;
#ifdef LW_GNU_OPENMP
    GOMP_parallel(lw_work, &job, (unsigned) threads, 0);  // What GCC makes of the pragma. Link with -lgomp.
#else
#pragma omp parallel num_threads(threads)
    lw_work(&job);
#endif
    return;
  }
#endif
  const lw_groups groups = {0, job.count, across, down};
  task(arguments, counters, groups, scratch);
}
#endif

#ifndef LW_HAS_all_float2
#define LW_HAS_all_float2
LW_INLINE lw_float2 lw_all_float2(float a)
{
  return ((lw_float2){a, a});
}
#endif

#ifndef LW_HAS_load_some_float2
#define LW_HAS_load_some_float2
LW_INLINE lw_float2 lw_load_some_float2(const float *at, lw_int2 mask)
{
  lw_float2 a = {0};
  for (int l = 0; l < 2; ++l) if (mask[l]) a[l] = *(at + l);
  return a;
}
#endif

#ifndef LW_HAS_store_some_float2
#define LW_HAS_store_some_float2
LW_INLINE void lw_store_some_float2(float *at, lw_float2 a, lw_int2 mask)
{
  for (int l = 0; l < 2; ++l) if (mask[l]) *(at + l) = a[l];
}
#endif

#ifndef LW_HAS_min
#define LW_HAS_min
LW_INLINE lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}
#endif

LW_KERNEL void LW_NAME(loopy_kernel)(
    const float *restrict a,
    const float *restrict b,
    float *restrict c,
    const int lw_given_k,
    const int lw_given_m,
    const int lw_given_n,
    float *restrict lw_all_acc_slab_step_,
    float *restrict lw_all_a_fetch_next_,
    float *restrict lw_all_b_fetch_next_,
    const lw_groups lw_range)
{
  lw_index lw_g0 = lw_range.first % lw_range.across, lw_g1 = lw_range.first / lw_range.across;
  lw_index lw_g2 = lw_g1 / lw_range.down;
  lw_g1 %= lw_range.down;
  for (lw_index lw_left = lw_range.last - lw_range.first; lw_left > 0; --lw_left) {
    const lw_index k = lw_given_k;
    const lw_index m = lw_given_m;
    const lw_index n = lw_given_n;
    const lw_index j_outer = (lw_index) lw_g0;
    float a_fetch[48];
    float b_fetch[96] __attribute__((aligned(64)));
    {
      lw_index i_outer = 0;
      do {
        for (lw_index lw_l1 = 0; lw_l1 < 4; ++lw_l1) {
          for (lw_index lw_l0 = 0; lw_l0 < 8; ++lw_l0) {
            float a_fetch_next[2];
            __builtin_memcpy(&a_fetch_next, lw_all_a_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, sizeof a_fetch_next);
            float acc_slab_step;
            __builtin_memcpy(&acc_slab_step, lw_all_acc_slab_step_ + 1 * lw_l0 + 8 * lw_l1, sizeof acc_slab_step);
            float b_fetch_next[2];
            __builtin_memcpy(&b_fetch_next, lw_all_b_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, sizeof b_fetch_next);
            const lw_index a_fetch_item_0 = (lw_index) lw_l0;
            const lw_index a_fetch_item_1 = (lw_index) lw_l1;
            const lw_index b_fetch_item_0 = (lw_index) lw_l0;
            const lw_index b_fetch_item_1 = (lw_index) lw_l1;
            const lw_index i_inner = (lw_index) lw_l1;
            const lw_index j_inner = (lw_index) lw_l0;
            if (4 * i_outer < m) {
              #pragma GCC unroll 1
              for (lw_index a_fetch_pass_0 = 0; a_fetch_pass_0 < 1; ++a_fetch_pass_0) {
                *(lw_unaligned_float2 *) (&a_fetch_next[2 * a_fetch_pass_0]) = lw_all_float2(0.0f);
              }
              if (k >= 1) {
                #pragma GCC unroll 1
                for (lw_index a_fetch_pass_1 = 0; a_fetch_pass_1 < 1; ++a_fetch_pass_1) {
                  if (((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                    if (4 * i_outer + ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < m) {
                      const lw_int2 lw_1 = (((lw_int2){0, 1}) < ((int) (k - 2 * ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3))));
                      if (!((4 * i_outer < m - 10) && (k >= 6))) {
                        lw_store_some_float2(a_fetch_next + (2 * a_fetch_pass_1), lw_load_some_float2(a + (2 * ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_1 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3))), lw_1), lw_1);
                      }
                    }
                  }
                }
              }
            }
            if (k >= 6 && 4 * i_outer < m - 10) {
              #pragma GCC unroll 1
              for (lw_index a_fetch_pass_2 = 0; a_fetch_pass_2 < 1; ++a_fetch_pass_2) {
                if (((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                  *(lw_unaligned_float2 *) (&a_fetch_next[2 * a_fetch_pass_2]) = ((lw_float2) *(const lw_unaligned_float2 *) (&a[2 * ((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_2 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3))]));
                }
              }
            }
            if (4 * i_outer < m) {
              #pragma GCC unroll 1
              for (lw_index b_fetch_row_0 = 0; b_fetch_row_0 < 1; ++b_fetch_row_0) {
                #pragma GCC unroll 1
                for (lw_index b_fetch_column_0 = 0; b_fetch_column_0 < 1; ++b_fetch_column_0) {
                  *(lw_unaligned_float2 *) (&b_fetch_next[2 * b_fetch_column_0 + 2 * b_fetch_row_0]) = lw_all_float2(0.0f);
                }
              }
              if (k >= 1) {
                #pragma GCC unroll 1
                for (lw_index b_fetch_row_1 = 0; b_fetch_row_1 < 1; ++b_fetch_row_1) {
                  #pragma GCC unroll 1
                  for (lw_index b_fetch_column_1 = 0; b_fetch_column_1 < 1; ++b_fetch_column_1) {
                    {
                      const lw_int2 lw_1 = (((lw_int2){0, 1}) < ((int) (n - 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) - 8 * b_fetch_column_1 - 8 * j_outer)));
                      if (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                        if (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < k) {
                          if (!((8 * j_outer < n - 7) && (k >= 8))) {
                            lw_store_some_float2(b_fetch_next + (2 * b_fetch_column_1 + 2 * b_fetch_row_1), lw_load_some_float2(b + (8 * b_fetch_column_1 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_1 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2))), lw_1), lw_1);
                          }
                        }
                      }
                    }
                  }
                }
              }
              if (k >= 8 && 8 * j_outer < n - 7) {
                #pragma GCC unroll 1
                for (lw_index b_fetch_row_2 = 0; b_fetch_row_2 < 1; ++b_fetch_row_2) {
                  #pragma GCC unroll 1
                  for (lw_index b_fetch_column_2 = 0; b_fetch_column_2 < 1; ++b_fetch_column_2) {
                    if (8 * b_fetch_row_2 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                      *(lw_unaligned_float2 *) (&b_fetch_next[2 * b_fetch_column_2 + 2 * b_fetch_row_2]) = ((lw_float2) *(const lw_unaligned_float2 *) (&b[8 * b_fetch_column_2 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_2 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2))]));
                    }
                  }
                }
              }
            }
            if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
              acc_slab_step = 0.0f;
            }
            __builtin_memcpy(lw_all_a_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, &a_fetch_next, sizeof a_fetch_next);
            __builtin_memcpy(lw_all_acc_slab_step_ + 1 * lw_l0 + 8 * lw_l1, &acc_slab_step, sizeof acc_slab_step);
            __builtin_memcpy(lw_all_b_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, &b_fetch_next, sizeof b_fetch_next);
          }
        }
        // Barrier: every work-item has come this far.
        {
          lw_index slab = 0;
          do {
            for (lw_index lw_l1 = 0; lw_l1 < 4; ++lw_l1) {
              for (lw_index lw_l0 = 0; lw_l0 < 8; ++lw_l0) {
                float a_fetch_next[2];
                __builtin_memcpy(&a_fetch_next, lw_all_a_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, sizeof a_fetch_next);
                float b_fetch_next[2];
                __builtin_memcpy(&b_fetch_next, lw_all_b_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, sizeof b_fetch_next);
                const lw_index a_fetch_item_0 = (lw_index) lw_l0;
                const lw_index a_fetch_item_1 = (lw_index) lw_l1;
                const lw_index b_fetch_item_0 = (lw_index) lw_l0;
                const lw_index b_fetch_item_1 = (lw_index) lw_l1;
                if (4 * i_outer < m) {
                  if (6 * slab < k) {
                    #pragma GCC unroll 1
                    for (lw_index a_fetch_pass_5 = 0; a_fetch_pass_5 < 1; ++a_fetch_pass_5) {
                      if (((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                        const lw_float2 lw_1 = ((lw_float2) *(const lw_unaligned_float2 *) (&a_fetch_next[2 * a_fetch_pass_5]));
                        a_fetch[24 * (slab & 1) + 8 * ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)] = lw_1[0];
                        a_fetch[24 * (slab & 1) + 8 * ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + ((32 * a_fetch_pass_5 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) + 4] = lw_1[1];
                      }
                    }
                    #pragma GCC unroll 1
                    for (lw_index b_fetch_row_5 = 0; b_fetch_row_5 < 1; ++b_fetch_row_5) {
                      #pragma GCC unroll 1
                      for (lw_index b_fetch_column_5 = 0; b_fetch_column_5 < 1; ++b_fetch_column_5) {
                        if (8 * b_fetch_row_5 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                          *(lw_unaligned_float2 *) (&b_fetch[64 * b_fetch_row_5 + 48 * (slab & 1) + 8 * b_fetch_column_5 + 8 * ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3)]) = ((lw_float2) *(const lw_unaligned_float2 *) (&b_fetch_next[2 * b_fetch_column_5 + 2 * b_fetch_row_5]));
                        }
                      }
                    }
                  }
                  if (6 * slab < k - 6) {
                    #pragma GCC unroll 1
                    for (lw_index a_fetch_pass_3 = 0; a_fetch_pass_3 < 1; ++a_fetch_pass_3) {
                      if (((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                        if (4 * i_outer + ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < m) {
                          const lw_int2 lw_1 = (((lw_int2){0, 1}) < ((int) (k - 2 * ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) - 6 * slab - 6)));
                          if (!((4 * i_outer < m - 10) && (6 * slab < k - 11))) {
                            lw_store_some_float2(a_fetch_next + (2 * a_fetch_pass_3), lw_load_some_float2(a + (6 * slab + 2 * ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_3 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)) + 6), lw_1), lw_1);
                          }
                        }
                      }
                    }
                  }
                }
                if (6 * slab < k - 11 && 4 * i_outer < m - 10) {
                  #pragma GCC unroll 1
                  for (lw_index a_fetch_pass_4 = 0; a_fetch_pass_4 < 1; ++a_fetch_pass_4) {
                    if (((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3) < 4) {
                      *(lw_unaligned_float2 *) (&a_fetch_next[2 * a_fetch_pass_4]) = ((lw_float2) *(const lw_unaligned_float2 *) (&a[6 * slab + 2 * ((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) % 3) + k * (4 * i_outer + ((32 * a_fetch_pass_4 + 8 * a_fetch_item_1 + a_fetch_item_0) / 3)) + 6]));
                    }
                  }
                }
                if (4 * i_outer < m) {
                  if (6 * slab < k - 6) {
                    #pragma GCC unroll 1
                    for (lw_index b_fetch_row_3 = 0; b_fetch_row_3 < 1; ++b_fetch_row_3) {
                      #pragma GCC unroll 1
                      for (lw_index b_fetch_column_3 = 0; b_fetch_column_3 < 1; ++b_fetch_column_3) {
                        {
                          const lw_int2 lw_1 = (((lw_int2){0, 1}) < ((int) (n - 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) - 8 * b_fetch_column_3 - 8 * j_outer)));
                          if (8 * b_fetch_row_3 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                            if (8 * b_fetch_row_3 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < k - 6) {
                              if (!((8 * j_outer < n - 7) && (6 * slab < k - 13))) {
                                lw_store_some_float2(b_fetch_next + (2 * b_fetch_column_3 + 2 * b_fetch_row_3), lw_load_some_float2(b + (8 * b_fetch_column_3 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_3 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 6)), lw_1), lw_1);
                              }
                            }
                          }
                        }
                      }
                    }
                  }
                  if (6 * slab < k - 13 && 8 * j_outer < n - 7) {
                    #pragma GCC unroll 1
                    for (lw_index b_fetch_row_4 = 0; b_fetch_row_4 < 1; ++b_fetch_row_4) {
                      #pragma GCC unroll 1
                      for (lw_index b_fetch_column_4 = 0; b_fetch_column_4 < 1; ++b_fetch_column_4) {
                        if (8 * b_fetch_row_4 + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) < 6) {
                          *(lw_unaligned_float2 *) (&b_fetch_next[2 * b_fetch_column_4 + 2 * b_fetch_row_4]) = ((lw_float2) *(const lw_unaligned_float2 *) (&b[8 * b_fetch_column_4 + 8 * j_outer + 2 * ((8 * b_fetch_item_1 + b_fetch_item_0) & 3) + n * (8 * b_fetch_row_4 + 6 * slab + ((8 * b_fetch_item_1 + b_fetch_item_0) >> 2) + 6)]));
                        }
                      }
                    }
                  }
                }
                __builtin_memcpy(lw_all_a_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, &a_fetch_next, sizeof a_fetch_next);
                __builtin_memcpy(lw_all_b_fetch_next_ + 2 * lw_l0 + 16 * lw_l1, &b_fetch_next, sizeof b_fetch_next);
              }
            }
            // Barrier: every work-item has come this far.
            for (lw_index lw_l1 = 0; lw_l1 < 4; ++lw_l1) {
              for (lw_index lw_l0 = 0; lw_l0 < 8; ++lw_l0) {
                float acc_slab_step;
                __builtin_memcpy(&acc_slab_step, lw_all_acc_slab_step_ + 1 * lw_l0 + 8 * lw_l1, sizeof acc_slab_step);
                const lw_index i_inner = (lw_index) lw_l1;
                const lw_index j_inner = (lw_index) lw_l0;
                if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
                  for (lw_index step = 0; step < lw_min(6, k - 6 * slab); ++step) {
                    acc_slab_step = acc_slab_step + a_fetch[24 * (slab & 1) + 4 * step + i_inner] * b_fetch[48 * (slab & 1) + 8 * step + j_inner];
                  }
                }
                __builtin_memcpy(lw_all_acc_slab_step_ + 1 * lw_l0 + 8 * lw_l1, &acc_slab_step, sizeof acc_slab_step);
              }
            }
          } while (++slab < lw_size_div(k + 5, 6));
        }
        for (lw_index lw_l1 = 0; lw_l1 < 4; ++lw_l1) {
          for (lw_index lw_l0 = 0; lw_l0 < 8; ++lw_l0) {
            float acc_slab_step;
            __builtin_memcpy(&acc_slab_step, lw_all_acc_slab_step_ + 1 * lw_l0 + 8 * lw_l1, sizeof acc_slab_step);
            const lw_index i_inner = (lw_index) lw_l1;
            const lw_index j_inner = (lw_index) lw_l0;
            if (4 * i_outer + i_inner < m && 8 * j_outer + j_inner < n) {
              c[8 * j_outer + j_inner + n * (4 * i_outer + i_inner)] = acc_slab_step;
            }
          }
        }
      } while (++i_outer < ((m + 3) >> 2));
    }
    if (++lw_g0 < lw_range.across) continue;
    lw_g0 = 0;
    if (++lw_g1 == lw_range.down) lw_g1 = 0, ++lw_g2;
  }
}

typedef struct {
  const float *a;
  const float *b;
  float *c;
  int k;
  int m;
  int n;
  char *lw_scratch;  // On 128 bytes, with lw_scratch_bytes for each thread.
  long lw_threads;
} LW_NAME(lw_arguments);

static void LW_NAME(loopy_kernel_task)(const void *arguments, const int *counters, lw_groups groups, char *scratch)
{
  const LW_NAME(lw_arguments) *lw = arguments;
  LW_NAME(loopy_kernel)(lw->a, lw->b, lw->c, lw->k, lw->m, lw->n, (float *) (scratch + 128), (float *) (scratch + 256), (float *) (scratch + 512), groups);
}

LW_ENTRY const long LW_NAME(lw_scratch_bytes) = 4096;

LW_ENTRY void LW_NAME(lw_run)(const LW_NAME(lw_arguments) *lw)
{
  lw_launch(LW_NAME(loopy_kernel_task), lw, 0,
            lw_size_div(((long) lw->n + 7LL), 8LL), 1LL, 1LL,
            lw->lw_scratch, LW_NAME(lw_scratch_bytes), lw->lw_threads);
}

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

typedef float lw_float4 __attribute__((vector_size(16)));
typedef float lw_unaligned_float4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef int lw_int4 __attribute__((vector_size(16)));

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

#ifndef LW_HAS_math
#define LW_HAS_math
#include <math.h>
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

#ifndef LW_HAS_preamble_lw_look_ahead
#define LW_HAS_preamble_lw_look_ahead
// Where 64 bytes straddle two cache lines, the first has come with those before them.
#define LW_LOOK_AHEAD(array, byte) __builtin_prefetch((const void *) ((unsigned long) (array) + (byte) + 63), 0, 2)
#endif

#ifndef LW_HAS_LW_FINISH_STORES
#define LW_HAS_LW_FINISH_STORES
#ifdef __x86_64__
#define LW_FINISH_STORES() __asm__ volatile("sfence" ::: "memory")
#else
#define LW_FINISH_STORES()
#endif
#endif

#ifndef LW_HAS_store_uncached_float4
#define LW_HAS_store_uncached_float4
LW_INLINE void lw_store_uncached_float4(float *at, lw_float4 a)
{
#if defined(__AVX__)
  if ((unsigned long) at % 16 == 0) {
    __asm__("vmovntps %1, %0" : "=m"(*(lw_unaligned_float4 *) at) : "v"(a));
    return;
  }
  for (int n = 0; n < 4; ++n) __asm__("movnti %1, %0" : "=m"(((char (*)[4]) at)[n]) : "r"(((lw_int4) a)[n]));
#elif defined(__x86_64__)
  if ((unsigned long) at % 16 == 0) {
    __asm__("movntps %1, %0" : "=m"(*(lw_unaligned_float4 *) at) : "v"(a));
    return;
  }
  for (int n = 0; n < 4; ++n) __asm__("movnti %1, %0" : "=m"(((char (*)[4]) at)[n]) : "r"(((lw_int4) a)[n]));
#else
  *(lw_unaligned_float4 *) (at) = a;
#endif
}
#endif

#ifndef LW_HAS_load_some_float4
#define LW_HAS_load_some_float4
LW_INLINE lw_float4 lw_load_some_float4(const float *at, lw_int4 mask)
{
#if defined(__AVX__)
  return (lw_float4) __builtin_ia32_maskloadps((const lw_float4 *) at, mask);
#else
  lw_float4 a = {0};
  for (int l = 0; l < 4; ++l) if (mask[l]) a[l] = *(at + l);
  return a;
#endif
}
#endif

#ifndef LW_HAS_select_float4
#define LW_HAS_select_float4
LW_INLINE lw_float4 lw_select_float4(lw_int4 mask, lw_float4 a, lw_float4 b)
{
  const lw_int4 first = mask;
  return (lw_float4) (((lw_int4) a & first) | ((lw_int4) b & ~first));
}
#endif

#ifndef LW_HAS_store_some_float4
#define LW_HAS_store_some_float4
LW_INLINE void lw_store_some_float4(float *at, lw_float4 a, lw_int4 mask)
{
#if defined(__AVX__)
  __builtin_ia32_maskstoreps((lw_float4 *) at, mask, (lw_float4) a);
#else
  for (int l = 0; l < 4; ++l) if (mask[l]) *(at + l) = a[l];
#endif
}
#endif

#ifndef LW_HAS_all_float4
#define LW_HAS_all_float4
LW_INLINE lw_float4 lw_all_float4(float a)
{
  return ((lw_float4){a, a, a, a});
}
#endif

LW_KERNEL void LW_NAME(loopy_kernel)(
    const float *restrict a,
    const float *restrict b,
    float *restrict c,
    const int lw_given_k,
    const int lw_given_m,
    const int lw_given_n,
    const lw_groups lw_range)
{
  for (lw_index lw_g0 = lw_range.first; lw_g0 < lw_range.last; ++lw_g0) {
    const lw_index k = lw_given_k;
    const lw_index m = lw_given_m;
    const lw_index n = lw_given_n;
    const lw_index i_outer = (lw_index) lw_g0;
    const lw_index lw_l0 = 0;
    lw_float4 acc_l[2] = {0};
    if (2 * i_outer < m - 1) {
      for (lw_index vector = 0; vector < ((n + 3) >> 2); ++vector) {
        #pragma GCC unroll 2
        for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
          acc_l[i_inner] = lw_all_float4(0.0f);
        }
        if (4 * vector < n - 3) {
          for (lw_index l = 0; l < k; ++l) {
            {
              {
                const lw_index lw_at = 4 * vector + n * (l + 2);
                LW_LOOK_AHEAD(b, 4l * lw_at);
              }
            }
            #pragma GCC unroll 2
            for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
              acc_l[i_inner] = acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * ((lw_float4) *(const lw_unaligned_float4 *) (&b[4 * vector + n * l]));
            }
          }
          #pragma GCC unroll 2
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
            #pragma GCC unroll 2
            for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
              {
                const lw_int4 lw_1 = (((lw_int4){0, 1, 2, 3}) < ((int) (n - 4 * vector)));
                acc_l[i_inner] = lw_select_float4(lw_1, (acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load_some_float4(b + (4 * vector + n * l), lw_1)), acc_l[i_inner]);
              }
            }
          }
          #pragma GCC unroll 2
          for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
            {
              const lw_int4 lw_1 = (((lw_int4){0, 1, 2, 3}) < ((int) (n - 4 * vector)));
              lw_store_some_float4(c + (4 * vector + n * (2 * i_outer + i_inner)), acc_l[i_inner], lw_1);
            }
          }
        }
      }
    } else {
      for (lw_index vector = 0; vector < ((n + 3) >> 2); ++vector) {
        #pragma GCC unroll 2
        for (lw_index i_inner = 0; i_inner < 2; ++i_inner) {
          acc_l[i_inner] = lw_all_float4(0.0f);
        }
        if (4 * vector < n - 3) {
          for (lw_index l = 0; l < k; ++l) {
            {
              {
                const lw_index lw_at = 4 * vector + n * (l + 2);
                LW_LOOK_AHEAD(b, 4l * lw_at);
              }
            }
            #pragma GCC unroll 2
            for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
              acc_l[i_inner] = acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * ((lw_float4) *(const lw_unaligned_float4 *) (&b[4 * vector + n * l]));
            }
          }
          #pragma GCC unroll 2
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
            #pragma GCC unroll 2
            for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
              {
                const lw_int4 lw_1 = (((lw_int4){0, 1, 2, 3}) < ((int) (n - 4 * vector)));
                acc_l[i_inner] = lw_select_float4(lw_1, (acc_l[i_inner] + a[l + k * (2 * i_outer + i_inner)] * lw_load_some_float4(b + (4 * vector + n * l), lw_1)), acc_l[i_inner]);
              }
            }
          }
          #pragma GCC unroll 2
          for (lw_index i_inner = 0; i_inner < 1; ++i_inner) {
            {
              const lw_int4 lw_1 = (((lw_int4){0, 1, 2, 3}) < ((int) (n - 4 * vector)));
              lw_store_some_float4(c + (4 * vector + n * (2 * i_outer + i_inner)), acc_l[i_inner], lw_1);
            }
          }
        }
      }
    }
  }
  LW_FINISH_STORES();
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
  LW_NAME(loopy_kernel)(lw->a, lw->b, lw->c, lw->k, lw->m, lw->n, groups);
}

LW_ENTRY const long LW_NAME(lw_scratch_bytes) = 4096;

LW_ENTRY void LW_NAME(lw_run)(const LW_NAME(lw_arguments) *lw)
{
  lw_launch(LW_NAME(loopy_kernel_task), lw, 0,
            lw_size_div(((long) lw->m + 1LL), 2LL), 1LL, 1LL,
            lw->lw_scratch, LW_NAME(lw_scratch_bytes), lw->lw_threads);
}

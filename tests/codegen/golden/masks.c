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
typedef int lw_unaligned_int2 __attribute__((vector_size(8), aligned(4), may_alias));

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

#ifndef LW_HAS_select_float2
#define LW_HAS_select_float2
LW_INLINE lw_float2 lw_select_float2(lw_int2 mask, lw_float2 a, lw_float2 b)
{
  const lw_int2 first = mask;
  return (lw_float2) (((lw_int2) a & first) | ((lw_int2) b & ~first));
}
#endif

#ifndef LW_HAS_all_int2
#define LW_HAS_all_int2
LW_INLINE lw_int2 lw_all_int2(int a)
{
  return ((lw_int2){a, a});
}
#endif

#ifndef LW_HAS_select_int2
#define LW_HAS_select_int2
LW_INLINE lw_int2 lw_select_int2(lw_int2 mask, lw_int2 a, lw_int2 b)
{
  const lw_int2 first = mask;
  return (lw_int2) (((lw_int2) a & first) | ((lw_int2) b & ~first));
}
#endif

#ifndef LW_HAS_sqrt_float
#define LW_HAS_sqrt_float
LW_INLINE float lw_sqrt_float(float a)
{
  return __builtin_sqrtf(a);
}
#endif

#ifndef LW_HAS_sqrt_float2
#define LW_HAS_sqrt_float2
LW_INLINE lw_float2 lw_sqrt_float2(lw_float2 a)
{
  for (int l = 0; l < 2; ++l) a[l] = lw_sqrt_float(a[l]);
  return a;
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

#ifndef LW_HAS_load_some_int2
#define LW_HAS_load_some_int2
LW_INLINE lw_int2 lw_load_some_int2(const int *at, lw_int2 mask)
{
  lw_int2 a = {0};
  for (int l = 0; l < 2; ++l) if (mask[l]) a[l] = *(at + l);
  return a;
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
    const int *restrict at,
    const float *restrict x,
    float *restrict y,
    float *restrict z,
    const int lw_given_n,
    const lw_groups lw_range)
{
  for (lw_index lw_g0 = lw_range.first; lw_g0 < lw_range.last; ++lw_g0) {
    const lw_index n = lw_given_n;
    const lw_index lw_l0 = 0;
    {
      lw_index i_outer = 0;
      for (; i_outer < lw_min(((n + 1) >> 1), (n >> 1)); ++i_outer) {
        {
          const lw_int2 lw_1 = (((lw_float2) *(const lw_unaligned_float2 *) (&x[2 * i_outer])) > 0.0f);
          *(lw_unaligned_float2 *) (&y[2 * i_outer]) = lw_select_float2(lw_1, ((lw_float2){(lw_1[0] != 0) ? x[(lw_index) at[2 * i_outer]] : 0.0f, (lw_1[1] != 0) ? x[(lw_index) at[2 * i_outer + 1]] : 0.0f}), lw_all_float2((-INFINITY)));
        }
        {
          const lw_int2 lw_1 = ((lw_int2) *(const lw_unaligned_int2 *) (&at[2 * i_outer]));
          const int lw_2 = 3;
          const lw_int2 lw_3 = lw_1 % lw_2;
          const lw_int2 lw_4 = (lw_3 + lw_select_int2(((lw_3 != 0) & ((lw_1 ^ lw_2) < 0)), lw_all_int2(lw_2), lw_all_int2(0)) == 0);
          const lw_float2 lw_5 = ((lw_float2) *(const lw_unaligned_float2 *) (&x[n - 2 * i_outer - 2]));
          const lw_float2 lw_6 = lw_sqrt_float2(((lw_float2){lw_5[1], lw_5[0]}));
          if (lw_4[0] != 0) { z[(lw_index) at[2 * i_outer]] = lw_6[0]; }
          if (lw_4[1] != 0) { z[(lw_index) at[2 * i_outer + 1]] = lw_6[1]; }
        }
      }
      for (; i_outer < ((n + 1) >> 1); ++i_outer) {
        {
          const lw_int2 lw_1 = (((lw_int2){0, 1}) < ((int) (1)));
          const lw_int2 lw_2 = lw_1 & (((lw_int2){0, 1}) >= ((int) (0)));
          const lw_int2 lw_3 = (lw_load_some_float2(x + (2 * i_outer), lw_2) > 0.0f);
          const lw_int2 lw_4 = lw_2 & lw_3;
          const lw_int2 lw_5 = lw_2 & (~lw_3);
          lw_store_some_float2(y + (2 * i_outer), lw_select_float2(lw_3, ((lw_float2){(lw_4[0] != 0) ? x[(lw_index) at[2 * i_outer]] : 0.0f, (lw_4[1] != 0) ? x[(lw_index) at[2 * i_outer + 1]] : 0.0f}), lw_all_float2((-INFINITY))), lw_2);
        }
        {
          const lw_int2 lw_1 = (((lw_int2){0, 1}) < ((int) (1)));
          const lw_int2 lw_2 = lw_1 & (((lw_int2){0, 1}) >= ((int) (0)));
          const lw_int2 lw_3 = lw_load_some_int2(at + (2 * i_outer), lw_2);
          const int lw_4 = 3;
          const lw_int2 lw_5 = lw_3 % lw_4;
          const lw_int2 lw_6 = lw_2 & (lw_5 + lw_select_int2(((lw_5 != 0) & ((lw_3 ^ lw_4) < 0)), lw_all_int2(lw_4), lw_all_int2(0)) == 0);
          const lw_float2 lw_7 = lw_sqrt_float2(((lw_float2){(lw_6[0] != 0) ? x[n - 2 * i_outer - 1] : 0.0f, (lw_6[1] != 0) ? x[n - 2 * i_outer - 2] : 0.0f}));
          if (lw_6[0] != 0) { z[(lw_index) at[2 * i_outer]] = lw_7[0]; }
          if (lw_6[1] != 0) { z[(lw_index) at[2 * i_outer + 1]] = lw_7[1]; }
        }
      }
    }
  }
}

typedef struct {
  const int *at;
  const float *x;
  float *y;
  float *z;
  int n;
  char *lw_scratch;  // On 128 bytes, with lw_scratch_bytes for each thread.
  long lw_threads;
} LW_NAME(lw_arguments);

static void LW_NAME(loopy_kernel_task)(const void *arguments, const int *counters, lw_groups groups, char *scratch)
{
  const LW_NAME(lw_arguments) *lw = arguments;
  LW_NAME(loopy_kernel)(lw->at, lw->x, lw->y, lw->z, lw->n, groups);
}

LW_ENTRY const long LW_NAME(lw_scratch_bytes) = 4096;

LW_ENTRY void LW_NAME(lw_run)(const LW_NAME(lw_arguments) *lw)
{
  lw_launch(LW_NAME(loopy_kernel_task), lw, 0,
            1LL, 1LL, 1LL,
            lw->lw_scratch, LW_NAME(lw_scratch_bytes), lw->lw_threads);
}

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

#ifndef LW_HAS_fmax_float
#define LW_HAS_fmax_float
LW_INLINE float lw_fmax_float(float a, float b)
{
  return (a > b) | (b != b) ? a : b;
}
#endif

LW_KERNEL void LW_NAME(loopy_kernel)(
    float *restrict h,
    long *restrict count,
    const int *restrict at,
    const float *restrict x,
    const int lw_given_n,
    const lw_groups lw_range)
{
  for (lw_index lw_g0 = lw_range.first; lw_g0 < lw_range.last; ++lw_g0) {
    const lw_index n = lw_given_n;
    const lw_index i_outer = (lw_index) lw_g0;
    for (lw_index lw_l0 = 0; lw_l0 < 4; ++lw_l0) {
      const lw_index i_inner = (lw_index) lw_l0;
      if (4 * i_outer + i_inner < n) {
        {
          {
            {
              float lw_old, lw_new, *const lw_target = &h[(lw_index) at[4 * i_outer + i_inner]];
              __atomic_load(lw_target, &lw_old, __ATOMIC_RELAXED);
              do {
                lw_new = lw_fmax_float(lw_old, x[4 * i_outer + i_inner]);
              } while (!__atomic_compare_exchange(lw_target, &lw_old, &lw_new, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
            }
          }
        }
        {
          {
            const long lw_1 = 1l;
            __atomic_fetch_add(&count[(lw_index) at[4 * i_outer + i_inner]], lw_1, __ATOMIC_RELAXED);
          }
        }
      }
    }
  }
}

typedef struct {
  float *h;
  long *count;
  const int *at;
  const float *x;
  int n;
  char *lw_scratch;  // On 128 bytes, with lw_scratch_bytes for each thread.
  long lw_threads;
} LW_NAME(lw_arguments);

static void LW_NAME(loopy_kernel_task)(const void *arguments, const int *counters, lw_groups groups, char *scratch)
{
  const LW_NAME(lw_arguments) *lw = arguments;
  LW_NAME(loopy_kernel)(lw->h, lw->count, lw->at, lw->x, lw->n, groups);
}

LW_ENTRY const long LW_NAME(lw_scratch_bytes) = 4096;

LW_ENTRY void LW_NAME(lw_run)(const LW_NAME(lw_arguments) *lw)
{
  lw_launch(LW_NAME(loopy_kernel_task), lw, 0,
            lw_size_div(((long) lw->n + 3LL), 4LL), 1LL, 1LL,
            lw->lw_scratch, LW_NAME(lw_scratch_bytes), lw->lw_threads);
}

"""Fixed parts of C source. It includes almost no header: `immintrin.h` alone takes longer to read than a kernel."""

OPENING = """\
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
#endif"""

BASICS = """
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
"""

LOOK_AHEAD = """
// Where 64 bytes straddle two cache lines, the first has come with those before them.
#define LW_LOOK_AHEAD(array, byte) __builtin_prefetch((const void *) ((unsigned long) (array) + (byte) + 63), 0, 2)
"""

HALF = """
// Half precision, for storage only. Stores round to the nearest, and ties to even.
typedef unsigned short lw_half;

LW_INLINE float lw_from_half(lw_half bits)
{
#ifdef __aarch64__
  union { lw_half bits; __fp16 value; } half = {bits};
  return half.value;
#elif defined(__F16C__)
  typedef float floats __attribute__((vector_size(16)));
  typedef lw_half halves __attribute__((vector_size(16)));
  floats wide;
  __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"((halves){bits}));
  return wide[0];
#else
  const unsigned size = bits & 0x7fffu;
  union { unsigned bits; float value; } wide = {(size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23)};
  if (size < 0x400u) wide.value = (float) size * 0x1p-24f;
  wide.bits |= (bits & 0x8000u) << 16;
  return wide.value;
#endif
}

LW_INLINE lw_half lw_to_half(float value)
{
#ifdef __aarch64__
  union { __fp16 value; lw_half bits; } half = {(__fp16) value};
  return half.bits;
#elif defined(__F16C__)
  typedef float floats __attribute__((vector_size(16)));
  typedef lw_half halves __attribute__((vector_size(16)));
  halves narrow;
  __asm__("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"((floats){value}));
  return narrow[0];
#else
  union { float value; unsigned bits; } wide = {value};
  const unsigned sign = wide.bits >> 16 & 0x8000u, size = wide.bits &= 0x7fffffffu;
  if (size >= 143u << 23) return (lw_half) (sign | (size > 255u << 23 ? 0x7e00u : 0x7c00u));
  if (size >= 113u << 23) return (lw_half) (sign | (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13);
  wide.value += 0.5f;  // Its last place is now that of a subnormal half.
  return (lw_half) (sign | (wide.bits & 0x7ffu));
#endif
}
"""

BFLOAT16 = """
// The upper half of a float, for storage only. Stores round to the nearest, and ties to even.
typedef unsigned short lw_bfloat16;

LW_INLINE float lw_from_bfloat16(lw_bfloat16 bits)
{
  union { unsigned bits; float value; } wide = {(unsigned) bits << 16};
  return wide.value;
}

LW_INLINE lw_bfloat16 lw_to_bfloat16(float value)
{
  union { float value; unsigned bits; } wide = {value};
  return (lw_bfloat16) (value != value ? 0x7fffu : (wide.bits + 0x7fffu + (wide.bits >> 16 & 1)) >> 16);
}
"""

FINISH_STORES = """
#ifdef __x86_64__
#define LW_FINISH_STORES() __asm__ volatile("sfence" ::: "memory")
#else
#define LW_FINISH_STORES()
#endif
"""

GLIBC = """
// glibc has vector forms of its maths functions, which -lm brings. Each came with some version 2.N.
#if __has_include(<features.h>)
#include <features.h>
#endif
#if defined(__GLIBC__) && !defined(LW_NO_VECTOR_MATHS)
#define LW_GLIBC (__GLIBC__ > 2 ? 999 : __GLIBC_MINOR__)
#else
#define LW_GLIBC 0
#endif
"""

LAUNCH = """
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
"""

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

#ifndef LW_HAS_exp_float
#define LW_HAS_exp_float
LW_INLINE float lw_exp_float(float a)
{
  extern float expf(float);
  return expf(a);
}
#endif

#ifndef LW_HAS_LW_GLIBC
#define LW_HAS_LW_GLIBC
// glibc has vector forms of its maths functions, which -lm brings. Each came with some version 2.N.
#if __has_include(<features.h>)
#include <features.h>
#endif
#if defined(__GLIBC__) && !defined(LW_NO_VECTOR_MATHS)
#define LW_GLIBC (__GLIBC__ > 2 ? 999 : __GLIBC_MINOR__)
#else
#define LW_GLIBC 0
#endif
#endif

#ifndef LW_HAS_exp_float4
#define LW_HAS_exp_float4
LW_INLINE lw_float4 lw_exp_float4(lw_float4 a)
{
#if defined(__x86_64__) && LW_GLIBC >= 22
  extern __attribute__((const)) lw_float4 _ZGVbN4v_expf(lw_float4);
  return _ZGVbN4v_expf(a);
#elif defined(__aarch64__) && LW_GLIBC >= 38
  extern __attribute__((const, aarch64_vector_pcs)) lw_float4 _ZGVnN4v_expf(lw_float4);
  return _ZGVnN4v_expf(a);
#else
  for (int l = 0; l < 4; ++l) a[l] = lw_exp_float(a[l]);
  return a;
#endif
}
#endif

#ifndef LW_HAS_cos_float
#define LW_HAS_cos_float
LW_INLINE float lw_cos_float(float a)
{
  extern float cosf(float);
  return cosf(a);
}
#endif

#ifndef LW_HAS_cos_float4
#define LW_HAS_cos_float4
LW_INLINE lw_float4 lw_cos_float4(lw_float4 a)
{
#if defined(__x86_64__) && LW_GLIBC >= 22
  extern __attribute__((const)) lw_float4 _ZGVbN4v_cosf(lw_float4);
  return _ZGVbN4v_cosf(a);
#elif defined(__aarch64__) && LW_GLIBC >= 38
  extern __attribute__((const, aarch64_vector_pcs)) lw_float4 _ZGVnN4v_cosf(lw_float4);
  return _ZGVnN4v_cosf(a);
#else
  for (int l = 0; l < 4; ++l) a[l] = lw_cos_float(a[l]);
  return a;
#endif
}
#endif

#ifndef LW_HAS_sin_float
#define LW_HAS_sin_float
LW_INLINE float lw_sin_float(float a)
{
  extern float sinf(float);
  return sinf(a);
}
#endif

#ifndef LW_HAS_sin_float4
#define LW_HAS_sin_float4
LW_INLINE lw_float4 lw_sin_float4(lw_float4 a)
{
#if defined(__x86_64__) && LW_GLIBC >= 22
  extern __attribute__((const)) lw_float4 _ZGVbN4v_sinf(lw_float4);
  return _ZGVbN4v_sinf(a);
#elif defined(__aarch64__) && LW_GLIBC >= 38
  extern __attribute__((const, aarch64_vector_pcs)) lw_float4 _ZGVnN4v_sinf(lw_float4);
  return _ZGVnN4v_sinf(a);
#else
  for (int l = 0; l < 4; ++l) a[l] = lw_sin_float(a[l]);
  return a;
#endif
}
#endif

#ifndef LW_HAS_fabs_float4
#define LW_HAS_fabs_float4
LW_INLINE lw_float4 lw_fabs_float4(lw_float4 a)
{
  return (lw_float4) (((lw_int4) a & 0x7fffffff));
}
#endif

#ifndef LW_HAS_fmax_float4
#define LW_HAS_fmax_float4
LW_INLINE lw_float4 lw_fmax_float4(lw_float4 a, lw_float4 b)
{
  const lw_int4 first = (a > b) | (b != b);
  return (lw_float4) (((lw_int4) a & first) | ((lw_int4) b & ~first));
}
#endif

#ifndef LW_HAS_half
#define LW_HAS_half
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
#endif

#ifndef LW_HAS_load_half4
#define LW_HAS_load_half4
LW_INLINE lw_float4 lw_load_half4(const lw_half *at)
{
#if defined(__F16C__)
  lw_float4 a;
  __asm__("vcvtph2ps %1, %0" : "=x"(a) : "m"(*(const lw_half (*)[4]) at));
  return a;
#else
  return (lw_float4){lw_from_half(*(at + 0)), lw_from_half(*(at + 1)), lw_from_half(*(at + 2)), lw_from_half(*(at + 3))};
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

#ifndef LW_HAS_min
#define LW_HAS_min
LW_INLINE lw_index lw_min(lw_index a, lw_index b)
{
  return a < b ? a : b;
}
#endif

LW_KERNEL void LW_NAME(loopy_kernel)(
    const float *restrict z,
    const lw_half *restrict h,
    float *restrict y,
    const int lw_given_n,
    const lw_groups lw_range)
{
  for (lw_index lw_g0 = lw_range.first; lw_g0 < lw_range.last; ++lw_g0) {
    const lw_index n = lw_given_n;
    const lw_index lw_l0 = 0;
    {
      lw_index i_outer = 0;
      for (; i_outer < lw_min(((n + 3) >> 2), (n >> 2)); ++i_outer) {
        {
          const lw_float4 lw_1 = ((lw_float4) *(const lw_unaligned_float4 *) (&z[8 * i_outer]));
          const lw_float4 lw_2 = ((lw_float4) *(const lw_unaligned_float4 *) (&z[8 * i_outer + 4]));
          const lw_float4 lw_3 = ((lw_float4){lw_1[0], lw_1[2], lw_2[0], lw_2[2]});
          const lw_float4 lw_4 = ((lw_float4){lw_1[1], lw_1[3], lw_2[1], lw_2[3]});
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
          const lw_float4 lw_15 = lw_load_half4(&h[8 * i_outer]);
          const lw_float4 lw_16 = lw_load_half4(&h[8 * i_outer + 3]);
          const lw_float4 lw_17 = (lw_11 * lw_9 - lw_12 * lw_13) * lw_14 + ((lw_float4){lw_15[0], lw_15[2], lw_16[1], lw_16[3]});
          const lw_float4 lw_18 = (lw_11 * lw_13 + lw_12 * lw_9) * lw_14;
          *(lw_unaligned_float4 *) (&y[8 * i_outer]) = ((lw_float4){lw_17[0], lw_18[0], lw_17[1], lw_18[1]});
          *(lw_unaligned_float4 *) (&y[8 * i_outer + 4]) = ((lw_float4){lw_17[2], lw_18[2], lw_17[3], lw_18[3]});
        }
      }
      for (; i_outer < ((n + 3) >> 2); ++i_outer) {
        {
          const lw_int4 lw_1 = (((lw_int4){0, 1, 2, 3}) < ((int) (n - 4 * i_outer)));
          const lw_float4 lw_2 = lw_load_some_float4(z + (8 * i_outer), ((lw_int4){lw_1[0], lw_1[0], lw_1[1], lw_1[1]}));
          const lw_float4 lw_3 = lw_load_some_float4(z + (8 * i_outer + 4), ((lw_int4){lw_1[2], lw_1[2], lw_1[3], lw_1[3]}));
          const lw_float4 lw_4 = ((lw_float4){lw_2[0], lw_2[2], lw_3[0], lw_3[2]});
          const lw_float4 lw_5 = ((lw_float4){lw_2[1], lw_2[3], lw_3[1], lw_3[3]});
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
          const lw_float4 lw_16 = (lw_12 * lw_10 - lw_13 * lw_14) * lw_15 + ((lw_float4){(lw_1[0] != 0) ? lw_from_half(*(&h[8 * i_outer])) : 0.0f, (lw_1[1] != 0) ? lw_from_half(*(&h[8 * i_outer + 2])) : 0.0f, (lw_1[2] != 0) ? lw_from_half(*(&h[8 * i_outer + 4])) : 0.0f, (lw_1[3] != 0) ? lw_from_half(*(&h[8 * i_outer + 6])) : 0.0f});
          const lw_float4 lw_17 = (lw_12 * lw_14 + lw_13 * lw_10) * lw_15;
          lw_store_some_float4(y + (8 * i_outer), ((lw_float4){lw_16[0], lw_17[0], lw_16[1], lw_17[1]}), ((lw_int4){lw_1[0], lw_1[0], lw_1[1], lw_1[1]}));
          lw_store_some_float4(y + (8 * i_outer + 4), ((lw_float4){lw_16[2], lw_17[2], lw_16[3], lw_17[3]}), ((lw_int4){lw_1[2], lw_1[2], lw_1[3], lw_1[3]}));
        }
      }
    }
  }
}

typedef struct {
  const float *z;
  const lw_half *h;
  float *y;
  int n;
  char *lw_scratch;  // On 128 bytes, with lw_scratch_bytes for each thread.
  long lw_threads;
} LW_NAME(lw_arguments);

static void LW_NAME(loopy_kernel_task)(const void *arguments, const int *counters, lw_groups groups, char *scratch)
{
  const LW_NAME(lw_arguments) *lw = arguments;
  LW_NAME(loopy_kernel)(lw->z, lw->h, lw->y, lw->n, groups);
}

LW_ENTRY const long LW_NAME(lw_scratch_bytes) = 4096;

LW_ENTRY void LW_NAME(lw_run)(const LW_NAME(lw_arguments) *lw)
{
  lw_launch(LW_NAME(loopy_kernel_task), lw, 0,
            1LL, 1LL, 1LL,
            lw->lw_scratch, LW_NAME(lw_scratch_bytes), lw->lw_threads);
}

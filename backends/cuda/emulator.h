// What CUDA source expects of its compiler, for g++. It includes nothing, so that a kernel builds quickly.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static __attribute__((section("lw_shared")))
#define __syncthreads() lw_barrier(__LINE__)
#define __shfl_xor_sync(mask, value, distance) lw_shuffle_xor(mask, value, distance, __LINE__)
#define __builtin_assume_aligned(at, n) lw_aligned(at, n)
#define __builtin_assume(condition) lw_assume(condition, __LINE__)
#define threadIdx lw_position(0)
#define blockIdx lw_position(1)
#define blockDim lw_position(2)
#define gridDim lw_position(3)
#define LW_UNCHECKED __attribute__((no_sanitize("thread")))
#define LW_HIDDEN __attribute__((visibility("hidden")))

struct lw_dim3 { unsigned x, y, z; };
struct __align__(8) float2 { float x, y; };
struct __align__(16) double2 { double x, y; };

extern "C" {
lw_dim3 lw_position(int which);
void lw_barrier(int line);
unsigned long long lw_shuffle(unsigned mask, unsigned long long bits, int source, int line);
void lw_assume(bool holds, int line);
int lw_lane();
void lw_atomic(void *at, unsigned long size);
void *lw_aligned(const void *at, unsigned long n);
long long clock64();

unsigned long __cvta_generic_to_shared(const void *at);
void lw_mma(double *held, const short *places, int m, int n, int k, bool is_single, int line);
void lw_ldmatrix(unsigned *held, unsigned long address, int count, bool is_transposed, int line);
void lw_copy_async(unsigned long address, const char *source, unsigned size, unsigned taken, int line);
void lw_commit_copies();
void lw_await_copies(int groups_left);
unsigned short lw_to_f16(float value), lw_to_bf16(float value);
float lw_from_f16(unsigned short bits), lw_from_bf16(unsigned short bits), lw_from_tf32(unsigned bits, int line);
unsigned lw_to_tf32(float value);

// A thread's path is a hash of the calls that it is inside. Two calls of one helper are two instructions on a GPU.
#define LW_ON_CALL LW_HIDDEN LW_UNCHECKED __attribute__((no_instrument_function))
void lw_add_to_path(unsigned long hash);
LW_ON_CALL void __cyg_profile_func_enter(void *, void *from) { lw_add_to_path((long) from * (long) from); }
LW_ON_CALL void __cyg_profile_func_exit(void *, void *from) { lw_add_to_path(-(long) from * (long) from); }

#define LW_MATH1(name) double name(double); float name##f(float);
#define LW_MATH2(name) double name(double, double); float name##f(float, float);
LW_MATH1(acos) LW_MATH1(acosh) LW_MATH1(asin) LW_MATH1(asinh) LW_MATH1(atan) LW_MATH1(atanh) LW_MATH1(cbrt)
LW_MATH1(ceil) LW_MATH1(cos) LW_MATH1(cosh) LW_MATH1(erf) LW_MATH1(erfc) LW_MATH1(exp) LW_MATH1(exp2) LW_MATH1(exp10)
LW_MATH1(expm1) LW_MATH1(fabs) LW_MATH1(floor) LW_MATH1(lgamma) LW_MATH1(log) LW_MATH1(log10) LW_MATH1(log1p)
LW_MATH1(log2) LW_MATH1(rint) LW_MATH1(round) LW_MATH1(sin) LW_MATH1(sinh) LW_MATH1(sqrt) LW_MATH1(tan) LW_MATH1(tanh)
LW_MATH1(tgamma) LW_MATH1(trunc)
LW_MATH2(atan2) LW_MATH2(copysign) LW_MATH2(fdim) LW_MATH2(fmax) LW_MATH2(fmin) LW_MATH2(fmod) LW_MATH2(hypot)
LW_MATH2(pow)
double fma(double, double, double);
float fmaf(float, float, float);

// The linker supplies these.
extern char __ehdr_start[] LW_HIDDEN, _DYNAMIC[] LW_HIDDEN, __start_lw_shared[] LW_HIDDEN, __stop_lw_shared[] LW_HIDDEN;
__shared__ __attribute__((used)) char lw_never_empty;
char *lw_bounds[] = {__ehdr_start, _DYNAMIC, __start_lw_shared, __stop_lw_shared};
}

#define __clzll __builtin_clzll
#define __popcll __builtin_popcountll

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <typename To, typename From> LW_UNCHECKED To lw_bits(From from)
{
  To to = 0;
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}
#define __int_as_float lw_bits<float, int>
#define __uint_as_float lw_bits<float, unsigned>
#define __float_as_uint lw_bits<unsigned, float>
#define __longlong_as_double lw_bits<double, long long>
#define __double_as_longlong lw_bits<long long, double>

template <typename T> struct lw_same { typedef T type; };

// One thread runs at a time, so every update is atomic.
template <typename T> LW_UNCHECKED T atomicAdd(T *at, typename lw_same<T>::type value)
{
  lw_atomic(at, sizeof(T));
  T old = *at;
  *at = old + value;
  return old;
}

template <typename T> LW_UNCHECKED T atomicCAS(T *at, typename lw_same<T>::type seen, typename lw_same<T>::type value)
{
  lw_atomic(at, sizeof(T));
  T old = *at;
  *at = old == seen ? value : old;
  return old;
}

template <typename T> T lw_shuffle_xor(unsigned mask, T value, int distance, int line)
{
  return lw_bits<T>(lw_shuffle(mask, lw_bits<unsigned long long>(value), lw_lane() ^ distance, line));
}

// Calls a kernel as the driver does, with a pointer to each argument. Braces are evaluated from left to right.
template <typename... A> struct lw_caller
{
  lw_caller(void (*kernel)(A...), A... arguments) { kernel(arguments...); }
};
template <typename T> LW_UNCHECKED T lw_argument(void **&next) { return *(T *) *next++; }
template <typename... A> void lw_call(void (*kernel)(A...), void **next) { lw_caller<A...>{kernel, lw_argument<A>(next)...}; }

#line 1 "kernel.cu"

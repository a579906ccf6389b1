#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#if defined(_OPENMP) || defined(LW_GNU_OPENMP)
#include <unistd.h>
int omp_get_max_threads(void);

/* In a child of the process that first launched, OpenMP would wait for threads that the fork left behind. */
static int ${name}_threads(int wanted)
{
  static long first;
  long none = 0;
  const long process = (long) getpid();
  __atomic_compare_exchange_n(&first, &none, process, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return !none || none == process ? wanted : 1;
}
#else
static int ${name}_threads(int wanted) { return wanted; }
#endif

typedef struct { int units; } ${name}_limits;

/* The first slot is the threads' scratch memory. The others are temporaries, and copies of inputs. */
struct ${name}_state {
  ${name}_limits limits;
  void *scratch[${slots}];
  long long bytes[${slots}];
};

int ${name}_create(${name}_plan *plan, int threads)
{
  if (!plan) return ${name}_BAD_ARGUMENT;
  *plan = NULL;
  if (threads < 0) return ${name}_BAD_ARGUMENT;
  if (!(*plan = calloc(1, sizeof **plan))) return ${name}_NO_MEMORY;
#if defined(_OPENMP) || defined(LW_GNU_OPENMP)
  (*plan)->limits.units = threads ? threads : omp_get_max_threads();
#else
  (*plan)->limits.units = 1;
#endif
  return 0;
}

void ${name}_destroy(${name}_plan *plan)
{
  if (!plan || !*plan) return;
  for (int slot = 0; slot < ${slots}; ++slot) free((*plan)->scratch[slot]);
  free(*plan);
  *plan = NULL;
}

static inline int ${name}_check(const void *array, long long bytes)
{
  return !array && bytes > 0 ? ${name}_BAD_ARGUMENT : 0;
}

/* A slot starts on a page. Large ones get huge pages, so that a packed block lies evenly in the caches. */
static int ${name}_reserve(${name}_plan plan, int slot, long long bytes)
{
  const long long huge = 2 << 20;
  if (plan->scratch[slot] && plan->bytes[slot] >= bytes) return 0;
  const int is_large = bytes >= huge / 16;
  void *memory = NULL;
  bytes = is_large ? (bytes + huge - 1) / huge * huge : bytes > 0 ? bytes : 1;
  free(plan->scratch[slot]);
  plan->scratch[slot] = NULL;
  if (posix_memalign(&memory, is_large ? (size_t) huge : 4096, (size_t) bytes)) return ${name}_NO_MEMORY;
#ifdef MADV_HUGEPAGE
  if (is_large) (void) madvise(memory, (size_t) bytes, MADV_HUGEPAGE);
#endif
  plan->scratch[slot] = memory;
  plan->bytes[slot] = bytes;
  return 0;
}

static inline int ${name}_overlap(const void *a, long long a_bytes, const void *b, long long b_bytes)
{
  return ${name}_meet((long long) (uintptr_t) a, a_bytes, (long long) (uintptr_t) b, b_bytes);
}

static inline int ${name}_set_aside(${name}_plan plan, int slot, const void *array, long long bytes)
{
  const int status = ${name}_reserve(plan, slot, bytes);
  if (!status) __builtin_memcpy(plan->scratch[slot], array, (size_t) bytes);
  return status;
}

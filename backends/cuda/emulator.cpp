// Runs one CUDA launch on the host: blocks in turn, and the threads of a block as fibers that yield at barriers.
//
// Kernels are built with g++'s sanitizer instrumentation, but call the hooks below in place of its libraries. So each
// access is checked before it happens, and a fault ends the launch, not the process.

#include <math.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

struct Dim3 { unsigned x, y, z; };

struct Range
{
  uintptr_t start, stop;
  bool holds(uintptr_t at, size_t size) const { return start <= at && at + size <= stop; }
};

struct Region { Range range; const char *name; };

struct Launch
{
  void (*kernel)(void **);
  void **arguments;
  const Range *bounds;  // The kernel's constants, and its shared memory.
  const Region *regions;
  size_t region_count, stack_bytes, synchronises;
  Dim3 grid, block;
};

namespace {

const int WARP = 32;
enum State { READY, AT_BARRIER, AT_SHUFFLE, AT_WARP, DONE };

// A cp.async that its thread has not yet waited for.
struct Copy { Copy *next; char *target, bytes[16]; int size, commits; };

void drop_first(Copy *&copies)
{
  Copy *first = copies;
  copies = first->next;
  free(first);
}

struct Thread
{
  ucontext_t context;
  State state;
  int line, source;
  unsigned mask;
  uint64_t offered, taken, path;
  void *operands;
  Copy *copies;
};

// Who touched a byte of shared memory, and between which barriers.
struct Shadow { unsigned read_phase, write_phase; uint16_t reader, writer; bool is_in_flight; };

// Two threads may write the same value to one place. That shows only once the second write has happened.
struct Rewrite { uintptr_t at; size_t size; int other; char before[16]; };

Launch launch;
Dim3 block_index;
Range stacks;
Thread *threads;
Shadow *shadows;
Rewrite rewrite;
ucontext_t scheduler;
int current, thread_count;
unsigned phase;
char message[512];

void report(const char *format, va_list values)
{
  int used = vsnprintf(message, sizeof message - 64, format, values);
  used = used < (int) sizeof message - 64 ? used : sizeof message - 65;
  snprintf(message + used, 64, ", in block (%u, %u, %u)", block_index.x, block_index.y, block_index.z);
}

bool failed(const char *format, ...)
{
  va_list values;
  va_start(values, format);
  report(format, values);
  va_end(values);
  return false;
}

// Only from inside a thread.
#define FAULT(...) (failed(__VA_ARGS__), setcontext(&scheduler))

void race(const char *done, const char *other_did, int other)
{
  FAULT("a barrier is missing: thread %d %s shared memory that thread %d %s", current, done, other, other_did);
}

void settle()
{
  size_t size = rewrite.size;
  rewrite.size = 0;
  if (size && memcmp((void *) rewrite.at, rewrite.before, size)) race("wrote", "wrote", rewrite.other);
}

void access_shared(uintptr_t at, size_t size, bool is_write)
{
  for (Shadow *byte = shadows + (at - launch.bounds[1].start), *end = byte + size; byte < end; ++byte) {
    if (byte->is_in_flight)
      FAULT("a wait is missing: thread %d %s shared memory that a cp.async of thread %d is filling", current,
            is_write ? "wrote" : "read", byte->writer);
    if (byte->write_phase == phase && byte->writer != current) {
      if (!is_write) race("read", "wrote", byte->writer);
      rewrite = {at, size < sizeof rewrite.before ? size : sizeof rewrite.before, byte->writer, {}};
      memcpy(rewrite.before, (void *) at, rewrite.size);
    }
    if (is_write) {
      if (byte->read_phase == phase && byte->reader != current) race("wrote", "read", byte->reader);
      byte->write_phase = phase, byte->writer = current;
    } else if (byte->read_phase != phase) {
      byte->read_phase = phase, byte->reader = current;
    }
  }
}

void mark_in_flight(const Copy *copy, bool is_in_flight)
{
  Shadow *first = shadows + ((uintptr_t) copy->target - launch.bounds[1].start);
  for (Shadow *byte = first; byte < first + copy->size; ++byte) byte->is_in_flight = is_in_flight;
}

void access_global(uintptr_t at, size_t size, bool is_write)
{
  const Region *nearest = nullptr;
  uintptr_t least = 1 << 20;
  for (const Region *region = launch.regions; region < launch.regions + launch.region_count; ++region) {
    if (region->range.holds(at, size)) return;
    uintptr_t gap = at < region->range.start ? region->range.start - at : at + size - region->range.stop;
    if (gap < least) least = gap, nearest = region;
  }
  const char *side = !nearest ? "outside every array" : at < nearest->range.start ? "before the start of " : "past the end of ";
  FAULT("illegal address: thread %d %s %s%s", current, is_write ? "wrote" : "read", side, nearest ? nearest->name : "");
}

inline void access(void *pointer, size_t size, bool is_write)
{
  uintptr_t at = (uintptr_t) pointer;
  if (stacks.holds(at, size)) return;
  settle();
  if (launch.bounds[1].holds(at, size)) access_shared(at, size, is_write);
  else if (is_write || !launch.bounds[0].holds(at, size)) access_global(at, size, is_write);
}

void wait_at(State state, int line)
{
  settle();
  threads[current].state = state, threads[current].line = line;
  swapcontext(&threads[current].context, &scheduler);
}

void run_thread()
{
  launch.kernel(launch.arguments);
  wait_at(DONE, 0);
}

void run_threads_in_turn()
{
  for (current = 0; current < thread_count; ++current) launch.kernel(launch.arguments), settle();
}

void start(int thread, void (*function)())
{
  ucontext_t *context = &threads[thread].context;
  getcontext(context);
  context->uc_stack.ss_sp = (void *) (stacks.start + thread * launch.stack_bytes);
  context->uc_stack.ss_size = launch.stack_bytes;
  context->uc_link = &scheduler;
  makecontext(context, function, 0);
  threads[thread].state = READY, threads[thread].path = 0;
}

// Completes the shuffles that threads wait at, and says whether there were any.
bool exchange()
{
  bool found = false;
  for (int t = 0; t < thread_count; ++t) {
    Thread &thread = threads[t];
    if (thread.state != AT_SHUFFLE) continue;
    int first = t - t % WARP;
    if (!(thread.mask >> t % WARP & 1)) return failed("thread %d is not in the mask of its shuffle at line %d", t, thread.line);
    for (int lane = 0; lane < WARP; ++lane) {
      const Thread *other = first + lane < thread_count ? &threads[first + lane] : nullptr;
      if (thread.mask >> lane & 1 && !(other && other->state == AT_SHUFFLE && other->line == thread.line))
        return failed("divergent shuffle: thread %d waits at line %d for thread %d", t, thread.line, first + lane);
    }
    int source = thread.source % WARP;  // From outside the mask it gets nothing that it may use.
    thread.taken = thread.mask >> source & 1 ? threads[first + source].offered : ~0ull;
    found = true;
  }
  for (int t = 0; t < thread_count; ++t)
    if (threads[t].state == AT_SHUFFLE) threads[t].state = READY;
  return found;
}

// Lets warps past the instructions that need all their lanes, and says whether any were at one.
bool converge()
{
  bool found = false;
  for (int t = 0; t < thread_count; ++t) {
    const Thread &thread = threads[t];
    if (thread.state != AT_WARP) continue;
    for (int lane = t - t % WARP, end = lane + WARP; lane < end; ++lane) {
      Thread *other = lane < thread_count ? &threads[lane] : nullptr;
      if (!(other && other->state == AT_WARP && other->line == thread.line && other->path == thread.path))
        return failed("divergent mma or ldmatrix: thread %d waits at line %d for thread %d", t, thread.line, lane);
      other->state = READY;
    }
    found = true;
  }
  return found;
}

// Lets every thread past the barrier, and says whether they were at one.
bool release()
{
  for (int t = 1; t < thread_count; ++t) {
    if (threads[t].line == threads[0].line) continue;
    int waiting = threads[0].line ? 0 : t;
    return failed("divergent barrier: thread %d waits at line %d, and thread %d does not", waiting, threads[waiting].line, t - waiting);
  }
  if (threads[0].state == DONE) return false;
  for (int t = 0; t < thread_count; ++t) threads[t].state = READY;
  return ++phase;
}

void run_block()
{
  const Range &shared = launch.bounds[1];
  memset((void *) shared.start, 0xff, shared.stop - shared.start);  // NaNs, in place of what the last block left.
  ++phase;
  if (!launch.synchronises) {
    start(0, run_threads_in_turn);
    swapcontext(&scheduler, &threads[0].context);
    return;
  }
  for (int t = 0; t < thread_count; ++t) start(t, run_thread);
  do {
    for (current = 0; current < thread_count && !*message; ++current)
      if (threads[current].state == READY) swapcontext(&scheduler, &threads[current].context);
  } while (!*message && (exchange() || (!*message && converge()) || (!*message && release())));
  for (int t = 0; t < thread_count; ++t)
    while (threads[t].copies) mark_in_flight(threads[t].copies, false), drop_first(threads[t].copies);
}

struct Location { const char *file; unsigned line, column; };

}  // namespace

extern "C" {

// Returns what went wrong, or an empty string. One launch runs at a time.
const char *lw_launch(const Launch *given)
{
  launch = *given;
  *message = 0, phase = 0, rewrite.size = 0;
  thread_count = launch.block.x * launch.block.y * launch.block.z;
  size_t bytes = launch.stack_bytes * (launch.synchronises ? thread_count : 1);
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return "there is no memory for the threads' stacks";
  stacks = {(uintptr_t) memory, (uintptr_t) memory + bytes};
  threads = (Thread *) calloc(thread_count, sizeof(Thread));
  shadows = (Shadow *) calloc(launch.bounds[1].stop - launch.bounds[1].start, sizeof(Shadow));
  for (block_index.z = 0; block_index.z < launch.grid.z && !*message; ++block_index.z)
    for (block_index.y = 0; block_index.y < launch.grid.y && !*message; ++block_index.y)
      for (block_index.x = 0; block_index.x < launch.grid.x && !*message; ++block_index.x) run_block();
  free(shadows), free(threads), munmap(memory, bytes);
  return message;
}

Dim3 lw_position(int which)
{
  Dim3 shape = launch.block, thread = {current % shape.x, current / shape.x % shape.y, current / shape.x / shape.y};
  return which == 0 ? thread : which == 1 ? block_index : which == 2 ? shape : launch.grid;
}

int lw_lane() { return current % WARP; }
void lw_barrier(int line) { wait_at(AT_BARRIER, line); }

uint64_t lw_shuffle(unsigned mask, uint64_t bits, int source, int line)
{
  threads[current].mask = mask, threads[current].offered = bits, threads[current].source = source;
  wait_at(AT_SHUFFLE, line);
  return threads[current].taken;
}

void lw_atomic(void *at, size_t size)
{
  settle();
  if (!launch.bounds[1].holds((uintptr_t) at, size)) access_global((uintptr_t) at, size, true);
}

void *lw_aligned(void *at, size_t n)
{
  if ((uintptr_t) at % n) FAULT("misaligned address: an array does not start on %zu bytes", n);
  return at;
}

void lw_assume(bool holds, int line)
{
  if (!holds) FAULT("the assumption at line %d is false in thread %d", line, current);
}

long long clock64()
{
  static long long cycles;
  return cycles += 1 << 20;
}

#define HOOKS(n) \
  void __tsan_read##n(void *at) { access(at, n, false); } \
  void __tsan_write##n(void *at) { access(at, n, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void *at, size_t size) { access(at, size, false); }
void __tsan_write_range(void *at, size_t size) { access(at, size, true); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(Location *where, void *)
{
  FAULT("misaligned address: thread %d at line %u", current, where->line);
}

void __ubsan_handle_out_of_bounds(Location *where, void *)
{
  FAULT("illegal address: thread %d went outside a shared or private array at line %u", current, where->line);
}

void __ubsan_handle_divrem_overflow(Location *where, void *, void *)
{
  FAULT("thread %d divided an integer by zero at line %u", current, where->line);
}

}

// The PTX instructions that inline_ptx.py spells as calls. This is built as the end of emulator.cpp.

namespace {

// No address in shared memory is 0, so that a register that was never set is caught.
const unsigned SHARED_BASE = 1024;

template <typename To, typename From> To bits_as(From from)
{
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

char *in_shared(unsigned long address, size_t size, const char *instruction, int line)
{
  uintptr_t at = launch.bounds[1].start + address - SHARED_BASE;
  if (!launch.bounds[1].holds(at, size))
    FAULT("illegal address: thread %d gave %s no address in shared memory at line %d", current, instruction, line);
  if (at % size) FAULT("misaligned address: thread %d in %s at line %d", current, instruction, line);
  return (char *) at;
}

// Waits for the whole warp. Its first lane is the first to go on, so that one does the work for all.
Thread *meet_warp(void *operands, int line)
{
  threads[current].operands = operands;
  wait_at(AT_WARP, line);
  return current % WARP ? nullptr : &threads[current];
}

// How tensor cores round in single precision is unspecified, so this takes the worse way, towards zero.
float truncated(double sum)
{
  float near = sum;
  return isfinite(near) && fabs(near) > fabs(sum) ? nextafterf(near, 0) : near;
}

void write_copy(const Copy *copy, const char *bytes)
{
  mark_in_flight(copy, false);
  access(copy->target, copy->size, true);
  memcpy(copy->target, bytes, copy->size);
  settle();
}

}  // namespace

extern "C" {

void lw_add_to_path(uint64_t hash) { threads[current].path += hash; }

unsigned long __cvta_generic_to_shared(const void *at) { return (uintptr_t) at - launch.bounds[1].start + SHARED_BASE; }

// `held` has a lane's elements of A, B and C, and gets D in place of C. `places` says where each lane's lie.
void lw_mma(double *held, const short *places, int m, int n, int k, bool is_single, int line)
{
  Thread *warp = meet_warp(held, line);
  if (!warp) return;
  double a[16 * 16 + 8 * 16 + 16 * 8], *b = a + m * k, *c = b + n * k;
  const int count = (m * k + n * k + m * n) / WARP;
  for (int i = 0; i < WARP * count; ++i) a[places[i]] = ((double *) warp[i / count].operands)[i % count];
  for (int column = 0; column < n; ++column)
    for (int row = 0; row < m; ++row) {
      double &sum = c[row + m * column];
      for (int term = 0; term < k; ++term) sum = fma(a[row + m * term], b[column + n * term], sum);
      if (is_single) sum = truncated(sum);
    }
  for (int i = 0; i < WARP * count; ++i) ((double *) warp[i / count].operands)[i % count] = a[places[i]];
}

void lw_ldmatrix(unsigned *held, unsigned long address, int count, bool is_transposed, int line)
{
  struct Offer { unsigned *held; uint16_t row[8]; } offer = {held, {}};
  if (current % WARP < 8 * count) {
    char *row = in_shared(address, sizeof offer.row, "ldmatrix", line);
    access(row, sizeof offer.row, false);
    memcpy(offer.row, row, sizeof offer.row);
  }
  Thread *warp = meet_warp(&offer, line);
  if (!warp) return;
  for (int matrix = 0; matrix < count; ++matrix)
    for (int place = 0; place < 64; ++place) {  // The lanes take pairs of elements in turn, row by row.
      int row = is_transposed ? place % 8 : place / 8, column = is_transposed ? place / 8 : place % 8;
      unsigned element = ((Offer *) warp[8 * matrix + row].operands)->row[column];
      unsigned &pair = ((Offer *) warp[place / 2].operands)->held[matrix];
      pair = place % 2 ? pair | element << 16 : element;
    }
}

// The target holds NaNs until the thread waits for the copy.
void lw_copy_async(unsigned long address, const char *source, unsigned size, unsigned taken, int line)
{
  char *target = in_shared(address, size, "cp.async", line), rubbish[16];
  if (taken > size) FAULT("thread %d took %u bytes for a cp.async of %u at line %d", current, taken, size, line);
  if ((uintptr_t) source % size) FAULT("misaligned address: thread %d in cp.async at line %d", current, line);
  if (taken) access_global((uintptr_t) source, taken, false);
  Copy **end = &threads[current].copies;
  while (*end) end = &(*end)->next;
  Copy *copy = *end = (Copy *) calloc(1, sizeof(Copy));
  copy->target = target, copy->size = size;
  memcpy(copy->bytes, source, taken);
  write_copy(copy, (char *) memset(rubbish, 0xff, size));
  mark_in_flight(copy, true);
}

void lw_commit_copies()
{
  for (Copy *copy = threads[current].copies; copy; copy = copy->next) ++copy->commits;
}

void lw_await_copies(int groups_left)
{
  for (Copy *&first = threads[current].copies; first && first->commits > groups_left; drop_first(first))
    write_copy(first, first->bytes);
}

float lw_from_f16(unsigned short bits)
{
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY) : ldexpf(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
  return bits >> 15 ? -size : size;
}

unsigned short lw_to_f16(float value)
{
  if (isnan(value)) return 0x7fff;
  float size = fabsf(value);
  int exponent = size < 0x1p-14f ? -14 : size < 65536 ? ilogbf(size) : 16;
  int bits = exponent == 16 ? 0x7c00 : (exponent + 14) * 1024 + (int) nearbyintf(ldexpf(size, 10 - exponent));
  return bits | (signbit(value) ? 0x8000 : 0);
}

float lw_from_bf16(unsigned short bits) { return bits_as<float>((unsigned) bits << 16); }

unsigned short lw_to_bf16(float value)
{
  unsigned bits = bits_as<unsigned>(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float lw_from_tf32(unsigned bits, int line)
{
  if (bits & 0x1fff) FAULT("thread %d gave mma a float that was not converted to tf32 at line %d", current, line);
  return bits_as<float>(bits);
}

unsigned lw_to_tf32(float value) { return (isnan(value) ? 0x7fffffff : bits_as<unsigned>(value) + 0x1000) & ~0x1fffu; }

}

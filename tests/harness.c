// Runs a built Program apart from Python: harness LIBRARY CALL
//
// The file CALL holds longs and bytes: the size and the bytes of the block of arguments, and then for each array its
// size and its bytes, after the place of its pointer in the block. The arrays are written to the standard output.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) do { if (!(condition)) { fprintf(stderr, "failed: %s\n", #condition); exit(2); } } while (0)

enum { MOST_ARRAYS = 256 };

// Exactly as many bytes as the file gives, so that a sanitizer sees the first one beyond.
static char *next_bytes(FILE *file, long *size)
{
  MUST(fread(size, sizeof *size, 1, file) == 1);
  char *bytes = malloc(*size);
  MUST(bytes && fread(bytes, 1, *size, file) == (size_t) *size);
  return bytes;
}

int main(int count, char **words)
{
  MUST(count == 3);
  void *library = dlopen(words[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 2;
  void (*run)(const void *) = (void (*)(const void *)) dlsym(library, "lw_run");
  const long *scratch_bytes = dlsym(library, "lw_scratch_bytes");
  FILE *file = fopen(words[2], "rb");
  MUST(run && scratch_bytes && file);

  long block_size, place, sizes[MOST_ARRAYS], arrays = 0;
  char *block = next_bytes(file, &block_size), *memory[MOST_ARRAYS];
  for (; fread(&place, sizeof place, 1, file) == 1; ++arrays) {
    MUST(arrays < MOST_ARRAYS);
    memory[arrays] = next_bytes(file, &sizes[arrays]);
    memcpy(block + place, &memory[arrays], sizeof(char *));
  }

  struct { char *scratch; long threads; } *last = (void *) (block + block_size - sizeof *last);
  MUST(last->scratch = aligned_alloc(128, last->threads * *scratch_bytes));
  memset(last->scratch, 0xff, last->threads * *scratch_bytes);
  run(block);
  for (long n = 0; n < arrays; ++n) MUST(fwrite(memory[n], 1, sizes[n], stdout) == (size_t) sizes[n]);
  return 0;
}

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

${complex_types}

typedef struct {
  int is_gpu, has_double, units;
  long long items, shape[3], local_bytes, constant_bytes;
} ${name}_limits;

/* A list of these ends with a null value. */
typedef struct {
  size_t bytes;
  void *value;
} ${name}_argument;

typedef struct {
  const char *const *source;
  const char *options, *function;
  ${name}_argument *arguments;
  unsigned axes;
  long long groups[3];
  size_t items[3], local_bytes;
} ${name}_step;

${selector_basics}

/* The pieces of a source as one string, which the caller frees. */
static inline char *${name}_join(const char *const *pieces)
{
  size_t length = 0;
  for (const char *const *piece = pieces; *piece; ++piece) length += strlen(*piece);
  char *text = (char *) calloc(length + 1, 1), *end = text;
  for (; text && *pieces; end += strlen(*pieces++)) memcpy(end, *pieces, strlen(*pieces));
  return text;
}

/* Defines a macro as the largest power of two, up to 16, that divides `bits`. */
static inline void ${name}_align(char *options, const char *macro, long long bits)
{
  strcat(options, macro);
  strcat(options, bits & 1 ? "1" : bits & 2 ? "2" : bits & 4 ? "4" : bits & 8 ? "8" : "16");
}

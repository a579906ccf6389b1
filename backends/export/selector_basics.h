/* A fork of the selector's trees, or with a negative `size` a leaf, whose `then` is a row of speeds. */
typedef struct {
  int size;
  long long at_most;
  int then, otherwise;
} ${name}_node;

static inline long long ${name}_min(long long a, long long b) { return a < b ? a : b; }
static inline long long ${name}_max(long long a, long long b) { return a > b ? a : b; }
static inline long long ${name}_div(long long a, long long b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline long long ${name}_mod(long long a, long long b) { return a - b * ${name}_div(a, b); }

/* The integer next below a number, or next above. */
static inline long long ${name}_whole(double x, int is_up)
{
  const long long whole = x < -4e18 ? -4000000000000000000LL : x > 4e18 ? 4000000000000000000LL : (long long) x;
  return is_up ? whole + (x > (double) whole) : whole - (x < (double) whole);
}

/* Whether two ranges of bytes have one in common. */
static inline int ${name}_meet(long long a, long long a_bytes, long long b, long long b_bytes)
{
  return a_bytes > 0 && b_bytes > 0 && (a < b ? b - a < a_bytes : a - b < b_bytes);
}

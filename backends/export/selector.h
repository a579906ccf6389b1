/* The share of the compute units' time that a variant fills. Few or unequal work-groups leave some idle. */
static inline double ${name}_busy_share(int variant, const long long *s, int units)
{
  long long magnified[${sizes}], coarse[3] = {1, 1, 1}, fine[3] = {1024, 1024, 1024}, count = 1;
  double work = 1, largest = 1;
  for (int size = 0; size < ${sizes}; ++size) magnified[size] = 1024 * s[size];
  ${name}_grid(variant, s, coarse);
  ${name}_grid(variant, magnified, fine);
  for (int axis = 0; axis < 3; ++axis) {
    long long groups = ${name}_max(1, coarse[axis]);
    double blocks = (double) fine[axis] / 1024;
    if (!((double) (groups - 1) < blocks && blocks <= (double) groups)) blocks = (double) groups;
    count *= groups;
    work *= blocks;
    largest *= blocks < 1 ? blocks : 1;
  }
  double span = (double) ((count + units - 1) / units) * work / (double) count;
  return work / (units * (largest > span ? largest : span));
}

/* The most promising variant that is valid at the sizes `s` and within the limits, or -1. */
static inline int ${name}_choose(const ${name}_limits *limits, const long long *s)
{
  int best = ${name}_known(limits->units, s);
  if (best >= 0 && ${name}_fits(limits, best, s)) return best;
  long long speeds[${variants}] = {0};
  for (size_t tree = 0; tree < sizeof ${name}_roots / sizeof *${name}_roots; ++tree) {
    const ${name}_node *node = &${name}_nodes[${name}_roots[tree]];
    while (node->size >= 0) node = &${name}_nodes[s[node->size] <= node->at_most ? node->then : node->otherwise];
    for (int variant = 0; variant < ${variants}; ++variant) speeds[variant] += ${name}_speeds[node->then][variant];
  }
  double best_score = 0;
  best = -1;
  for (int variant = 0; variant < ${variants}; ++variant) {
    double score = (double) (1 + speeds[variant]) * ${name}_busy_share(variant, s, limits->units);
    if ((best < 0 || score > best_score) && ${name}_fits(limits, variant, s)) {
      best = variant;
      best_score = score;
    }
  }
  return best;
}

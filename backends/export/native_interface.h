#ifndef LW_${name}_H
#define LW_${name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* No variant is valid at these sizes. */
#define ${name}_NO_VARIANT 1
/* The plan or its scratch memory could not be allocated. */
#define ${name}_NO_MEMORY 2
/* A null array that has elements, outputs that overlap, a plan that was destroyed, or a negative count of threads. */
#define ${name}_BAD_ARGUMENT 3

${complex_types}

typedef struct ${name}_state *${name}_plan;

int ${name}_create(${name}_plan *plan, int threads);
${select};
${launch};
void ${name}_destroy(${name}_plan *plan);

#ifdef __cplusplus
}
#endif

#endif

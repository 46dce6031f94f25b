/* Runs recorded operations one after another, so that a whole step is one call. */
#include "api.h"

typedef struct {
    int (*operation)(const Machine *, const void *);
    const void *arguments;
} Call;

/* `calls` ends with a NULL operation. */
int vargen_replay(const Machine *machine, const Call *calls) {
    int status = DONE;
    for (; calls->operation && !status; calls++) status = calls->operation(machine, calls->arguments);
    return status;
}

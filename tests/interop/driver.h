/* What the programs here that call into the library have in common. */
#ifndef TESTS_INTEROP_DRIVER_H
#define TESTS_INTEROP_DRIVER_H

#include <stdio.h>

#include "base/scope.h"

static void print_finding(void *user, const tsr_finding *finding)
{
    (void)user;
    fprintf(stderr, "%s: %s\n", finding->code, finding->message);
}

/* Returns the exit status. */
static int run_driver(tsr_scope_fn *body, char **argv)
{
    tsr_context *context = tsr_context_new();
    tsr_context_on_finding(context, print_finding, NULL);
    tsr_scope *sc = tsr_scope_new(context);
    bool ok = tsr_scope_run(sc, body, argv);
    tsr_scope_free(sc);
    tsr_context_free(context);
    return !ok;
}

#endif

/* Prints each tensor's largest magnitude, for a checkpoint of any layout and size.
 *
 *     cc outliers.c -o outliers $(pkg-config --cflags --libs tonsor)
 *     ./outliers HuggingFaceTB/SmolLM2-135M-Instruct
 */
#include <math.h>
#include <stdio.h>
#include <tonsor/tonsor.h>

enum { CHUNK = 4096 };

static void print_finding(void *user, const tsr_finding *finding)
{
    (void)user;
    fprintf(stderr, "%s: %s\n", finding->path, finding->message);
}

static tsr_status print_largest(const tsr_checkpoint *checkpoint, tsr_context *context,
                                const tsr_tensor_info *tensor)
{
    float values[CHUNK], largest = 0;
    for (uint64_t first = 0; first < tensor->elements; first += CHUNK) {
        size_t count = tensor->elements - first < CHUNK ? tensor->elements - first : CHUNK;
        if (tsr_checkpoint_read(checkpoint, context, tensor->name, "f32", first, count, values))
            return TSR_FAILED;
        for (size_t i = 0; i < count; i++)
            if (fabsf(values[i]) > largest)
                largest = fabsf(values[i]);
    }
    printf("%12g  %s\n", largest, tensor->name);
    return TSR_OK;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("usage: outliers SOURCE\n", stderr);
        return TSR_FAILED;
    }
    tsr_context *context = tsr_context_new();
    if (!context)
        return TSR_FAILED;
    tsr_context_on_finding(context, print_finding, NULL);

    tsr_checkpoint *checkpoint;
    tsr_status status = tsr_checkpoint_open(&checkpoint, context, argv[1], NULL);
    if (status == TSR_OK) {
        const tsr_tensor_info *tensor;
        for (size_t i = 0; (tensor = tsr_checkpoint_tensor(checkpoint, i)); i++)
            if (print_largest(checkpoint, context, tensor) != TSR_OK)
                status = TSR_FAILED; /* as for integers, which are never cast */
        tsr_checkpoint_close(checkpoint);
    }
    tsr_context_free(context);
    return (int)status;
}

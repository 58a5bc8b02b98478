/* The reports of drop and shear, for people. */
#include "cli.h"

#include <inttypes.h>

static void show_parameters(json_object *report)
{
    uint64_t before = count_of(report, "parameters_before"), after = count_of(report, "parameters");
    if (after != before)
        printf("parameters: %s -> %s (%.1f%%)\n", count_text(before).text, count_text(after).text,
               100 * (double)after / (double)before);
    show_written(report);
}

void show_drop(json_object *report)
{
    static const char *const kinds[][2] = {
        {"blocks", "blocks"}, {"attn", "attention"}, {"mlp", "MLPs"}};
    for (size_t k = 0; k < COUNT(kinds); k++) {
        json_object *layers = member(member(report, "dropped"), kinds[k][0]);
        if (!length_of(layers))
            continue;
        printf("dropped %s:", kinds[k][1]);
        for (size_t i = 0; i < length_of(layers); i++)
            printf("%s %" PRIu64, i ? "," : "",
                   json_object_get_uint64(json_object_array_get_idx(layers, i)));
        putchar('\n');
    }
    show_parameters(report);
}

void show_shear(json_object *report)
{
    static const char *const sizes[] = {"layers", "hidden", "heads", "ffn"};
    for (size_t i = 0; i < COUNT(sizes); i++)
        printf("%s %" PRIu64 " -> %" PRIu64 "%s", sizes[i],
               count_of(member(report, "shape_before"), sizes[i]),
               count_of(member(report, "shape"), sizes[i]), i + 1 < COUNT(sizes) ? ", " : "\n");
    show_parameters(report);
}

/* Updates and sparsity, for people. */
#include "cli.h"

#include <inttypes.h>

enum { NAME_COLUMNS = 56 };

static void show_share(json_object *object, const char *key, const char *pattern_key)
{
    printf("%.6f", json_object_get_double(member(object, key)));
    if (pattern_key && member(object, pattern_key))
        printf(" (%s)", text_of(object, pattern_key));
}

static void show_shares(json_object *list, const char *title)
{
    if (length_of(list))
        printf("\nsparsity by %s\n", title);
    for (size_t i = 0; i < length_of(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        fputs("  ", stdout);
        int width = print_safely(stdout, text_of(item, "name"));
        printf("%*s  ", width < NAME_COLUMNS ? NAME_COLUMNS - width : 0, "");
        show_share(item, "sparsity", "pattern");
        putchar('\n');
    }
}

void show_sparsity(json_object *report)
{
    if (member(report, "sparsity")) {
        printf("%-13s ", "sparsity");
        show_share(report, "sparsity", "sparsity_pattern");
        puts(member(report, "sparsity_pattern") ? " in the blocks"
                                                : " in the blocks, with no N:M pattern throughout");
    }
    show_shares(member(report, "sparsity_by_layer"), "layer");
    show_shares(member(report, "sparsity_by_tensor"), "tensor");
}

void show_patch(json_object *report)
{
    uint64_t merged = count_of(report, "merged"), replaced = count_of(report, "replaced");
    if (merged)
        printf("%" PRIu64 " module%s merged, ", merged, merged == 1 ? "" : "s");
    printf("%" PRIu64 " tensor%s replaced\n", replaced, replaced == 1 ? "" : "s");
    if (member(report, "sparsity")) {
        fputs("sparsity: ", stdout);
        if (member(report, "update_sparsity")) {
            show_share(report, "update_sparsity", NULL);
            fputs(" in the update, ", stdout);
        }
        show_share(report, "sparsity", "sparsity_pattern");
        puts(" in the result");
    }
    show_written(report);
}

void show_saved_update(json_object *update)
{
    fputs("wrote ", stdout);
    print_safely(stdout, text_of(update, "destination"));
    printf(": an update of %" PRIu64 " tensor%s, %s\n", count_of(update, "tensors"),
           count_of(update, "tensors") == 1 ? "" : "s", size_text(count_of(update, "bytes")).text);
}

/* The scores, as a bar chart in the terminal. */
#include "cli.h"

#include <math.h>

enum { BAR_CELLS = 16, COLUMN_CELLS = BAR_CELLS + 7, EIGHTHS = 8 };
enum { ROW_EXPERTS = 32, SCALE_CELLS = 7 };

const score_kind score_kinds[3] = {{"block", "Block"}, {"attn", "Attention"}, {"mlp", "MLP"}};

size_t scored_layers(json_object *report)
{
    return length_of(member(member(report, "similarity"), "block"));
}

double importance_of(json_object *report, size_t kind, size_t layer)
{
    json_object *value = json_object_array_get_idx(
        member(member(report, "similarity"), score_kinds[kind].key), layer);
    return value ? 1 - json_object_get_double(value) : NAN;
}

const score_kind use_kinds[2] = {{"share", "Share of tokens"}, {"saliency", "REAP's saliency"}};

json_object *expert_lists(json_object *report, size_t kind)
{
    return member(member(report, "experts"), use_kinds[kind].key);
}

size_t scored_experts(json_object *report)
{
    size_t count = 0;
    for (size_t layer = 0; !count && layer < length_of(expert_lists(report, 0)); layer++)
        count = length_of(json_object_array_get_idx(expert_lists(report, 0), layer));
    return count;
}

double highest_of(json_object *list)
{
    double highest = 0;
    for (size_t i = 0; i < length_of(list); i++)
        highest = fmax(highest, json_object_get_double(json_object_array_get_idx(list, i)));
    return highest;
}

int level_of(json_object *list, size_t index, double highest, int levels)
{
    double figure = json_object_get_double(json_object_array_get_idx(list, index));
    return figure > 0 ? (int)ceil(figure / highest * levels) : 0;
}

/* A column for each expert from the first up to `end`, and after a layer's first row, its scale. */
static void show_use(json_object *list, size_t kind, size_t first, size_t end, int cells)
{
    static const char *const columns[EIGHTHS + 1] = {"·", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    double highest = highest_of(list);
    fputs("  ", stdout);
    for (size_t i = first; i < end; i++)
        fputs(columns[level_of(list, i, highest, EIGHTHS)], stdout);
    int gap = cells - (int)(end - first);
    if (kind == 0 && first)
        printf("%*s", gap + SCALE_CELLS, "");
    else if (kind == 0)
        printf("%*.1f%%", gap + SCALE_CELLS - 1, 100 * highest);
    else if (!first)
        printf("%*s %.3g", gap, "", highest);
}

static void show_experts(json_object *report)
{
    size_t experts = scored_experts(report);
    int cells = experts > ROW_EXPERTS / 2 ? ROW_EXPERTS : ROW_EXPERTS / 2;
    printf("\n%5s  %-7s  %-*s  %s\n", "", "Experts", cells + SCALE_CELLS, use_kinds[0].title,
           use_kinds[1].title);
    for (size_t layer = 0; layer < scored_layers(report); layer++) {
        size_t count = length_of(json_object_array_get_idx(expert_lists(report, 0), layer));
        for (size_t first = 0, end; first < count; first = end) {
            end = count - first > ROW_EXPERTS ? first + ROW_EXPERTS : count;
            printf("%5zu  %3zu-%-3zu", layer, first, end - 1);
            for (size_t kind = 0; kind < COUNT(use_kinds); kind++)
                show_use(json_object_array_get_idx(expert_lists(report, kind), layer), kind, first,
                         end, cells);
            putchar('\n');
        }
    }
    puts("A column for each expert, beside the layer's highest figure; a dot for one that is "
         "unused.");
}

/* Returns the cells that it took. */
static int draw_bar(double share)
{
    static const char *const tips[EIGHTHS] = {"", "▏", "▎", "▍", "▌", "▋", "▊", "▉"};
    int eighths = (int)ceil(fmax(share, 0) * BAR_CELLS * EIGHTHS);
    for (int cell = 0; cell < eighths / EIGHTHS; cell++)
        fputs("█", stdout);
    fputs(tips[eighths % EIGHTHS], stdout);
    return (eighths + EIGHTHS - 1) / EIGHTHS;
}

/* Between vectors of length 1, the distance goes as the root of 1 - cosine. */
void show_score(json_object *report)
{
    double top = 1e-9;
    for (size_t layer = 0; layer < scored_layers(report); layer++)
        for (size_t kind = 0; kind < COUNT(score_kinds); kind++)
            top = fmax(top, importance_of(report, kind, layer));
    printf("%5s  %-*s %-*s %s\n", "", COLUMN_CELLS, score_kinds[0].title, COLUMN_CELLS,
           score_kinds[1].title, score_kinds[2].title);
    for (size_t layer = 0; layer < scored_layers(report); layer++) {
        printf("%5zu ", layer);
        int gap = 0;
        for (size_t kind = 0; kind < COUNT(score_kinds); kind++) {
            double importance = importance_of(report, kind, layer);
            printf("%*s ", gap > 0 ? gap : 0, "");
            gap = COLUMN_CELLS -
                  (isnan(importance) ? printf("dropped") : printf("%.4f ", 1 - importance));
            gap -= draw_bar(sqrt(fmax(importance, 0) / top));
        }
        putchar('\n');
    }
    puts("Cosine of the stream before and after; bars show how far it moves. Short bars are "
         "dropped first.");
    if (scored_experts(report))
        show_experts(report);
}

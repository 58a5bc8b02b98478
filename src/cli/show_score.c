/* The scores, as a bar chart in the terminal. */
#include "cli.h"

#include <math.h>

enum { BAR_CELLS = 16, COLUMN_CELLS = BAR_CELLS + 7, EIGHTHS = 8 };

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
}

/* The experts' use, as maps of layers against experts under the figure of the scores. */
#include "plot.h"

#include <math.h>

enum { SHADES = 10, KEY_CELL = 12 };

typedef struct {
    FILE *out;
    json_object *lists; /* of each layer */
    size_t experts;
} map;

/* All the cells of one shade are one path, since a model may have tens of thousands. */
static void draw_shade(const map *m, int shade)
{
    size_t layers = length_of(m->lists);
    double width = (double)(RIGHT - LEFT) / (double)layers,
           height = (double)(BOTTOM - TOP) / (double)m->experts;
    fprintf(m->out, "<path fill='%s' fill-opacity='%.1f' d='M%d 34h%dv12h-%dz", colour_of(0),
            (double)shade / SHADES, RIGHT - 36 - (SHADES - shade + 1) * KEY_CELL, KEY_CELL,
            KEY_CELL);
    for (size_t layer = 0; layer < layers; layer++) {
        json_object *list = json_object_array_get_idx(m->lists, layer);
        double highest = highest_of(list);
        for (size_t i = 0; i < length_of(list); i++)
            if (level_of(list, i, highest, SHADES) == shade)
                fprintf(m->out, "M%.2f %.2fh%.2fv%.2fh-%.2fz", LEFT + width * (double)layer,
                        TOP + height * (double)i, width, height, width);
    }
    fputs("'/>\n", m->out);
}

static void draw_expert_ticks(const map *m)
{
    for (size_t i = 0; i < m->experts; i += tick_step(m->experts)) {
        double y = TOP + (BOTTOM - TOP) * ((double)i + 0.5) / (double)m->experts;
        draw_y_tick(m->out, y, NAN);
        fprintf(m->out, "<text x='%d' y='%.1f' text-anchor='end'>%zu</text>\n", LEFT - 8, y + 4, i);
    }
}

void draw_expert_use(FILE *out, json_object *report, size_t kind)
{
    map m = {out, expert_lists(report, kind), scored_experts(report)};
    fprintf(out,
            "<g transform='translate(0 %zu)'>\n"
            "<text x='%d' y='44' font-size='13' font-weight='bold'>%s</text>\n"
            "<text x='%d' y='44' text-anchor='end' fill='#555'>Of the layer's highest: 0</text>\n"
            "<text x='%d' y='44' text-anchor='end' fill='#555'>100%%</text>\n",
            (kind + 1) * HEIGHT, LEFT, use_kinds[kind].title, RIGHT - 40 - SHADES * KEY_CELL,
            RIGHT);
    for (int shade = 1; shade <= SHADES; shade++)
        draw_shade(&m, shade);
    draw_expert_ticks(&m);
    draw_layer_ticks(out, scored_layers(report));
    draw_frame(out, "Layer", "Expert");
    fputs("</g>\n", out);
}

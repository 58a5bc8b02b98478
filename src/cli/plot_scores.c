/* The scores as an SVG figure: importance against depth, on a logarithmic axis, since the first and
 * last blocks matter a hundred times more than those worth dropping. */
#include "plot.h"

#include <inttypes.h>
#include <math.h>

#define MIN_IMPORTANCE 1e-7 /* of what f32 can tell from a cosine of 1 */

/* A shape for each colour, so that the figure survives print in grey. */
static const char *const markers[] = {"m-3.2 0a3.2 3.2 0 1 0 6.4 0a3.2 3.2 0 1 0 -6.4 0",
                                      "m0 -3.8l3.6 6.4h-7.2z", "m-2.8 -2.8h5.6v5.6h-5.6z"};

typedef struct {
    FILE *out;
    json_object *report;
    size_t layers;
    double low, high; /* of the axis, as logarithms */
} figure;

static double x_of(const figure *f, size_t layer)
{
    return LEFT + (RIGHT - LEFT) * ((double)layer + 0.5) / (double)f->layers;
}

static double y_of(const figure *f, double importance)
{
    return BOTTOM -
           (BOTTOM - TOP) * (log10(fmax(importance, MIN_IMPORTANCE)) - f->low) / (f->high - f->low);
}

static void draw_titles(const figure *f)
{
    json_object *calibration = member(f->report, "calibration");
    draw_title(f->out, text_of(member(f->report, "model"), "source"));
    fprintf(f->out, "<text x='%d' y='44' fill='#555'>%" PRIu64 " × %" PRIu64 " tokens of ", LEFT,
            count_of(calibration, "windows"), count_of(calibration, "seq_len"));
    put_name(f->out, member(calibration, "data") ? text_of(calibration, "data") : "its own text");
    fputs("</text>\n", f->out);
}

static void draw_axes(const figure *f)
{
    for (int decade = (int)floor(f->low); decade <= f->high; decade++) {
        for (int digit = 1; digit < 10; digit++) {
            double value = digit * pow(10, decade), y = y_of(f, value);
            bool labelled = digit == 1 || (f->high - f->low < 2.5 && (digit == 2 || digit == 5));
            if (y < TOP || y > BOTTOM)
                continue;
            draw_y_tick(f->out, y, labelled ? value : NAN);
        }
    }
    draw_layer_ticks(f->out, f->layers);
    draw_frame(f->out, "Layer", "Importance (1 − cosine similarity)");
}

/* The line has a gap where something was dropped. */
static void draw_series(const figure *f, size_t kind)
{
    int key = RIGHT - 236 + (int[]){0, 76, 174}[kind];
    fprintf(f->out,
            "<text x='%d' y='44'>%s</text>\n<path fill='none' stroke='%s' stroke-width='1.5' "
            "d='M%d 40h22",
            key + 27, score_kinds[kind].title, colour_of(kind), key);
    char move = 'M';
    for (size_t layer = 0; layer < f->layers; layer++) {
        double importance = importance_of(f->report, kind, layer);
        if (!isnan(importance))
            fprintf(f->out, "%c%.1f %.1f", move, x_of(f, layer), y_of(f, importance));
        move = isnan(importance) ? 'M' : 'L';
    }
    fprintf(f->out, "'/>\n<path fill='%s' d='M%d 40%s", colour_of(kind), key + 11, markers[kind]);
    for (size_t layer = 0; layer < f->layers; layer++)
        if (!isnan(importance_of(f->report, kind, layer)))
            fprintf(f->out, "M%.1f %.1f%s", x_of(f, layer),
                    y_of(f, importance_of(f->report, kind, layer)), markers[kind]);
    fputs("'/>\n", f->out);
}

void draw_scores(FILE *out, json_object *report)
{
    double least = 1, most = MIN_IMPORTANCE;
    size_t layers = scored_layers(report);
    for (size_t i = 0; i < layers * COUNT(score_kinds); i++) {
        least = fmin(least, importance_of(report, i / layers, i % layers));
        most = fmax(most, importance_of(report, i / layers, i % layers));
    }
    figure f = {out, report, layers, log10(fmax(fmin(least, most), MIN_IMPORTANCE)) - 0.15,
                log10(most) + 0.15};
    draw_titles(&f);
    draw_axes(&f);
    for (size_t kind = 0; kind < COUNT(score_kinds); kind++)
        draw_series(&f, kind);
    for (size_t kind = 0; scored_experts(report) && kind < COUNT(use_kinds); kind++)
        draw_expert_use(out, report, kind);
}

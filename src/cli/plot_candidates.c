/* What shrink chose from, as a figure: KL divergence, on a log scale, against size. */
#include "plot.h"

#include <math.h>
#include <string.h>

#define LEAST_DIVERGENCE 1e-6 /* a model that is only converted has none */

typedef struct {
    FILE *out;
    json_object *candidates;
    double unit; /* bytes */
    double smallest, largest, low, high;
    size_t keys;
} figure;

static double size_of(const figure *f, json_object *candidate)
{
    return (double)count_of(candidate, "bytes") / f->unit;
}

static double divergence_of(json_object *candidate)
{
    return fmax(real_of(candidate, "kl_divergence"), LEAST_DIVERGENCE);
}

static double x_of(const figure *f, double size)
{
    return LEFT + (RIGHT - LEFT) * (size - f->smallest) / (f->largest - f->smallest);
}

static double y_of(const figure *f, double divergence)
{
    return BOTTOM - (BOTTOM - TOP) * log(divergence / f->low) / log(f->high / f->low);
}

static void fit_axes(figure *f, double limit)
{
    f->smallest = f->largest = limit;
    f->low = INFINITY;
    f->high = LEAST_DIVERGENCE;
    for (size_t i = 0; i < length_of(f->candidates); i++) {
        json_object *each = json_object_array_get_idx(f->candidates, i);
        f->smallest = fmin(f->smallest, size_of(f, each));
        f->largest = fmax(f->largest, size_of(f, each));
        f->low = fmin(f->low, divergence_of(each));
        f->high = fmax(f->high, divergence_of(each));
    }
    f->smallest *= 0.96;
    f->largest *= 1.04;
    f->low = fmin(f->low, f->high) / 2;
    f->high *= 2;
}

static void draw_ticks(const figure *f)
{
    bool is_crowded = f->high > 1000 * f->low;
    for (int power = (int)floor(log10(f->low)); pow(10, power) < f->high; power++)
        for (int digit = 1; digit < 10; digit++) {
            double tick = digit * pow(10, power);
            bool is_named = digit == 1 || (!is_crowded && (digit == 2 || digit == 5));
            if (tick > f->low && tick < f->high)
                draw_y_tick(f->out, y_of(f, tick), is_named ? tick : NAN);
        }
    double spacing = tick_spacing(f->largest - f->smallest), first = ceil(f->smallest / spacing);
    for (int i = 0; (first + i) * spacing <= f->largest; i++) {
        short_text label;
        snprintf(label.text, sizeof label.text, "%g", (first + i) * spacing);
        draw_x_tick(f->out, x_of(f, (first + i) * spacing), label.text);
    }
}

/* Returns the height of its row. */
static int draw_key(figure *f, const char *name)
{
    int y = TOP + 8 + 16 * (int)f->keys++;
    fprintf(f->out, "<text x='%d' y='%d' text-anchor='end'>%s</text>\n", RIGHT - 32, y + 4, name);
    return y;
}

static bool is_on_curve(json_object *candidate, const char *cut)
{
    json_object *cuts = member(candidate, "cuts");
    const char *own = length_of(cuts) > 1 ? "several"
                      : length_of(cuts) ? json_object_get_string(json_object_array_get_idx(cuts, 0))
                                        : "";
    return strcmp(text_of(candidate, "basis"), "estimate") == 0 && strcmp(own, cut) == 0;
}

static void draw_estimates(figure *f, const char *cut, const char *name, const char *colour)
{
    size_t count = 0;
    for (size_t i = 0; i < length_of(f->candidates); i++) {
        json_object *each = json_object_array_get_idx(f->candidates, i);
        if (!is_on_curve(each, cut))
            continue;
        if (!count) {
            int y = draw_key(f, name);
            fprintf(f->out,
                    "<path fill='none' stroke='%s' stroke-width='2' stroke-linecap='round' "
                    "d='M%d %dh22",
                    colour, RIGHT - 26, y);
        }
        fprintf(f->out, "%c%.1f %.1fh0", count++ ? 'L' : 'M', x_of(f, size_of(f, each)),
                y_of(f, divergence_of(each)));
    }
    if (count)
        fputs("'/>\n", f->out);
}

static void draw_dot(const figure *f, double x, double y, const char *fill)
{
    fprintf(f->out, "<circle cx='%.1f' cy='%.1f' r='4.5' stroke='#222' fill='%s'/>\n", x, y, fill);
}

static void draw_dots(figure *f, const char *basis, const char *name, const char *fill)
{
    size_t count = 0;
    for (size_t i = 0; i < length_of(f->candidates); i++) {
        json_object *each = json_object_array_get_idx(f->candidates, i);
        if (strcmp(text_of(each, "basis"), basis) != 0)
            continue;
        if (!count++)
            draw_dot(f, RIGHT - 15, draw_key(f, name), fill);
        draw_dot(f, x_of(f, size_of(f, each)), y_of(f, divergence_of(each)), fill);
    }
}

void draw_candidates(FILE *out, json_object *report)
{
    static const char *const curves[][2] = {{"", "Quantised"},
                                            {"layers", "With fewer blocks"},
                                            {"ffn", "With narrower MLPs"},
                                            {"experts", "With fewer experts"},
                                            {"several", "With several cuts"}};
    double limit = (double)count_of(report, "max_bytes");
    figure f = {out, member(report, "candidates"), .unit = limit < 1e9 ? 1e6 : 1e9};
    fit_axes(&f, limit / f.unit);
    draw_title(out, text_of(report, "destination"));
    fprintf(out,
            "<text x='%d' y='44' fill='#555'>Curves are estimates before healing. The dashed line "
            "is the size that was asked for.</text>\n",
            LEFT);
    draw_ticks(&f);
    draw_frame(out, limit < 1e9 ? "Size, MB" : "Size, GB", "KL divergence from the original");
    fprintf(out, "<path d='M%.1f %dV%d' stroke='#777' stroke-dasharray='4'/>\n",
            x_of(&f, limit / f.unit), TOP, BOTTOM);
    for (size_t i = 0; i < COUNT(curves); i++)
        draw_estimates(&f, curves[i][0], curves[i][1], colour_of(i));
    draw_dots(&f, "trial", "Tried", "white");
    draw_dots(&f, "result", "The result", "#222");
}

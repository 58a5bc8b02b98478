/* A run of training as a figure: its loss against the steps, and each domain's validation loss
 * where that is of the same kind. A teacher's KL divergence is not. */
#include "plot.h"

#include <math.h>
#include <string.h>

enum { KEY_ROWS = 12 };

typedef struct {
    const char *name;
    json_object *report; /* with `steps` and a `curve`; or NULL */
} run;

typedef struct {
    FILE *out;
    run runs[2];          /* one after the other */
    json_object *domains; /* or NULL */
    double steps;
    double low, high;
} figure;

static double x_of(const figure *f, double step)
{
    return LEFT + (RIGHT - LEFT) * step / f->steps;
}

static double y_of(const figure *f, double loss)
{
    return BOTTOM - (BOTTOM - TOP) * (loss - f->low) / (f->high - f->low);
}

static json_object *losses_of(run r)
{
    return member(member(r.report, "curve"), "losses");
}

static double loss_at(run r, size_t point)
{
    return json_object_get_double(json_object_array_get_idx(losses_of(r), point));
}

static json_object *evaluations_of(const figure *f, size_t domain)
{
    return member(json_object_array_get_idx(f->domains, domain), "evaluations");
}

static void include(figure *f, double loss)
{
    f->low = fmin(f->low, loss);
    f->high = fmax(f->high, loss);
}

static void fit_axes(figure *f)
{
    f->low = INFINITY;
    f->high = 0;
    for (size_t r = 0; r < COUNT(f->runs); r++) {
        f->steps += (double)count_of(f->runs[r].report, "steps");
        for (size_t i = 0; i < length_of(losses_of(f->runs[r])); i++)
            include(f, loss_at(f->runs[r], i));
    }
    f->steps = fmax(f->steps, 1);
    f->low = fmin(f->low, f->high);
    for (size_t d = 0; d < length_of(f->domains); d++)
        for (size_t i = 0; i < length_of(evaluations_of(f, d)); i++)
            include(f, real_of(json_object_array_get_idx(evaluations_of(f, d), i), "loss"));
    double margin = fmax((f->high - f->low) / 20, fmax(f->high / 1000, 1e-6));
    f->low -= margin;
    f->high += margin;
}

static void draw_ticks(const figure *f)
{
    double spacing = tick_spacing(f->high - f->low), first = ceil(f->low / spacing);
    for (int i = 0; (first + i) * spacing <= f->high; i++)
        draw_y_tick(f->out, y_of(f, (first + i) * spacing), (first + i) * spacing);
    uint64_t stride = (uint64_t)fmax(1, round(tick_spacing(f->steps)));
    for (uint64_t step = 0; (double)step <= f->steps; step += stride)
        draw_x_tick(f->out, x_of(f, (double)step), count_text(step).text);
}

/* Leaves a path open for the series itself. Its round caps show a lone point. */
static void begin_series(const figure *f, size_t series, const char *name, const char *colour)
{
    int y = TOP + 12 + 16 * (int)series;
    if (series < KEY_ROWS) {
        fprintf(f->out, "<path d='M%d %dh22' stroke='%s' stroke-width='2'/>\n", RIGHT - 26, y - 4,
                colour);
        fprintf(f->out, "<text x='%d' y='%d' text-anchor='end'>", RIGHT - 32, y);
        put_name(f->out, name);
        fputs("</text>\n", f->out);
    }
    fprintf(f->out,
            "<path fill='none' stroke='%s' stroke-width='2' stroke-linecap='round' "
            "stroke-linejoin='round' d='",
            colour);
}

static void add_point(const figure *f, size_t index, double step, double loss)
{
    fprintf(f->out, "%c%.1f %.1f%s", index ? 'L' : 'M', x_of(f, step), y_of(f, loss),
            index ? "" : "h0");
}

/* Each point is a mean, and stands in the middle of its steps. */
static void draw_runs(const figure *f)
{
    double start = 0;
    size_t series = 0;
    for (const run *r = f->runs; r < f->runs + COUNT(f->runs); r++) {
        if (!r->report)
            continue;
        double steps = real_of(r->report, "steps"),
               each = real_of(member(r->report, "curve"), "steps_per_point");
        begin_series(f, series, r->name, f->domains ? "#aaa" : colour_of(series));
        for (size_t i = 0; i < length_of(losses_of(*r)); i++) {
            double first = (double)i * each;
            add_point(f, i, start + (first + fmin(first + each, steps)) / 2, loss_at(*r, i));
        }
        fputs("'/>\n", f->out);
        start += steps;
        series++;
    }
}

static void draw_domain(const figure *f, size_t domain)
{
    const char *name = text_of(json_object_array_get_idx(f->domains, domain), "name");
    begin_series(f, domain + 1, length_of(f->domains) > 1 ? name : "Validation", colour_of(domain));
    for (size_t i = 0; i < length_of(evaluations_of(f, domain)); i++) {
        json_object *each = json_object_array_get_idx(evaluations_of(f, domain), i);
        add_point(f, i, real_of(each, "step"), real_of(each, "loss"));
    }
    fputs("'/>\n", f->out);
}

static void draw_figure(figure *f, json_object *report, const char *loss)
{
    fit_axes(f);
    draw_title(f->out, text_of(report, "destination"));
    draw_ticks(f);
    draw_frame(f->out, "Step", loss);
    draw_runs(f);
    for (size_t domain = 0; domain < length_of(f->domains); domain++)
        draw_domain(f, domain);
}

void draw_curve(FILE *out, json_object *report)
{
    figure f = {out, {{"Training", report}}, .domains = member(report, "domains")};
    bool distils = member(report, "teacher");
    if (distils || !length_of(evaluations_of(&f, 0)))
        f.domains = NULL;
    draw_figure(&f, report, distils ? "KL divergence from the teacher" : "Cross-entropy");
    fprintf(out,
            "<text x='%d' y='44' fill='#555'>%s tokens in each step, at a peak rate of %g</text>\n",
            LEFT, count_text(count_of(report, "batch_tokens")).text,
            real_of(report, "learning_rate"));
}

void draw_curves_of_cut(FILE *out, json_object *report)
{
    bool is_published = strcmp(text_of(report, "method"), "shearing") == 0;
    figure f = {out, .runs = {{is_published ? "Masks (cross-entropy)" : "Masks",
                               member(report, "learning")},
                              {"Recovery", member(report, "recovery")}}};
    draw_figure(&f, report, is_published ? "Loss" : "KL divergence from the original");
}

/* The parts of a figure, and its file. */
#include "plot.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

/* Okabe and Ito's. */
const char *colour_of(size_t series)
{
    static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                          "#e69f00", "#56b4e9", "#000000"};
    return colours[series % COUNT(colours)];
}

/* Paths come from the user, and must not become markup. The report has made them UTF-8,
 * of which XML forbids the control characters, U+FFFE and U+FFFF. */
static void put_text(FILE *out, const char *text)
{
    for (; *text; text++) {
        if (strchr("<>&", *text)) {
            fprintf(out, "&#%d;", *text);
        } else if (strncmp(text, "\xEF\xBF", 2) == 0 && (unsigned char)text[2] >= 0xBE) {
            fputs("&#xFFFD;", out);
            text += 2;
        } else {
            fputc((unsigned char)*text < ' ' ? ' ' : *text, out);
        }
    }
}

void put_name(FILE *out, const char *path)
{
    char *copy = strdup(path);
    for (size_t end = copy ? strlen(copy) : 0; end > 1 && copy[end - 1] == '/'; end--)
        copy[end - 1] = '\0';
    const char *slash = copy ? strrchr(copy, '/') : NULL;
    put_text(out, slash ? slash + 1 : copy ? copy : path);
    free(copy);
}

void draw_title(FILE *out, const char *path)
{
    fprintf(out, "<text x='%d' y='24' font-size='15' font-weight='bold'>", LEFT);
    put_name(out, path);
    fputs("</text>\n", out);
}

void draw_x_tick(FILE *out, double x, const char *label)
{
    fprintf(out,
            "<path d='M%.1f %dv5' stroke='#222'/>\n<text x='%.1f' y='%d' "
            "text-anchor='middle'>%s</text>\n",
            x, BOTTOM, x, BOTTOM + 18, label);
}

void draw_y_tick(FILE *out, double y, double value)
{
    fprintf(out, "<path d='M%d %.1fh%d' stroke='#222'/>\n", LEFT, y, isnan(value) ? -3 : -5);
    if (!isnan(value))
        fprintf(out,
                "<path d='M%d %.1fH%d' stroke='#e4e4e4'/>\n<text x='%d' y='%.1f' "
                "text-anchor='end'>%g</text>\n",
                LEFT, y, RIGHT, LEFT - 8, y + 4, value);
}

size_t tick_step(size_t count)
{
    size_t step = 1;
    while (count > 20 * step)
        step *= 2;
    return step;
}

double tick_spacing(double range)
{
    enum { TICKS = 6 };
    double least = range / TICKS, power = pow(10, floor(log10(least)));
    return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

void draw_layer_ticks(FILE *out, size_t layers)
{
    for (size_t layer = 0; layer < layers; layer += tick_step(layers))
        draw_x_tick(out, LEFT + (RIGHT - LEFT) * ((double)layer + 0.5) / (double)layers,
                    count_text(layer).text);
}

void draw_frame(FILE *out, const char *x_title, const char *y_title)
{
    fprintf(out,
            "<path d='M%d %dV%dH%d' fill='none' stroke='#222'/>\n"
            "<text x='%d' y='%d' text-anchor='middle' font-size='13'>%s</text>\n"
            "<text transform='translate(18 %d) rotate(-90)' text-anchor='middle' font-size='13'>"
            "%s</text>\n",
            LEFT, TOP, BOTTOM, RIGHT, (LEFT + RIGHT) / 2, HEIGHT - 12, x_title, (TOP + BOTTOM) / 2,
            y_title);
}

static void draw(FILE *out, const command *c, json_object *report)
{
    int height = HEIGHT * (scored_experts(report) ? 1 + (int)COUNT(use_kinds) : 1);
    fprintf(out,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
            "font-family='Helvetica, Arial, sans-serif' font-size='12' fill='#222'>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n",
            WIDTH, height, WIDTH, height);
    c->draw(out, report);
    fputs("</svg>\n", out);
}

/* ---- The file ------------------------------------------------------------------------------- */

/* Writes beside the plot's path and, if there is a report to draw, renames. */
static bool publish(const command *c, const request *r, json_object *report)
{
    char *draft;
    if (asprintf(&draft, "%s.%ld.tmp", r->plot, (long)getpid()) < 0)
        return complain(r, "", "out of memory");
    FILE *out = fopen(draft, "wxe");
    if (out && report)
        draw(out, c, report);
    bool ok = out && !(ferror(out) | fclose(out)) && (!report || rename(draft, r->plot) == 0);
    int reason = errno;
    if (out && !(ok && report))
        unlink(draft);
    free(draft);
    return ok || complain(r, "", "cannot write the plot %s: %s", r->plot, strerror(reason));
}

bool check_plot(const command *c, const request *r)
{
    if (c->draw == draw_curves_of_cut && !r->calibration.recover && !r->shear.learn_masks)
        return complain(r, "add --recover, or leave --plot out",
                        "--plot draws the loss of training, and this cut does none");
    struct stat status;
    const char *dot = strrchr(r->plot, '.');
    if (!dot || strcasecmp(dot, ".svg") != 0 ||
        (stat(r->plot, &status) == 0 && !S_ISREG(status.st_mode)))
        return complain(r, "", "--plot needs the name of a file that ends in .svg, not '%s'",
                        r->plot);
    return publish(NULL, r, NULL);
}

bool write_plot(const command *c, const request *r, const char *report)
{
    json_object *parsed = json_tokener_parse(report);
    bool ok = parsed ? publish(c, r, parsed) : complain(r, "", "out of memory");
    json_object_put(parsed);
    return ok;
}

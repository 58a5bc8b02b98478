/* Putting text on a terminal: safe names, numbers, findings and the progress bar. */
#include "cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

enum { BAR_CELLS = 24 };

#define QUIET_SECONDS 0.2 /* work that ends sooner draws no bar */
#define REDRAW_SECONDS 0.1
#define LOG_SECONDS 10

short_text size_text(uint64_t bytes)
{
    short_text out;
    const char *unit = "kMGTPE";
    double size = (double)bytes / 1000;
    for (; size >= 999.5; unit++)
        size /= 1000;
    if (bytes < 1000)
        snprintf(out.text, sizeof out.text, "%" PRIu64 " B", bytes);
    else
        snprintf(out.text, sizeof out.text, "%.*f %cB",
                 size < 9.995   ? 2
                 : size < 99.95 ? 1
                                : 0,
                 size, *unit);
    return out;
}

short_text count_text(uint64_t count)
{
    short_text out = {""};
    if (count >= 1000)
        out = count_text(count / 1000);
    size_t length = strlen(out.text);
    snprintf(out.text + length, sizeof out.text - length, length ? ",%03u" : "%u",
             (unsigned)(count % 1000));
    return out;
}

/* C0, DEL, C1, and the characters that reorder text. */
static bool is_control(int32_t c)
{
    return c < 0x20 || (c >= 0x7F && c <= 0x9F) || (c >= 0x2028 && c <= 0x202E) ||
           (c >= 0x2066 && c <= 0x2069);
}

static int print_escaped(FILE *out, const char *text, const char *harmless)
{
    int width = 0;
    for (const uint8_t *s = (const uint8_t *)text; *s;) {
        int32_t c;
        ptrdiff_t size = utf8proc_iterate(s, -1, &c);
        bool is_safe = size > 0 && (!is_control(c) || strchr(harmless, *s));
        for (const uint8_t *end = s + (size > 0 ? size : 1); s < end; s++) {
            if (is_safe)
                fputc(*s, out);
            else
                width += fprintf(out, "\\x%02x", *s);
        }
        width += is_safe;
    }
    return width;
}

int print_safely(FILE *out, const char *text)
{
    return print_escaped(out, text, "");
}

void print_prose(FILE *out, const char *text)
{
    print_escaped(out, text, "\n\t");
}

static bool wants_colour(FILE *out)
{
    const char *term = getenv("TERM"), *no = getenv("NO_COLOR");
    return isatty(fileno(out)) && !(no && *no) && term && strcmp(term, "dumb") != 0;
}

void print_finding(FILE *out, const tsr_finding *finding)
{
    static const struct {
        const char *name, *colour;
    } severities[] = {[TSR_NOTE] = {"note", "36"},
                      [TSR_WARNING] = {"warning", "33"},
                      [TSR_ERROR] = {"error", "31"}};
    if (wants_colour(out))
        fprintf(out, "\033[1;%sm%s\033[0m", severities[finding->severity].colour,
                severities[finding->severity].name);
    else
        fputs(severities[finding->severity].name, out);
    fprintf(out, " [%s]: ", finding->code);
    if (*finding->path) {
        print_safely(out, finding->path);
        fputs(": ", out);
    }
    print_safely(out, finding->message);
    if (*finding->fix) {
        fputs("\n  fix: ", out);
        print_safely(out, finding->fix);
    }
    fputc('\n', out);
}

bool complain(const request *r, const char *fix, const char *format, ...)
{
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    print_finding(stderr, &(tsr_finding){TSR_ERROR, "usage", "", message, fix});

    char printable[4 * sizeof message];
    FILE *memory = r->json ? fmemopen(printable, sizeof printable, "w") : NULL;
    if (!memory)
        return false;
    print_safely(memory, message);
    fclose(memory);
    json_object *quoted = json_object_new_string(printable);
    const char *text = quoted ? json_object_to_json_string(quoted) : NULL;
    if (text)
        printf("{\"report_version\": 1, \"error\": %s, \"findings\": [{\"severity\": \"error\", "
               "\"code\": "
               "\"usage\", \"path\": \"\", \"message\": %s, \"fix\": \"%s\"}]}\n",
               text, text, fix);
    json_object_put(quoted);
    return false;
}

void clear_bar(progress_bar *bar)
{
    if (bar->drawn) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
    bar->drawn = false;
}

void on_finding(void *user, const tsr_finding *finding)
{
    progress_bar *bar = user;
    if (bar->quiet && finding->severity == TSR_NOTE)
        return;
    clear_bar(bar);
    print_finding(stderr, finding);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* A task that resumes does not begin at 0, and its rate is of this run's work alone. */
static void follow_task(progress_bar *bar, const char *task, uint64_t done, double time)
{
    char name[sizeof bar->task];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(task, ","), task);
    if (done == 0 || done < bar->last || strcmp(name, bar->task) != 0) {
        memcpy(bar->task, name, sizeof name);
        bar->started = time;
        bar->first = done;
    }
    bar->last = done;
}

static short_text time_text(double seconds)
{
    short_text out;
    unsigned long whole = (unsigned long)(seconds < 1e9 ? seconds + 0.5 : 1e9);
    if (whole < 3600)
        snprintf(out.text, sizeof out.text, "%lu:%02lu", whole / 60, whole % 60);
    else
        snprintf(out.text, sizeof out.text, "%lu:%02lu:%02lu", whole / 3600, whole / 60 % 60,
                 whole % 60);
    return out;
}

/* The bar gives way to a long task's words, since a line that wraps cannot be drawn over. */
static void draw_cells(const char *task, double share)
{
    char cells[BAR_CELLS + 1] = "";
    size_t count = strlen(task) > BAR_CELLS ? BAR_CELLS / 4 : BAR_CELLS;
    memset(cells, '-', count);
    memset(cells, '#', (size_t)(share * (double)count));
    fprintf(stderr, " [%s]", cells);
}

void on_progress(void *user, const char *task, uint64_t done, uint64_t total)
{
    progress_bar *bar = user;
    double time = now();
    follow_task(bar, task, done, time);
    bool is_due = time - bar->last_drawn >= (bar->is_log ? LOG_SECONDS : REDRAW_SECONDS) ||
                  (bar->is_log && done == total);
    if (!is_due || time - bar->started < QUIET_SECONDS || done == bar->first || done > total)
        return;
    bar->last_drawn = time;
    bar->drawn = !bar->is_log;

    double share = (double)done / (double)total,
           rate = (double)(done - bar->first) / (time - bar->started);
    bool tokens = strncmp(task, TSR_TASK_RUNNING, strlen(TSR_TASK_RUNNING)) == 0;
    short_text (*amount)(uint64_t) = tokens ? count_text : size_text;
    fprintf(stderr, "%s%s", bar->is_log ? "" : "\r", task);
    if (!bar->is_log)
        draw_cells(task, share);
    fprintf(stderr, " %3.0f%% of %s%s  %s/s  %s left%s", 100 * share, amount(total).text,
            tokens ? " tokens" : "", amount((uint64_t)rate).text,
            time_text((double)(total - done) / rate).text, bar->is_log ? "\n" : "\033[K");
    fflush(stderr);
}

/* What eval found, for people. */
#include "cli.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static void show_text(json_object *report)
{
    printf("perplexity       %.4f", real_of(report, "perplexity"));
    if (member(report, "base_perplexity"))
        printf(" (base: %.4f)\nKL divergence    %.4g\ntop-1 agreement  %.2f%%\n"
               "acceptance rate  %.2f%%",
               real_of(report, "base_perplexity"), real_of(report, "kl_divergence"),
               100 * real_of(report, "top1_agreement"), 100 * real_of(report, "acceptance_rate"));
    printf("\nwindows          %s of %" PRIu64 " tokens, at %s tokens/s\n",
           count_text(count_of(report, "windows")).text, count_of(report, "seq_len"),
           count_text((uint64_t)real_of(report, "tokens_per_second")).text);
}

/* `suffix` is "" or "_norm". */
static double figure(json_object *task, const char *name, const char *suffix)
{
    char key[32];
    snprintf(key, sizeof key, "%s%s", name, suffix);
    return real_of(task, key);
}

static void show_error(double error)
{
    if (isnan(error))
        printf("%9s", "");
    else
        printf(" +/-%5.2f", 100 * error);
}

static void show_accuracy(json_object *task, const char *suffix)
{
    double ours = figure(task, "acc", suffix), theirs = figure(task, "base_acc", suffix);
    printf("  acc%-7s  %6.2f%%", suffix, 100 * ours);
    show_error(figure(task, "stderr", suffix));
    if (!isnan(theirs)) {
        printf("  %6.2f%%  %+7.2f", 100 * theirs, 100 * (ours - theirs));
        show_error(figure(task, "difference_stderr", suffix));
        printf("  %8.0f  %8.0f", figure(task, "flips_to_wrong", suffix),
               figure(task, "flips_to_correct", suffix));
    }
    putchar('\n');
}

static void show_task(const char *name, json_object *task, int width)
{
    int used = print_safely(stdout, name);
    printf("%*s  %6s", width - used, "", count_text(count_of(task, "items")).text);
    show_accuracy(task, "");
    if (member(task, "acc_norm")) {
        printf("%*s  %6s", width, "", "");
        show_accuracy(task, "_norm");
    }
    if (!member(task, "perplexity"))
        return;
    printf("%*s  %6s  perplexity  %7.5g", width, "", "", real_of(task, "perplexity"));
    if (member(task, "base_perplexity"))
        printf("%9s  %7.5g", "", real_of(task, "base_perplexity"));
    putchar('\n');
}

void show_tasks(json_object *tasks)
{
    size_t width = strlen("task");
    bool has_base = false;
    json_object_iter task;
    json_object_object_foreachC(tasks, task)
    {
        width = strlen(task.key) > width ? strlen(task.key) : width;
        has_base = member(task.val, "base_acc");
    }
    printf("%-*s   items  metric        model", (int)width, "task");
    if (has_base)
        printf("%18s%9s%19s%10s", "base", "change", "to wrong", "to right");
    putchar('\n');
    json_object_object_foreachC(tasks, task)
    {
        show_task(task.key, task.val, (int)width);
    }
}

void show_eval(json_object *report)
{
    json_object *tasks = member(report, "tasks");
    if (member(report, "perplexity"))
        show_text(report);
    if (member(report, "perplexity") && tasks)
        putchar('\n');
    if (tasks)
        show_tasks(tasks);
}

/* The process: arguments in, one job, an exit code out. */
#include "cli.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "ranks.h"

enum { REPORT_DEPTH = 128, ECHO_MS = 1000 };

static _Atomic(tsr_context *) running;

/* The first signal asks the job to stop and tidy up; a later one ends the process at once. One that
 * follows within a second is an echo: `timeout` signals both the child and its group. */
static void stop(int signal_number)
{
    static atomic_llong first_ms;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long long now_ms = now.tv_sec * 1000LL + now.tv_nsec / 1000000, earlier_ms = 0;
    if (!atomic_compare_exchange_strong(&first_ms, &earlier_ms, now_ms) &&
        now_ms - earlier_ms > ECHO_MS) {
        signal(signal_number, SIG_DFL);
        raise(signal_number);
    }
    tsr_context *context = running;
    if (context)
        tsr_context_cancel(context);
}

static void prepare_process(void)
{
    struct sigaction old, action = {.sa_handler = stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (sigaction(SIGHUP, NULL, &old) == 0 && old.sa_handler != SIG_IGN) /* not under nohup */
        sigaction(SIGHUP, &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* a write past `ulimit -f` then fails like any other */
    signal(SIGPIPE, SIG_IGN);

    /* Every shard stays open, and a training run can have thousands. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static bool show(const command *c, const char *text)
{
    json_tokener *tokener = json_tokener_new_ex(REPORT_DEPTH);
    json_object *report = tokener ? json_tokener_parse_ex(tokener, text, -1) : NULL;
    bool parsed = report && json_tokener_get_error(tokener) == json_tokener_success;
    if (parsed)
        c->show(report);
    json_object_put(report);
    if (tokener)
        json_tokener_free(tokener);
    return parsed;
}

static tsr_status out_of_memory(void)
{
    print_finding(stderr, &(tsr_finding){TSR_ERROR, "out-of-memory", "", "out of memory", ""});
    return TSR_FAILED;
}

/* For a failure before the job, which other ranks would wait for in vain. */
static tsr_status cannot_start(void)
{
    out_of_memory();
    mpi_abort();
    return TSR_FAILED;
}

static tsr_status run_with_progress(tsr_context *context, const command *c, const request *r)
{
    progress_bar bar = {.quiet = r->quiet, .is_log = !isatty(STDERR_FILENO)};
    if (!c->shows_findings)
        tsr_context_on_finding(context, on_finding, &bar);
    if (r->progress || !(r->quiet || bar.is_log))
        tsr_context_on_progress(context, on_progress, &bar);

    warn_of_repeats(context, r);
    tsr_status status = c->run(context, r);
    clear_bar(&bar);
    for (size_t i = 0; c->shows_findings && status == TSR_FAILED && tsr_context_finding(context, i);
         i++)
        on_finding(&bar, tsr_context_finding(context, i));
    if (status == TSR_OK && r->plot && !r->write.dry_run &&
        !write_plot(c, r, tsr_context_report(context)))
        return TSR_FAILED;
    if (r->json)
        fputs(tsr_context_report(context), stdout);
    else if (status != TSR_FAILED && !show(c, tsr_context_report(context)))
        return out_of_memory();
    return status;
}

static tsr_status run(const tsr_team *team, const command *c, const request *r)
{
    tsr_context *context = tsr_context_new();
    if (!context || (team && tsr_context_set_team(context, team) != TSR_OK)) {
        tsr_context_free(context);
        return cannot_start();
    }
    tsr_context_set_threads(context, (int)r->threads);
    running = context;
    prepare_process();
    tsr_status status = leads(team) ? run_with_progress(context, c, r) : c->run(context, r);
    running = NULL;
    tsr_context_free(context);
    return status;
}

static const command *command_named(const char *name)
{
    const command *c;
    for (size_t i = 0; (c = command_at(i)); i++)
        if (strcmp(c->name, name) == 0 ||
            (c->other_spelling && strcmp(c->other_spelling, name) == 0))
            return c;
    return NULL;
}

/* Deals with help and mistakes. Anything else is a job, and sets *job. */
static tsr_status read_command_line(int argc, char **argv, request *r, const command **job)
{
    const char *first = argc > 1 ? argv[1] : "";
    if (strcmp(first, "--version") == 0 || strcmp(first, "-V") == 0) {
        printf("tonsor %s (%s kernels)\n", tsr_version(), tsr_kernel_name());
        return TSR_OK;
    }
    bool wants_help =
        strcmp(first, "--help") == 0 || strcmp(first, "-h") == 0 || strcmp(first, "help") == 0;
    const command *c = command_named(wants_help && argc > 2 ? argv[2] : first);
    if (!c && (wants_help || argc == 1)) {
        show_overview(wants_help ? stdout : stderr);
        return wants_help ? TSR_OK : TSR_FAILED;
    }
    if (!c)
        complain(r, "see `tonsor --help`", "there is no command '%s'", first);
    if (!c || (!wants_help && !parse_arguments(c, argc - 1, argv + 1, r)))
        return TSR_FAILED;
    if (wants_help || r->help)
        show_help(c);
    else
        *job = c;
    return TSR_OK;
}

static tsr_status lead(const tsr_team *team, int argc, char **argv, request *r)
{
    const command *c = NULL;
    size_t odd = rank_with_other_arguments(team, argv);
    if (odd)
        complain(r, "give all ranks the same, or run tonsor for separate jobs",
                 "rank %zu and rank 0 have different arguments", odd);
    tsr_status status = odd ? TSR_FAILED : read_command_line(argc, argv, r, &c);
    if (c && !c->is_about_tonsor)
        warn_of_launcher(team);
    bool ready = c && (!r->plot || check_plot(c, r));
    broadcast_from_leader(team, ready);
    if (!c)
        return status;
    return ready ? run(team, c, r) : TSR_FAILED;
}

static tsr_status follow(const tsr_team *team, int argc, char **argv, request *r)
{
    const command *c = NULL;
    rank_with_other_arguments(team, argv);
    if (!broadcast_from_leader(team, false))
        return TSR_OK;
    read_command_line(argc, argv, r, &c);
    if (!c) /* This is not the leader's release, and has said what it lacks. */
        mpi_abort();
    return c ? run(team, c, r) : TSR_FAILED;
}

static bool allocate_lists(request *r, size_t room)
{
    const char ***lists[] = {&r->settings, &r->include, &r->exclude,    &r->updates,
                             &r->data,     &r->tasks,   &r->shot_files, &r->reference_losses};
    r->settings = calloc(COUNT(lists) * room, sizeof *r->settings);
    r->sources = calloc(room, sizeof *r->sources);
    r->source_list = calloc(room, sizeof(void *));
    r->repeats = calloc(room, sizeof *r->repeats);
    if (!r->settings || !r->sources || !r->source_list || !r->repeats)
        return false;
    for (size_t i = 1; i < COUNT(lists); i++)
        *lists[i] = r->settings + i * room;
    r->read.settings = r->settings;
    r->prune.include = r->include;
    r->prune.exclude = r->exclude;
    r->engine.sources = r->source_list;
    r->eval.tasks = r->shrink.tasks = r->tasks;
    r->eval.shot_files = r->shrink.shot_files = r->shot_files;
    r->train.reference_losses = r->shear.reference_losses = r->reference_losses;
    return true;
}

static void free_request(request *r)
{
    free(r->settings);
    free(r->sources);
    free(r->source_list);
    free(r->repeats);
    free(r->blocks);
    free(r->attn);
    free(r->mlp);
}

int main(int argc, char **argv)
{
    request r = {.read = {.size = sizeof r.read},
                 .write = {.size = sizeof r.write},
                 .inspect = {.size = sizeof r.inspect},
                 .doctor = {.size = sizeof r.doctor},
                 .diff = {.size = sizeof r.diff, .engine = &r.engine},
                 .engine = {.size = sizeof r.engine},
                 .eval = {.size = sizeof r.eval},
                 .generate = {.size = sizeof r.generate},
                 .calibration = {.size = sizeof r.calibration, .engine = &r.engine},
                 .drop = {.size = sizeof r.drop, .calibration = &r.calibration},
                 .prune = {.size = sizeof r.prune, .calibration = &r.calibration},
                 .shear = {.size = sizeof r.shear, .calibration = &r.calibration},
                 .quantize = {.size = sizeof r.quantize, .calibration = &r.calibration},
                 .shrink = {.size = sizeof r.shrink, .calibration = &r.calibration},
                 .train = {.size = sizeof r.train, .engine = &r.engine},
                 .devices = {.size = sizeof r.devices}};
    /* Found early, so that even a usage error is JSON. */
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        r.json |= strcmp(argv[i], "--json") == 0;
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);

    const tsr_team *team = mpi_start();
    tsr_status status = allocate_lists(&r, (size_t)argc + 1)
                            ? (leads(team) ? lead : follow)(team, argc, argv, &r)
                            : cannot_start();
    free_request(&r);
    if ((fflush(stdout) != 0 || ferror(stdout)) && errno != EPIPE) {
        print_finding(stderr, &(tsr_finding){TSR_ERROR, "io", "stdout", strerror(errno), ""});
        status = TSR_FAILED;
    }
    /* A launcher may kill all ranks as soon as one ends, so none does until all is printed. */
    int code = broadcast_from_leader(team, (int)status);
    mpi_finish();
    return code;
}

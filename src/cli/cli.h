/* The tonsor command. It uses nothing but the public header, and prints what the report says. */
#ifndef TSR_CLI_CLI_H
#define TSR_CLI_CLI_H

#include <json-c/json.h>
#include <stdio.h>

#include "tonsor/tonsor.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum { MAX_OPERANDS = 2 };

/* An option, or a key of --set, that was given again with another value. */
typedef struct {
    const char *option, *ignored, *taken;
} repeat;

/* Everything that the command line can say. The option table fills it in by offset. */
typedef struct {
    const char *operands[MAX_OPERANDS];
    bool json, quiet, progress, help;
    int64_t threads;
    char *blocks, *attn, *mlp; /* all that were given, joined */

    /* Each of these has room for every argument, and ends in zeros. */
    const char **settings, **include, **exclude, **updates, **data, **tasks, **shot_files,
        **reference_losses;
    tsr_data_source *sources;
    const tsr_data_source **source_list;
    repeat *repeats;

    const char *plot;
    tsr_read_options read;
    tsr_write_options write;
    tsr_inspect_options inspect;
    tsr_doctor_options doctor;
    tsr_diff_options diff;
    tsr_engine_options engine;
    tsr_eval_options eval;
    tsr_generate_options generate;
    tsr_calibration_options calibration;
    tsr_drop_options drop;
    tsr_prune_options prune;
    tsr_shear_options shear;
    tsr_quantize_options quantize;
    tsr_shrink_options shrink;
    tsr_train_options train;
    tsr_devices_options devices;
} request;

/* Options come in groups, and a command names the groups that it takes. */
typedef enum {
    FOR_INSPECT = 1 << 0,
    FOR_DIFF = 1 << 1,
    FOR_PATCH = 1 << 2,
    FOR_DOCTOR = 1 << 3,
    FOR_DROP = 1 << 4,
    FOR_SHEAR = 1 << 5,
    FOR_EVAL = 1 << 6,
    FOR_GENERATE = 1 << 7,
    FOR_SCORE = 1 << 8,
    FOR_PRUNE = 1 << 9,
    FOR_QUANTIZE = 1 << 10,
    FOR_DEVICES = 1 << 11,
    FOR_HEALERS = 1 << 12,
    FOR_WINDOWS = 1 << 13, /* of tokens */
    FOR_ENGINE = 1 << 14,
    FOR_WRITERS = 1 << 15,
    FOR_READERS = 1 << 16,
    FOR_ALL = 1 << 17,  /* that run a job of the library */
    FOR_HELP = 1 << 18, /* and the rest too */
    FOR_TRAIN = 1 << 19,
    FOR_CONVERT = 1 << 20,
    FOR_SHRINK = 1 << 21,
    FOR_CUTS = 1 << 22, /* that the user has chosen */
} option_group;

typedef struct {
    const char *name, *other_spelling; /* the second may be NULL */
    const char *operands[MAX_OPERANDS];
    const char *summary, *description, *examples;
    const char *choices; /* the words that its operands may be; NULL if they are paths */
    unsigned groups;     /* besides those that groups_of adds */
    tsr_status (*run)(tsr_context *context, const request *r);
    void (*show)(json_object *report);
    void (*draw)(FILE *out, json_object *report); /* the inside of its --plot */
    bool shows_findings;  /* they are its result, so they are not also printed as messages */
    bool is_about_tonsor; /* it reads no model, and prints text that is made from these tables */
} command;

/* ---- commands.c ----------------------------------------------------------------------------- */

/* NULL past the last. */
const command *command_at(size_t index);
unsigned groups_of(const command *c);
bool reads_a_model(const command *c);

/* ---- options.c ------------------------------------------------------------------------------ */

/* A PATH, FOLDER or CHOICE is TEXT that a shell can complete. */
typedef enum {
    FLAG,
    TEXT,
    PATH,
    FOLDER,
    CHOICE,
    POSITIVE,
    NATURAL,
    SIZE,
    SIZE_OR_SHARE, /* into tsr_shrink_options */
    REAL,
    LIST,   /* this and the rest accumulate */
    PATHS,  /* a LIST that a shell can complete */
    LAYERS, /* joined with semicolons */
} option_kind;

typedef struct {
    option_group group;
    const char *name, *value; /* `value` names the argument in the help */
    option_kind kind;
    size_t offset; /* in a request */
    const char *help;
} option_row;

/* The command's own options first, or everyone's if `c` is NULL. NULL past the last. */
const option_row *option_at(const command *c, size_t index);

/* The words of a CHOICE, with spaces between. NULL for any other kind. */
const char *choices_of(const option_row *option);

/* argv[0] is the command's name. Reports what is wrong through complain. */
bool parse_arguments(const command *c, int argc, char **argv, request *r);

/* Has the next job say which values were overridden by later ones. */
void warn_of_repeats(tsr_context *context, const request *r);

/* ---- help.c --------------------------------------------------------------------------------- */

void show_overview(FILE *out);
void show_help(const command *c);

/* Of an option that several commands share, such as "Writing". NULL for a command's own. */
const char *heading_of(const option_row *option);

/* ---- manpage.c and completions.c ------------------------------------------------------------ */

void print_manpage(void);

/* For the shell that is the operand. Reports what is wrong through complain. */
bool print_completions(const request *r);

/* ---- show.c: reports as text ---------------------------------------------------------------- */

void show_inspect(json_object *report);
void show_doctor(json_object *report); /* show_doctor.c */
void show_written(json_object *report);
void show_diff(json_object *report);
void show_drop(json_object *report); /* show_cut.c */
void show_prune(json_object *report);
void show_shear(json_object *report);
void show_quantize(json_object *report);
void show_shrink(json_object *report);
void show_replies(json_object *report);
void show_train(json_object *report);   /* show_train.c */
void show_devices(json_object *report); /* show_devices.c */

json_object *member(json_object *object, const char *key);
const char *text_of(json_object *object, const char *key); /* "" if there is none */
uint64_t count_of(json_object *object, const char *key);
double real_of(json_object *object, const char *key); /* NaN if there is none */
size_t length_of(json_object *array);

/* ---- show_patch.c --------------------------------------------------------------------------- */

void show_patch(json_object *report);
void show_sparsity(json_object *report);
void show_saved_update(json_object *update);

/* ---- show_score.c and the plots ------------------------------------------------------------- */

typedef struct {
    const char *key, *title;
} score_kind;

extern const score_kind score_kinds[3];

/* 1 - similarity; NaN for what is dropped. */
double importance_of(json_object *report, size_t kind, size_t layer);
size_t scored_layers(json_object *report);

/* The experts' use: a list of figures for each layer. A model without experts has 0 of them. */
extern const score_kind use_kinds[2];
json_object *expert_lists(json_object *report, size_t kind);
size_t scored_experts(json_object *report);
double highest_of(json_object *list);

/* From 1 up to `levels` for the highest; 0 for a figure that is 0. */
int level_of(json_object *list, size_t index, double highest, int levels);

void show_score(json_object *report);

void draw_scores(FILE *out, json_object *report);
void draw_curve(FILE *out, json_object *report);
void draw_curves_of_cut(FILE *out, json_object *report);
void draw_candidates(FILE *out, json_object *report);

/* Both report what is wrong through complain. */
bool check_plot(const command *c, const request *r);
bool write_plot(const command *c, const request *r, const char *report);

/* ---- show_run.c ----------------------------------------------------------------------------- */

void show_eval(json_object *report);
void show_tasks(json_object *tasks);
void show_logits(json_object *report);

/* Prints the prompt that `user` points to, the first time, and then each piece of text. */
void stream_text(void *user, const char *text);
void show_generated(json_object *report);

/* ---- terminal.c ----------------------------------------------------------------------------- */

typedef struct {
    char text[32];
} short_text;

short_text size_text(uint64_t bytes);  /* "2.20 GB" */
short_text count_text(uint64_t count); /* "1,100,048,384" */

/* Prints text that came from a file, with its control characters and any bytes that are not UTF-8
 * escaped. Returns its width. */
int print_safely(FILE *out, const char *text);
void print_prose(FILE *out, const char *text); /* the same, but for line breaks and tabs */
void print_finding(FILE *out, const tsr_finding *finding);

/* A usage error: on stderr and, for --json, as the report. Returns false. */
bool complain(const request *r, const char *fix, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The bar on stderr, which findings are printed above. */
typedef struct {
    bool quiet, drawn;
    bool is_log; /* not a terminal, so it gets a whole line now and then */
    double started, last_drawn;
    char task[64];        /* up to any comma */
    uint64_t first, last; /* done, when the task was first seen and when it was last */
} progress_bar;

tsr_progress_fn on_progress;
tsr_finding_fn on_finding;
void clear_bar(progress_bar *bar);

#endif

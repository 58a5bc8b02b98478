/* The course of every cut that runs the model: drop, prune, shear, quantize and shrink. In order:
 *
 *     take          the options, and all that can be checked without the model
 *     fetch, open   the model; one on the hub is first checked by its headers
 *     preflight     saving a model of the right shape; this claims the destination
 *     begin         the forecast, the kept work and the windows; a dry run ends here
 *     preflight     again, once the job has chosen what to cut
 *     make          the cut, perhaps healed and recovered, and evaluated on the held-out windows
 *     save          the model, with a record of all this
 *     end           the work goes, or after a failure is kept for the next run */
#ifndef TSR_JOB_COMPRESS_JOB_H
#define TSR_JOB_COMPRESS_JOB_H

#include "compress/recover.h"
#include "compress/setup.h"
#include "compress/width/learn_masks.h"
#include "container/gguf/imatrix.h"
#include "job/eval_tasks.h"
#include "layout/save.h"

typedef struct {
    const char *name;        /* of the command */
    const char *type_option; /* its spelling of --dtype, if it has one of its own */
    bool takes_any_imatrix;  /* with any type, though a save can round only GGUF's blocks by one */
    bool only_trains;        /* and so neither calibrates, heals nor cuts */
    const char *source, *destination;
    tsr_read_options read;
    tsr_write_options write;
    const tsr_write_options *asked; /* for the command, if the job changes `write`; or NULL */
    uint64_t most_bytes;            /* that the output may have; or 0 */
    tsr_task_job *tasks;            /* to score the result on; or NULL */
    tsr_calibration_options options;
    tsr_calibration_setup setup;
    const tsr_layout *layout;  /* the output's */
    tsr_model *model;          /* the original, in the types that the cut works in */
    const char *choices_path;  /* a file that says what to cut, or NULL */
    bool heals;                /* the job's default, until it is opened */
    tsr_table sparse;          /* the original's matrices that are so, if they were looked for */
    const char *zeros_pattern; /* of those, or NULL */
    tsr_text_request training; /* the domains are then in setup.splits, once it has begun */
    tsr_compress_spec spec;
    tsr_recovery recovery;
    tsr_mask_learning *learning; /* or NULL; making the cut may then change the spec */
    tsr_dims output_dims;        /* by the last preflight */
    bool may_guard_cheaply;      /* as in tsr_candidates */
    tsr_strings command;         /* words that would make this cut again */
    tsr_json *result;            /* what goes into both the report and the record */
    double judging_seconds;
    tsr_history history; /* of the recovery, with the tokens and seconds of any masks added */
    bool has_diverged;   /* so the cut is of the masks' last checkpoint, and the history theirs */

    /* A cut that replaces no weight leaves any casting and rounding to the save. It is judged by
     * what that makes of the model of its last preflight. */
    bool replaces_weights;
    tsr_saved foreseen;

    /* For an output that is quantised. */
    const tsr_quantizer
        *quantizer;           /* the job's or, once it is opened, the one that suits the cut */
    const char *imatrix_path; /* or NULL */
    tsr_type_plan types;      /* by the output's names; a job may change it after a preflight */
    double bits; /* for each of the original's weights, if the job plans the types itself; or 0 */

    tsr_saving output, update; /* the second has a stage only if the changed tensors are wanted */
    tsr_stage *work_stage;
    const char *work_folder; /* this rank's */
    bool scratch_is_beside;  /* the output, since the user named no folder */
    uint64_t spare_bytes;    /* there */
} tsr_compress_job;

bool tsr_compress_job_take(tsr_scope *sc, tsr_compress_job *c, const tsr_read_options *read,
                           const tsr_write_options *write, const tsr_calibration_options *options);

/* Whatever a job can tell from a model's headers and its own options. */
typedef bool tsr_header_check_fn(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model,
                                 const void *options);

/* A copy of the job for such a check, with that model. Planning with it reads no file. */
tsr_compress_job tsr_compress_job_for_headers(tsr_scope *sc, const tsr_compress_job *c,
                                              const tsr_model *model);

/* Sets c->model. Weights are not downloaded for one that fails the check. */
bool tsr_compress_job_fetch(tsr_scope *sc, tsr_compress_job *c, tsr_header_check_fn *check,
                            const void *options);

/* Readies c->model to be run and, if `changes_weights` or if it is healed or recovered, to have its
 * weights replaced. */
bool tsr_compress_job_open(tsr_scope *sc, tsr_compress_job *c, bool changes_weights);

/* Sets c->sparse. A cut that then cannot keep their zeros is warned of. */
bool tsr_compress_job_find_zeros(tsr_scope *sc, tsr_compress_job *c);

/* What a whole number, a percentage or a fraction below 1 comes to, of so many that are present.
 * False if it is none of them. */
bool tsr_parse_count(const char *text, size_t present, uint64_t *count);

/* Adds an option to the command, unless its value is NULL or 0. A flag's is "". */
void tsr_compress_job_note(tsr_scope *sc, tsr_compress_job *c, const char *option,
                           const char *value);
void tsr_compress_job_note_count(tsr_scope *sc, tsr_compress_job *c, const char *option,
                                 uint64_t value);

/* Before the first preflight, for a job that also writes the changed tensors to a file. */
bool tsr_compress_job_preflight_update(tsr_scope *sc, tsr_compress_job *c, tsr_model *shape_only,
                                       const char *path);

/* Uses the shape-only model up, which must have the result's values too unless weights are to be
 * replaced. In a dry run, the report gets its plan. */
bool tsr_compress_job_preflight(tsr_scope *sc, tsr_compress_job *c, tsr_model *shape_only,
                                tsr_json *report);

/* `choosing` is the workload of all that the job does between this and the next call. */
bool tsr_compress_job_begin(tsr_scope *sc, tsr_compress_job *c, tsr_workload choosing,
                            tsr_json *report);

/* As tsr_compress, and healed if that was asked for, can be done, and gives the better model. */
tsr_model *tsr_compress_job_make(tsr_scope *sc, tsr_compress_job *c);

/* `update` is NULL unless one had its preflight. Both are written before either is published. */
bool tsr_compress_job_save(tsr_scope *sc, tsr_compress_job *c, tsr_model *model, tsr_model *update,
                           tsr_json *report);

/* ---- Quantising (compress_types.c) ---------------------------------------------------------- */

/* Whether it is a --dtype with codes. It may be NULL. */
bool tsr_is_quantized_type(const char *type);

/* Sets c->quantizer, unless the job has, or the cut is to leave any quantising to the save.
 * Fails if that would round weights after they have been judged. */
bool tsr_compress_job_choose_quantizer(tsr_scope *sc, tsr_compress_job *c, bool changes_weights);

/* Puts zeros in the place of the matrices that the cut will make a scheme's integers. Otherwise a
 * trial save would warn that it rounds them without data. */
bool tsr_compress_job_blank_integers(tsr_scope *sc, const tsr_compress_job *c,
                                     tsr_model *shape_only);

/* Sets c->types to those in which the model would be saved. */
bool tsr_compress_job_plan_types(tsr_scope *sc, tsr_compress_job *c, const tsr_model *shape_only);

/* Gives c->types the importances of an imatrix that is that model's. */
void tsr_compress_job_use_imatrix(tsr_scope *sc, tsr_compress_job *c, const tsr_imatrix *imatrix,
                                  const tsr_model *model);

/* Once the cut is chosen: puts the types in c->spec. */
void tsr_compress_job_settle_types(tsr_scope *sc, tsr_compress_job *c);

/* Once the result has its shape: tells loaders of codes that a save would take for the source's,
 * and so would leave undescribed. */
void tsr_compress_job_write_config(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model);

/* Puts a size of the result's weights in c->result and, if they are quantised, their bits. */
void tsr_compress_job_describe_size(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model,
                                    uint64_t bytes);

/* Puts the types, and the size that they give a model of the output's shape, in c->result. */
void tsr_compress_job_describe_types(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model);

/* ---- After a step of training that failed (compress_last_good.c) ---------------------------- */

/* Fails. If any step is kept, it first writes the model beside the destination. */
bool tsr_compress_job_keep_last_good(tsr_scope *sc, tsr_compress_job *c, tsr_model *model,
                                     const tsr_history *h, double rate, tsr_json *report);

/* ---- On disk (compress_disk.c) -------------------------------------------------------------- */

/* Holds the destinations of the preflight, and a place for the work, until the scope ends. */
bool tsr_compress_job_claim(tsr_scope *sc, tsr_compress_job *c);

/* `weight_bytes` are those of one copy of the model. */
bool tsr_compress_job_check_space(tsr_scope *sc, tsr_compress_job *c, uint64_t weight_bytes);

/* Once the command is noted and the text is read or planned. */
bool tsr_compress_job_open_work(tsr_scope *sc, tsr_compress_job *c);

tsr_status tsr_compress_job_end(tsr_scope *sc, tsr_compress_job *c, bool ok);

#endif

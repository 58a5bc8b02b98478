/* The course of every cut that runs the model: drop, prune and shear. In order:
 *
 *     take, open    the options and the model
 *     rehearse      saving a model of the right shape, so that a bad destination fails at once
 *     begin         the forecast and the windows; a dry run ends here
 *     rehearse      again, once the job has chosen what to cut
 *     make          the cut, healed or not, and judged on the held-out windows
 *     save          the model, with a record of all this */
#ifndef TSR_JOB_CUTTING_H
#define TSR_JOB_CUTTING_H

#include "job/study.h"

#define TSR_CUT_RECORD "tonsor-cut.json"

typedef struct {
    const char *source, *destination;
    tsr_read_options read;
    tsr_write_options write;
    tsr_calibration_options options;
    tsr_study study;
    tsr_model *model;       /* the original */
    bool heals;             /* the job's default, until it is opened */
    bool scratch_is_beside; /* the output, since the user named no folder */
    tsr_cut cut;
    tsr_strings command; /* words that would make this cut again */
    tsr_json *result;    /* what goes into both the report and the record */
    double judging_seconds;
} tsr_cutting;

bool tsr_cutting_take(tsr_scope *sc, tsr_cutting *c, const tsr_read_options *read,
                      const tsr_write_options *write, const tsr_calibration_options *options);

/* Readies c->model, which the job has opened, to be run and, if `changes_weights` or if it is
 * healed, to have its weights replaced. */
bool tsr_cutting_open(tsr_scope *sc, tsr_cutting *c, const char *command, bool changes_weights);

/* Adds an option to the command, unless its value is NULL or 0. A flag's is "". */
void tsr_cutting_note(tsr_scope *sc, tsr_cutting *c, const char *option, const char *value);
void tsr_cutting_note_count(tsr_scope *sc, tsr_cutting *c, const char *option, uint64_t value);

/* Uses the sketch up. In a dry run, the report gets its plan. */
bool tsr_cutting_rehearse(tsr_scope *sc, tsr_cutting *c, tsr_model *sketch, tsr_json *report);

/* `choosing` is the effort of all that the job does between this and the next call. */
bool tsr_cutting_begin(tsr_scope *sc, tsr_cutting *c, tsr_effort choosing, tsr_json *report);

/* As tsr_cut_make, and healed if that was asked for, can be done, and gives the better model. */
tsr_model *tsr_cutting_make(tsr_scope *sc, tsr_cutting *c);

bool tsr_cutting_save(tsr_scope *sc, tsr_cutting *c, tsr_model *model, tsr_json *report);

/* A number with nothing after it, or a percentage, which is divided by 100. */
bool tsr_parse_share(const char *text, double *share);

#endif

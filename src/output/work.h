/* Work that outlasts a run, so that the same job, run again, goes on from where that one stopped.
 *
 * The job is run from its beginning each time. Each long part of it is a step: some units of work
 * that give the same bytes whenever they are done.
 *
 *     tsr_step *step = tsr_step_new(sc, work, "scoring", layers, "blocks");
 *     tsr_step_add_result(step, scores, layers * sizeof *scores);
 *     bool ok = tsr_step_resume(step);
 *     while (ok && step->done < layers)
 *         ok = score_block(step->done) && tsr_step_save(step, step->done + 1);
 *
 * Nothing is flushed. What a crash tears or a disk damages fails its CRC, and is done again. */
#ifndef TSR_OUTPUT_WORK_H
#define TSR_OUTPUT_WORK_H

#include "base/json.h"
#include "output/plan.h"

typedef struct tsr_work {
    const char *folder;
    uint64_t identity;
    tsr_files inputs;       /* no step is saved once one of these has changed */
    uint64_t spare_bytes;   /* on the disk, for the state of an unfinished step */
    bool has_steps;         /* of this run or an earlier one */
    struct tsr_work *whole; /* itself, unless it is a part */
} tsr_work;

/* `facts` are all that the results depend on, each under a name for messages. Work that was done
 * under other facts is cleared. The caller sees to it that no other process has the folder. */
tsr_work *tsr_work_open(tsr_scope *sc, const char *folder, const tsr_json *facts);

/* Steps with names of their own, which can be discarded once their outcome is saved. */
tsr_work *tsr_work_part(tsr_scope *sc, tsr_work *work, const char *name);
void tsr_work_discard(const tsr_work *part);

/* What an earlier run left at or under a path. */
uint64_t tsr_kept_bytes(tsr_scope *sc, const char *path);

/* ---- Steps ---------------------------------------------------------------------------------- */

typedef struct {
    size_t first, count;
} tsr_row_range;

/* Copies some rows of a region to the buffer, or from it. */
typedef bool tsr_transfer_fn(tsr_scope *sc, void *arg, tsr_row_range range, void *buffer,
                             bool is_saving);

typedef struct {
    void *at; /* the bytes or, if they are not in the host's memory, the argument of `transfer` */
    uint64_t bytes;
    tsr_transfer_fn *transfer;
    size_t row_bytes;
} tsr_region;

typedef struct {
    uint64_t done, total;
    bool is_own; /* this rank's alone. Otherwise resuming and saving are collective. */
    tsr_work *work;
    tsr_file *log;

    /* The rest is work.c's. */
    tsr_scope *sc;
    const char *name, *units;
    TSR_VEC(tsr_region) regions; /* the results, then the state */
    size_t result_count;
    uint64_t log_bytes, log_crc; /* as of the last save */
    unsigned slot;               /* of the next */
} tsr_step;

/* `name` is unique in the work, and completes "resuming ...". With no work, nothing is kept. */
tsr_step *tsr_step_new(tsr_scope *sc, tsr_work *work, const char *name, uint64_t total,
                       const char *units);

/* What a step keeps: its results, and after them the state that it needs only until it ends. */
void tsr_step_add_result(tsr_step *step, void *at, size_t bytes);
void tsr_step_add_state(tsr_step *step, tsr_region region);

/* For results that grow: sets step->log to a scratch file that is only ever appended to, and that
 * stays open as long as `keeper`. This needs a work. */
bool tsr_step_add_log(tsr_step *step, tsr_scope *keeper);

/* Brings back all of those as they were last saved, and sets step->done; or leaves that at 0. */
bool tsr_step_resume(tsr_step *step);

/* The same without a word, for the latest save that has less than `done` done. */
bool tsr_step_revert(tsr_step *step, uint64_t done);

/* That it cannot write is only a warning. */
bool tsr_step_save(tsr_step *step, uint64_t done);

#endif

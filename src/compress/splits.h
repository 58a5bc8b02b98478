/* The text that a cut is calibrated on, the text that chooses between its candidates, and the text
 * that is held out to report on. */
#ifndef TSR_COMPRESS_SPLITS_H
#define TSR_COMPRESS_SPLITS_H

#include "compress/compress.h"
#include "eval/windows.h"
#include "model/model.h"
#include "train/domain_text.h"

typedef struct {
    tsr_sequences calibration;
    tsr_sequences validation; /* where data is short, some of the calibration windows */
    tsr_sequences held_out;   /* never any of the others'. Each of the three may have no windows. */
    size_t passed_over;
    tsr_json *sources, *repeats; /* for the report, once they are read from data */

    /* For a job that trains: what it asks for before the windows are read or written, and gets. */
    tsr_text_request training;
    tsr_domains domains;
} tsr_splits;

/* The splits that a job needs. Each of these includes those before it. */
typedef enum {
    TSR_SPLITS_TO_SCORE,  /* calibration windows */
    TSR_SPLITS_TO_CUT,    /* enough of them for each expert, and held-out windows */
    TSR_SPLITS_TO_CHOOSE, /* validation windows, which change neither of the others */
} tsr_splits_use;

/* How many tokens give the linear layer that sees the fewest as many as it has inputs. An expert
 * sees only its share of them. */
double tsr_tokens_for_one_per_input(const tsr_model *model);

/* How many windows of each there are to be. They have no tokens yet. */
tsr_splits tsr_splits_plan(const tsr_model *model, const tsr_engine_options *options,
                           tsr_splits_use use);

/* For a cut that needs no calibration. It is still evaluated on the windows that any other would
 * be.
 */
void tsr_splits_pass_over(tsr_splits *splits);

/* For a job that trains. It needs validation and held-out windows to have been planned. */
void tsr_splits_ask_to_train(tsr_splits *splits, tsr_text_request request);

/* From the data, which may make them fewer. */
bool tsr_splits_read(tsr_scope *sc, const tsr_model *model, const tsr_engine_options *options,
                     tsr_splits *splits);

/* Without data: how many windows the model is to write in all. */
size_t tsr_splits_own_windows(const tsr_splits *splits);

/* How many windows the model can write at once in the memory that it may take, and that memory. If
 * none, the least budget that would do. */
size_t tsr_splits_batch(tsr_scope *sc, const tsr_network *net, tsr_resources resources,
                        const tsr_splits *splits, uint64_t *bytes);

/* Has the model write them, as a step of the work if there is one. Collective. */
bool tsr_splits_generate(tsr_scope *sc, const tsr_model *model, const tsr_engine_options *options,
                         size_t batch, const tsr_calibration *calibration, tsr_splits *splits);

tsr_json *tsr_splits_describe(tsr_scope *sc, const tsr_engine_options *options,
                              const tsr_splits *splits);

#endif

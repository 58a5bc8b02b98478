/* From a job's data to the domains that it trains on. Each source is one. Its windows are all of
 * its text but what was set apart for validation or held out, so the data is read only once, and
 * training never sees what the result is judged on. */
#ifndef TSR_TRAIN_DOMAIN_TEXT_H
#define TSR_TRAIN_DOMAIN_TEXT_H

#include "base/str.h"
#include "train/domains.h"

struct tsr_mix;

/* How much text a run can use. A zeroed one asks for none. */
typedef struct {
    uint64_t tokens;
    bool is_bound;   /* on a run that is set by time, which will take far fewer */
    bool is_dynamic; /* the proportions will change, so any domain may have to give them all */
    uint64_t evaluation_tokens; /* of each domain for validation, and held out; 0: as for a cut */
} tsr_text_request;

/* If a source is a folder of MDS folders, as LLM-Shearing's for_prune/ is, puts those in its place.
 * They share its weight. */
bool tsr_domains_list_sources(tsr_scope *sc, tsr_engine_options *options);

/* What reports and --reference-loss call each of the options' sources. */
tsr_strings tsr_domain_names(tsr_scope *sc, const tsr_engine_options *options);

/* Reads on through a mix whose splits have been taken, and uses it up. The windows go to a scratch
 * file that lasts as long as `sc`. The domains' `interval` is left at 0. */
bool tsr_domains_read(tsr_scope *sc, struct tsr_mix *mix, tsr_text_request request,
                      tsr_domains *domains);

/* The windows of all the domains that were read. */
tsr_sequences tsr_domains_text(const tsr_domains *domains);

/* The one domain of a text that the model wrote. */
tsr_domains tsr_domains_of_own_text(tsr_scope *sc, tsr_sequences windows, tsr_sequences validation,
                                    uint64_t seed);

/* Says of each domain that so many draws would go through more than once, or, with 0, that the
 * draws so far have. */
void tsr_domains_note_repeats(tsr_scope *sc, const tsr_domains *domains, uint64_t draws);

#endif

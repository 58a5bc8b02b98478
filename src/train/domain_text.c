/* In each source, the training windows lie on both sides of the other splits:
 *
 *     training ...|validation|held-out|training ...
 *
 * Those before are the ones that a cut calibrates on. Those after begin with the next document or
 * after a gap, whichever comes first. */
#include "train/domain_text.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "data/folder.h"
#include "data/reader.h"
#include "data/sources.h"
#include "data/split.h"

enum { TOKENS_AT_ONCE = 1 << 16 };

/* ---- Sources -------------------------------------------------------------------------------- */

/* Appends the folders in a folder, and says whether it holds MDS folders and no other data. */
static bool holds_domains(tsr_scope *sc, const char *folder, tsr_strings *inner)
{
    if (!tsr_path_is_folder(folder) || tsr_is_mds_folder(sc, folder) ||
        !tsr_data_files(tsr_scope_muted(sc), folder, inner))
        return false;
    TSR_EACH(const char *, path, inner)
        if (!tsr_is_mds_folder(sc, *path))
            return false;
    return true;
}

static bool add_domains_of(tsr_scope *sc, tsr_data_source source, tsr_data_sources *all)
{
    tsr_strings inner = {0}, kept = {0};
    if (source.next_record || !holds_domains(sc, source.path, &inner)) {
        TSR_PUSH(sc, all, source);
        return true;
    }
    TSR_EACH(const char *, path, &inner) {
        if (tsr_is_named(sc, *path, "eval eval_merge"))
            tsr_note(sc, "skipped", *path, "passed over, as text that is meant for evaluation");
        else
            TSR_PUSH(sc, &kept, *path);
    }
    TSR_EACH(const char *, path, &kept)
        TSR_PUSH(
            sc, all,
            (tsr_data_source){sizeof source, *path, .weight = source.weight / (double)kept.count});
    return kept.count || tsr_fail(sc, "bad-data", source.path,
                                  "it holds only text that is meant for evaluation" TSR_FIX
                                  "to train on that, name it: --data %s",
                                  tsr_shell_word(sc, inner.at[0]));
}

bool tsr_domains_list_sources(tsr_scope *sc, tsr_engine_options *options)
{
    tsr_data_sources given = tsr_data_sources_of(sc, options), all = {0};
    TSR_EACH(const tsr_data_source, source, &given)
        if (!add_domains_of(sc, *source, &all))
            return false;
    const tsr_data_source **list = tsr_alloc(sc, all.count + 1, sizeof(void *));
    for (size_t i = 0; i < all.count; i++)
        list[i] = &all.at[i];
    options->data = NULL;
    options->sources = list;
    return tsr_data_check_options(sc, options);
}

static const char *stem_of(tsr_scope *sc, const char *path)
{
    const char *name = tsr_path_name(tsr_path_trim(sc, path));
    size_t length = tsr_path_is_folder(path) ? strlen(name) : strcspn(name, ".");
    return length ? tsr_substring(sc, name, length) : path;
}

tsr_strings tsr_domain_names(tsr_scope *sc, const tsr_engine_options *options)
{
    tsr_data_sources sources = tsr_data_sources_of(sc, options);
    const char **stems = TSR_ARRAY(sc, const char *, sources.count),
               **names = TSR_ARRAY(sc, const char *, sources.count);
    for (size_t i = 0; i < sources.count; i++)
        stems[i] = stem_of(sc, sources.at[i].path);
    for (size_t i = 0; i < sources.count; i++) {
        size_t alike = 0;
        for (size_t j = 0; j < sources.count; j++)
            alike += tsr_equal(stems[j], stems[i]);
        names[i] = alike > 1 ? sources.at[i].path : stems[i];
    }
    return (tsr_strings){.at = names, .count = sources.count};
}

/* ---- Windows -------------------------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    tsr_file *file;
    tsr_domains *domains;
    size_t length;
} reader;

/* Where a split lies in its corpus, however many of its windows have been taken. */
static size_t start_of(const reader *r, const tsr_mix_part *part, tsr_split split)
{
    return part->supplies[split].start - part->supplies[split].taken * r->length;
}

/* Appends up to `most` of the whole windows in [start, end). */
static bool append(const reader *r, tsr_domain *domain, const tsr_corpus *corpus, size_t start,
                   size_t end, uint64_t most)
{
    size_t count = start < end ? tsr_min((end - start) / r->length, most) : 0,
           bytes = r->length * sizeof *corpus->ids.at;
    if (!count)
        return true;
    for (size_t i = 0; i < count; i++)
        r->domains->hash =
            tsr_hash(r->domains->hash, corpus->ids.at + start + i * r->length, bytes);
    domain->windows.count += count;
    return tsr_scratch_write(r->sc, r->file, r->file->size, corpus->ids.at + start, count * bytes);
}

static bool append_the_rest(const reader *r, tsr_domain *domain, tsr_corpus *corpus, size_t end,
                            uint64_t wanted)
{
    if (!tsr_corpus_fill(corpus, end + tsr_split_gap(r->length)))
        return false;
    size_t start = tsr_min(end + tsr_split_gap(r->length), tsr_corpus_next_document(corpus, end));
    while (domain->windows.count < wanted) {
        uint64_t left = wanted - domain->windows.count;
        if (!tsr_corpus_fill(corpus,
                             start + r->length + tsr_min(TOKENS_AT_ONCE, (left - 1) * r->length)) ||
            !append(r, domain, corpus, start, corpus->ids.count, left))
            return false;
        if (corpus->has_ended)
            break;
        tsr_corpus_forget(corpus, corpus->ids.count - (corpus->ids.count - start) % r->length);
        start = 0;
    }
    return true;
}

/* A domain's share of the draws, and four standard deviations more. */
static uint64_t windows_wanted(const reader *r, tsr_text_request request, double proportion)
{
    double all = (double)tsr_ceil_div(request.tokens, r->length), mean = all * proportion;
    return (uint64_t)(request.is_dynamic
                          ? all
                          : fmin(all, ceil(mean + 4 * sqrt(mean * (1 - proportion)))));
}

static bool read_domain(const reader *r, tsr_domain *domain, const tsr_mix_part *part,
                        uint64_t wanted)
{
    tsr_corpus *corpus = part->corpus;
    size_t first = start_of(r, part, TSR_VALIDATION),
           end = start_of(r, part, TSR_HELD_OUT) + part->supplies[TSR_HELD_OUT].count * r->length,
           count = part->supplies[TSR_VALIDATION].count;
    domain->validation = (tsr_sequences){
        tsr_clone(r->sc, corpus->ids.at + first, count * r->length, sizeof *corpus->ids.at), count,
        .length = r->length};
    r->domains->hash = tsr_sequences_hash(r->domains->hash, domain->validation);
    domain->windows =
        (tsr_sequences){.length = r->length, .file = r->file, .file_offset = r->file->size};
    if (!append(r, domain, corpus, 0, part->by_documents ? first : first - part->gap_tokens,
                wanted) ||
        (domain->windows.count < wanted && !append_the_rest(r, domain, corpus, end, wanted)))
        return false;
    return domain->windows.count ||
           tsr_fail(r->sc, "too-little-data", corpus->path,
                    "the text leaves no window of %zu tokens to train on, once some is held "
                    "out" TSR_FIX "give more text, or a smaller --seq-len",
                    r->length);
}

static tsr_domain_state first_state(double proportion)
{
    return (tsr_domain_state){proportion, .reference_loss = NAN, .loss = NAN};
}

bool tsr_domains_read(tsr_scope *sc, tsr_mix *mix, tsr_text_request request, tsr_domains *domains)
{
    const tsr_engine_options *options = mix->reading->options;
    *domains = (tsr_domains){TSR_ARRAY(sc, tsr_domain, mix->parts.count), mix->parts.count,
                             options->seed, .shuffles = !options->no_shuffle};
    reader r = {sc,
                tsr_scratch_file(sc, options->scratch ? options->scratch : tsr_temporary_folder()),
                domains, mix->reading->length};
    if (!r.file)
        return false;
    tsr_strings names = tsr_domain_names(sc, options);
    double weights = 0;
    TSR_EACH(const tsr_mix_part, part, &mix->parts)
        weights += part->weight;
    for (size_t i = 0; i < domains->count; i++) {
        const tsr_mix_part *part = &mix->parts.at[i];
        double proportion = part->weight / weights;
        domains->at[i] = (tsr_domain){.name = names.at[i], .state = first_state(proportion)};
        domains->hash = tsr_hash(domains->hash, &proportion, sizeof proportion);
        if (!read_domain(&r, &domains->at[i], part, windows_wanted(&r, request, proportion)))
            return false;
    }
    if (!request.is_bound && !request.is_dynamic)
        tsr_domains_note_repeats(sc, domains, tsr_ceil_div(request.tokens, r.length));
    return true;
}

tsr_sequences tsr_domains_text(const tsr_domains *domains)
{
    tsr_sequences all = domains->at->windows;
    for (size_t i = 1; i < domains->count; i++)
        all.count += domains->at[i].windows.count;
    return all;
}

tsr_domains tsr_domains_of_own_text(tsr_scope *sc, tsr_sequences windows, tsr_sequences validation,
                                    uint64_t seed)
{
    tsr_domain domain = {windows, validation, first_state(1), "own text"};
    return (tsr_domains){tsr_clone(sc, &domain, 1, sizeof domain), 1, seed, .shuffles = true};
}

void tsr_domains_note_repeats(tsr_scope *sc, const tsr_domains *domains, uint64_t draws)
{
    TSR_EACH(const tsr_domain, domain, domains) {
        double drawn =
                   draws ? (double)draws * domain->state.proportion : (double)domain->state.drawn,
               passes = drawn / (double)domain->windows.count;
        if (passes >= 1.05)
            tsr_note(sc, "repeated-text", NULL,
                     "the %zu tokens of %s %s gone through %.1f times" TSR_FIX
                     "more text would teach the model more",
                     tsr_sequences_tokens(domain->windows), domain->name,
                     draws ? "will be" : "were", passes);
    }
}

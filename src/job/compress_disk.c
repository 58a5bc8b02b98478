/* What a cut holds on disk from start to end: its destinations, room, and the work that it keeps.
 *
 * The work lies in the output's stage or, with --scratch, in a stage of its own there, which is
 * named after the destination. Either way a claim guards it. Each rank has a folder in it. */
#include "job/compress_job.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "base/team.h"
#include "output/ranks_agree.h"
#include "quant/encoding.h"
#include "tensor/chunks.h"

/* ---- Claiming ------------------------------------------------------------------------------- */

static bool outputs_are_apart(tsr_scope *sc, const tsr_stage *model, const tsr_stage *update)
{
    return !(tsr_stage_holds(sc, model, update) || tsr_stage_holds(sc, update, model)) ||
           tsr_fail(sc, "usage", update->destination,
                    "the update and the model cannot both go here: it is, holds or lies in "
                    "%s" TSR_FIX "give --save-update a file of its own, outside the destination",
                    model->destination);
}

/* Every rank solves for itself, and all must come to the same bits. */
static const char *kernels_of(const tsr_compress_job *c)
{
    return c->setup.calibration.resources.backend->kernels;
}

static bool can_share(tsr_scope *sc, const tsr_compress_job *c, const tsr_stage *stage)
{
    const char *arithmetic = kernels_of(c);
    return tsr_ranks_agree_on_folder(sc, stage->home) &&
           tsr_team_same(sc, tsr_hash(0, arithmetic, strlen(arithmetic)), NULL,
                         "kinds of CPU or GPU");
}

static const char *claim_in_scratch(tsr_scope *sc, tsr_compress_job *c)
{
    const tsr_stage *output = c->output.stage;
    if (tsr_team_leads(sc) && tsr_path_exists(output->work))
        tsr_note(sc, "not-resumed", output->work,
                 "a run without --scratch kept its work here, and this one does not use it" TSR_FIX
                 "leave out --scratch to resume that run");
    const char *folder = tsr_path_real(sc, tsr_path_parent(sc, output->destination)),
               *path = tsr_team_broadcast(sc, tsr_path_join(sc, folder ? folder : ".",
                                                            tsr_path_name(output->destination)));
    if (!path)
        return NULL;
    const char *name = tsr_format(sc, "cut-%016" PRIx64 "-%zu", tsr_hash(0, path, strlen(path)),
                                  tsr_team_rank(sc));
    c->work_stage = tsr_stage_locate(sc, tsr_path_join(sc, c->setup.engine.scratch, name));
    return c->work_stage && tsr_stage_claim(sc, c->work_stage) ? c->work_stage->work : NULL;
}

bool tsr_compress_job_claim(tsr_scope *sc, tsr_compress_job *c)
{
    tsr_stage *output = c->output.stage, *update = c->update.stage;
    if (tsr_team_leads(sc)) {
        if (update && !outputs_are_apart(sc, output, update))
            return false;
        if (c->write.dry_run)
            return true;
        if (!tsr_stage_claim(sc, output) || (update && !tsr_stage_claim(sc, update)))
            return false;
    }
    if (!can_share(sc, c, output))
        return false;
    c->scratch_is_beside = !c->setup.engine.scratch;
    if (c->scratch_is_beside) {
        c->setup.engine.scratch = c->setup.calibration.resources.scratch = output->home;
        c->work_stage = output;
    }
    const char *work =
        c->scratch_is_beside ? tsr_team_broadcast(sc, output->work) : claim_in_scratch(sc, c);
    if (work)
        c->work_folder = tsr_format(sc, "%s/rank-%zu", work, tsr_team_rank(sc));
    return work;
}

/* ---- Room ----------------------------------------------------------------------------------- */

typedef struct {
    const char *folder;
    uint64_t bytes, kept_bytes; /* the second are there already, and make way or count */
} need;

static bool share_volume(const char *a, const char *b)
{
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev;
}

static need need_of(tsr_scope *sc, const tsr_saving *saving)
{
    return (need){saving->stage->home, saving->bytes, tsr_kept_bytes(sc, saving->stage->fresh)};
}

/* A second healed cut, with a rotation of its own; and the whole model rotated, in f32. */
static uint64_t copies_for_masks(const tsr_compress_job *c)
{
    return c->learning ? c->heals + (c->spec.hidden ? 3U : 0) : 0;
}

/* The new weights are the rotated model's, the unhealed cut's and the healed one's. Every rank has
 * its own, and a folder that the user names is taken to be the machine's. */
bool tsr_compress_job_check_space(tsr_scope *sc, tsr_compress_job *c, uint64_t weight_bytes)
{
    uint64_t copies = (uint64_t)c->heals +
                      (c->spec.solver || c->quantizer || tsr_compress_needs_data(&c->spec)) +
                      (c->spec.hidden != 0) + copies_for_masks(c),
             ranks = c->scratch_is_beside ? tsr_team_size(sc) : tsr_team_on_machine(sc);
    need needs[3] = {
        {c->setup.engine.scratch,
         tsr_mul(ranks, tsr_add(tsr_mul(copies, weight_bytes), c->setup.training_bytes)),
         tsr_mul(ranks, tsr_kept_bytes(sc, c->work_folder))}};
    size_t count = 1;
    if (tsr_team_leads(sc))
        needs[count++] = need_of(sc, &c->output);
    if (tsr_team_leads(sc) && c->update.stage)
        needs[count++] = need_of(sc, &c->update);

    for (size_t i = 0; i < count; i++) {
        uint64_t needed = 0, available = tsr_folder_free_bytes(needs[i].folder), room = available;
        for (const need *n = needs; n < needs + count; n++) {
            if (n == &needs[i] || share_volume(n->folder, needs[i].folder)) {
                needed = tsr_add(needed, n->bytes);
                room = tsr_add(room, n->kept_bytes);
            }
        }
        if (needed > room)
            return tsr_fail(
                sc, "no-space", needs[i].folder,
                "the %s %s here, and the volume has %s free" TSR_FIX "free some space, or %s",
                i ? "output needs" : "work needs up to",
                tsr_size_text(sc, needed - (room - available)), tsr_size_text(sc, available),
                i ? "write elsewhere" : "pass --scratch DIR");
        if (i == 0)
            c->spare_bytes = (room - needed) / ranks;
    }
    return true;
}

/* ---- The work ------------------------------------------------------------------------------- */

static void set_hash(tsr_scope *sc, tsr_json *facts, const char *key, uint64_t hash)
{
    tsr_json_set_text(sc, facts, key, tsr_format(sc, "%016" PRIx64, hash));
}

static uint64_t hash_text(uint64_t seed, const char *text)
{
    return tsr_hash(seed, text, strlen(text));
}

/* By its bytes, since a rerun may be on another machine, or after the source was fetched again. */
static bool add_model(tsr_scope *sc, const tsr_model *model, tsr_json *facts, tsr_files *inputs)
{
    tsr_plan plan = {0};
    tsr_output *all = tsr_plan_add(sc, &plan, "");
    tsr_tensors stored = {0};
    tsr_table expanded = tsr_weights_expand(sc, model);
    TSR_EACH(const tsr_entry, entry, &expanded) {
        TSR_PUSH(sc, &stored, tsr_tensor_stored(entry->tensor));
        tsr_output_append(sc, all, entry->tensor);
    }
    tsr_files files = tsr_plan_inputs(sc, &plan);
    for (size_t i = 0; i < files.count; i++)
        TSR_PUSH(sc, inputs, files.at[i]);
    tsr_progress_start(sc, "summing", tsr_tensors_bytes(&stored));
    const uint64_t *hashes = tsr_tensors_hash(sc, &stored);
    if (!hashes)
        return false;
    uint64_t hash = 0;
    for (size_t i = 0; i < stored.count; i++)
        hash = hash_text(hash_text(hash + hashes[i], expanded.at[i].name),
                         tsr_dtypes[stored.at[i]->dtype].name);
    set_hash(sc, facts, "weights", hash);
    /* The model's own text may begin with a stop token of its generation config. */
    hash = hash_text(0, tsr_json_dump(sc, tsr_stop_tokens(sc, model), 0));
    set_hash(sc, facts, "config", hash_text(hash, tsr_json_dump(sc, model->config, 0)));
    return true;
}

/* Files count by what they hold, and not by what they are called. The options that only writing
 * reads do not count. */
static bool add_options(tsr_scope *sc, const tsr_compress_job *c, tsr_json *facts)
{
    tsr_json *options = tsr_json_set(sc, facts, "options", tsr_json_array(sc));
    for (size_t i = 1; i < c->command.count; i++)
        if (!tsr_match_any(
                c->command.at[i],
                "--data* --text-field* --scores* --reserved* --like* --tokenizer* --imatrix* "
                "--teacher* --max-shard-size* --checklist --instruct --chat-template*"))
            tsr_json_push(sc, options, tsr_json_text(sc, c->command.at[i]));
    tsr_bytes choices = {0};
    if (c->choices_path && !tsr_path_load(sc, c->choices_path, &choices))
        return false;
    set_hash(sc, facts, "choices", tsr_hash(0, choices.at, choices.size));
    tsr_bytes imatrix = {0};
    if (c->imatrix_path && !tsr_path_load(sc, c->imatrix_path, &imatrix))
        return false;
    set_hash(sc, facts, "importances", tsr_hash(0, imatrix.at, imatrix.size));
    const tsr_splits *splits = &c->setup.splits;
    uint64_t text = tsr_sequences_hash(splits->domains.hash, splits->calibration);
    text = tsr_sequences_hash(text, splits->validation);
    set_hash(sc, facts, "text", tsr_sequences_hash(text, splits->held_out));
    return true;
}

bool tsr_compress_job_open_work(tsr_scope *sc, tsr_compress_job *c)
{
    tsr_json *facts = tsr_json_object(sc);
    tsr_json_set_text(sc, facts, "release", tsr_version());
    tsr_json_set_text(sc, facts, "kernels", kernels_of(c));
    tsr_json_set_count(sc, facts, "processes", tsr_team_size(sc));
    tsr_files inputs = {0};
    if (!add_options(sc, c, facts) || !add_model(sc, c->setup.source, facts, &inputs))
        return false;
    if (c->setup.teacher &&
        !add_model(sc, c->setup.teacher, tsr_json_set(sc, facts, "teacher", tsr_json_object(sc)),
                   &inputs))
        return false;
    tsr_work *work = c->setup.calibration.work = tsr_work_open(sc, c->work_folder, facts);
    if (!work)
        return false;
    work->inputs = inputs;
    work->spare_bytes = c->spare_bytes;
    return true;
}

/* A failure that the numbers or a damaged source cause would come again. */
static bool could_be_mended(const tsr_scope *sc)
{
    const tsr_finding *error = tsr_context_error(tsr_scope_context(sc));
    return !error ||
           !tsr_is_one_of(error->code, "not-finite overflow checksum impossible cannot-express");
}

tsr_status tsr_compress_job_end(tsr_scope *sc, tsr_compress_job *c, bool ok)
{
    if (!c->work_folder)
        return ok ? TSR_OK : TSR_FAILED;
    ok = ok && tsr_team_agree(sc, true); /* for the leader may yet fail to publish */
    const tsr_work *work = c->setup.calibration.work;
    bool has_steps = work ? work->has_steps : tsr_kept_bytes(sc, c->work_folder) > 0;
    c->work_stage->discards_work = ok || !has_steps || (work && !could_be_mended(sc));
    if (!c->work_stage->discards_work)
        tsr_note(sc, "resumable", c->work_stage->folder,
                 "the work that is finished is kept here" TSR_FIX
                 "run the same command to resume, or delete this folder");
    return ok ? TSR_OK : TSR_FAILED;
}

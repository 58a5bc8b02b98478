/* LLM-Shearing's layout: one torch file, bare or inside a trainer's state, with no config.
 *
 * Only the names differ from Hugging Face's. Its Llama has a KV head for every query head, a head
 * of its own, and a RoPE base of 10000. */
#include "layout/composer/composer.h"

#include "base/context.h"
#include "base/path.h"
#include "container/torch/torch.h"
#include "layout/naming.h"
#include "layout/side_files/side_files.h"
#include "model/arch.h"
#include "model/dropped.h"

#define ROPE_BASE 10000.0

const tsr_naming tsr_composer_naming = {
    .title = "Composer's",
    .prefix = "model.transformer.",
    .block = "blocks.#.",
    .modules =
        {
            [TSR_EMBEDDING] = "wte",
            [TSR_FINAL_NORM] = "ln_f",
            [TSR_HEAD] = "output",
            [TSR_ATTN_NORM] = "ln_1",
            [TSR_Q] = "attn.wq",
            [TSR_K] = "attn.wk",
            [TSR_V] = "attn.wv",
            [TSR_QKV] = "attn.query_key_value",
            [TSR_ATTN_OUT] = "attn.out_proj",
            [TSR_MLP_NORM] = "ln_2",
            [TSR_GATE] = "mlp.gate_proj",
            [TSR_UP] = "mlp.up_proj",
            [TSR_DOWN] = "mlp.down_proj",
        },
};

/* ---- Reading -------------------------------------------------------------------------------- */

/* An object store has no links, so Composer writes the target's name into a file. */
static const char *follow_text_link(tsr_scope *sc, const tsr_listing *folder, const char *name)
{
    const char *path = tsr_path_join(sc, folder->path, name);
    const char *target =
        tsr_ends_with(name, ".symlink") ? tsr_path_first_line(tsr_scope_muted(sc), path) : NULL;
    return target ? tsr_path_join(sc, folder->path, tsr_path_name(target)) : path;
}

static void find(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found)
{
    tsr_strings links = tsr_listing_match(sc, folder, "latest-rank0.pt latest-rank0.pt.symlink");
    tsr_strings saves = tsr_listing_match(sc, folder, "ep#-ba#-rank0.pt");
    const char *latest = links.count ? follow_text_link(sc, folder, links.at[0]) : NULL;
    if (latest && !tsr_path_is_folder(latest))
        TSR_PUSH(sc, found,
                 (tsr_source){.layout = &tsr_composer,
                              .folder = folder->path,
                              .path = latest,
                              .members = "latest-rank0.pt*"});
    const char *real = latest ? tsr_path_real(sc, latest) : NULL;
    for (size_t i = saves.count; i--;) {
        const char *path = tsr_path_join(sc, folder->path, saves.at[i]);
        if (!real || !tsr_equal(real, tsr_path_real(sc, path)))
            TSR_PUSH(sc, found,
                     (tsr_source){.layout = &tsr_composer, .folder = folder->path, .path = path});
    }
}

static bool has_tensor(const tsr_table *tensors, const char *patterns)
{
    TSR_EACH(const tsr_entry, entry, tensors)
        if (tsr_match_any(entry->name, patterns))
            return true;
    return false;
}

/* MPT has the same prefix, and other names in its blocks. */
bool tsr_composer_recognise(const tsr_table *tensors)
{
    return has_tensor(
        tensors,
        "model.transformer.blocks.#.attn.wq.* model.transformer.blocks.#.attn.query_key_value.*");
}

bool tsr_has_masks(const tsr_model *model)
{
    return has_tensor(&model->tensors, TSR_MASK_PREFIX "masks.*");
}

void tsr_mention_masks(tsr_scope *sc, const tsr_model *model)
{
    if (tsr_has_masks(model))
        tsr_note(sc, "masks", model->path,
                 "this is an LLM-Shearing pruning run: its weights still have the source's shape, "
                 "and are the trained model only together with its L0 masks" TSR_FIX
                 "cut the model by them: tonsor shear %s OUT --masks",
                 tsr_shell_word(sc, model->path));
}

/* What the run's config.pt says. After pruning it still describes the source, so of the sizes only
 * the head's is taken. */
static void add_run_facts(tsr_scope *sc, const tsr_model *model, tsr_json *facts)
{
    static const struct {
        const char *theirs, *ours, *if_absent;
    } keys[] = {
        {"model.rms_norm_eps", "rms_norm_eps", "1e-06"},
        {"model.layer_norm_eps", "layer_norm_eps", "1e-05"},
        {"model.rotary_pct", "partial_rotary_factor", NULL},
        {"model.use_parallel_residual", "use_parallel_residual", "false"},
        {"model.max_seq_len", "max_position_embeddings", NULL},
    };
    const tsr_py *run = tsr_run_config(sc, model);
    uint64_t hidden, heads;
    if (!tsr_py_as_count(tsr_run_config_get(sc, run, "model.d_model"), &hidden) ||
        !tsr_py_as_count(tsr_run_config_get(sc, run, "model.n_heads"), &heads) || !heads)
        return;
    tsr_json_set_count(sc, facts, "head_dim", hidden / heads);
    for (size_t i = 0; i < TSR_COUNT(keys); i++) {
        const tsr_py *value = tsr_run_config_get(sc, run, keys[i].theirs);
        const char *text =
            value ? tsr_py_text(value) : keys[i].if_absent; /* YAML may leave 1e-5 a string */
        tsr_json *json = NULL;
        bool applies = tsr_config_has_default(model, keys[i].ours) ||
                       tsr_equal(keys[i].ours, "max_position_embeddings");
        if (!applies)
            continue;
        bool ok = false;
        if (text)
            ok = tsr_json_try(sc, text, &json);
        else if (!tsr_py_count(value))
            ok = tsr_py_to_json(sc, model->path, value, &json);
        if (ok && json)
            tsr_json_set(sc, facts, keys[i].ours, json);
    }
}

bool tsr_composer_import(tsr_scope *sc, tsr_model *model, const tsr_table *tensors,
                         const tsr_hints *hints)
{
    bool is_pythia = has_tensor(tensors, "*.attn.query_key_value.*");
    const tsr_family *family = hints->like && !hints->like->wrapper ? hints->like->family : NULL;
    if (tsr_json_has(hints->settings, "model_type"))
        family = tsr_family_named(tsr_json_get_text(hints->settings, "model_type"));
    else if (!hints->like)
        family = tsr_family_named(is_pythia ? "gpt_neox" : "llama");
    if (!family || !(is_pythia ? tsr_equal(family->model_type, "gpt_neox")
                               : family->plain_llama && family->modules[TSR_GROUP_DENSE]))
        return tsr_fail(
            sc, "config-mismatch", model->path,
            "the tensors are those of a %s model, but --like, model_type or model_class "
            "names another kind",
            is_pythia ? "gpt_neox" : "llama");
    model->layout = tsr_equal(model->layout, "dcp") ? model->layout : tsr_composer.name;
    model->naming = &tsr_composer_naming;
    tsr_model_set_family(sc, model, family);
    tsr_table canonical;
    if (!tsr_naming_import(sc, &tsr_composer_naming, model, tensors, &canonical))
        return false;
    model->tensors = canonical;

    tsr_json *facts = tsr_json_object(sc), *assumed;
    const tsr_tensor *head_mask = tsr_table_get(tensors, TSR_MASK_PREFIX "masks.head.z_loga");
    if (head_mask && head_mask->shape.rank == 2)
        tsr_json_set_count(sc, facts, "num_attention_heads", head_mask->shape.dims[1]);
    if (!hints->like)
        tsr_json_set_real(sc, facts, "rope_theta", ROPE_BASE);
    if (!hints->like_is_source)
        add_run_facts(sc, model, facts);
    if (!tsr_facts_from_rotary(sc, model, hints, facts))
        return false;
    tsr_json_try(sc,
                 is_pythia ? "{\"layer_norm_eps\": 1e-05, \"partial_rotary_factor\": 0.25, "
                             "\"use_parallel_residual\": true}"
                           : "{\"rms_norm_eps\": 1e-05, \"max_position_embeddings\": 4096}",
                 &assumed);
    if (!tsr_config_infer(sc, model, assumed, facts, hints))
        return false;
    if (!hints->like_is_source)
        model->least_kv_heads = 1;
    return true;
}

/* ---- Writing -------------------------------------------------------------------------------- */

static void warn_of(tsr_scope *sc, const tsr_model *model, const char *what)
{
    tsr_warn(sc, "cannot-express", model->path,
             "LLM-Shearing's model cannot express %s, so there it will compute something else; the "
             "tensors are exact, and converting back restores the config" TSR_FIX
             "change the model's code before training with it",
             what);
}

static bool accept(tsr_scope *sc, tsr_model *model, const tsr_write_options *options)
{
    (void)options;
    if (!tsr_composer_can_hold(model))
        return tsr_fail(
            sc, "cannot-express", model->path,
            "Composer's layout holds Llama and Pythia models, and this one is %s" TSR_FIX
            "write one file with the names unchanged: --to torch",
            tsr_model_type(model));
    if (!tsr_model_require_values(sc, model, "write Composer's layout") ||
        !tsr_model_make_whole(sc, model, tsr_composer_naming.title) ||
        !tsr_naming_accept(sc, &tsr_composer_naming, model))
        return false;

    const tsr_dims *d = &model->dims;
    if (tsr_config_real(model, "rope_theta", 0) != ROPE_BASE)
        warn_of(sc, model,
                tsr_format(sc, "a RoPE base (rope_theta) of %.10g: its own is always 10000",
                           tsr_config_real(model, "rope_theta", 0)));
    if (tsr_config_rope_scaling(sc, model))
        warn_of(sc, model, "RoPE scaling (rope_scaling)");
    if (tsr_config_window(model))
        warn_of(sc, model, "a sliding attention window");
    if (d->heads * d->head_dim != d->hidden)
        warn_of(sc, model, "a head_dim other than the hidden size over the head count");
    tsr_activation activation, theirs = model->family->plain_llama ? TSR_SILU : TSR_GELU;
    const char *name = tsr_json_as_text(tsr_config_get(model, "hidden_act"));
    if (!tsr_activation_of(model, &activation) || activation != theirs)
        warn_of(sc, model, tsr_format(sc, "the activation %s", name ? name : "null"));
    return true;
}

bool tsr_composer_can_hold(const tsr_model *model)
{
    const tsr_family *family = model->family;
    return family && ((family->plain_llama && family->modules[TSR_GROUP_DENSE]) ||
                      tsr_equal(family->model_type, "gpt_neox"));
}

static bool plan(tsr_scope *sc, tsr_model *model, const tsr_write_options *options, tsr_plan *out)
{
    (void)options;
    if (!tsr_side_files_store_config(sc, model))
        return false;
    if (model->dims.kv_heads != model->dims.heads)
        tsr_note(sc, "kv-heads", NULL,
                 "LLM-Shearing has no grouped-query attention, so the %" PRIu64
                 " KV heads are repeated to %" PRIu64
                 ", which is exact and is undone on the way back",
                 model->dims.kv_heads, model->dims.heads);
    tsr_model_set_kv_heads(sc, model, model->dims.heads);
    tsr_model_materialize_head(sc, model);
    model->naming = &tsr_composer_naming;
    tsr_table tensors = tsr_model_as_stored(sc, model);
    return tsr_torch_plan(sc, tsr_plan_add(sc, out, "state_dict.pt"), &tensors, &model->files);
}

const tsr_layout tsr_composer = {
    .name = "composer",
    .find = find,
    .read = tsr_file_model_read,
    .accept = accept,
    .plan = plan,
};

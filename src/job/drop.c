/* drop: open, choose what goes, cut, save. */
#include "compress/drop.h"
#include "base/context.h"
#include "job/job.h"
#include "layout/open.h"
#include "layout/save.h"
#include "model/dropped.h"

#define CHOICES "pass --blocks LIST, or --attn LIST and --mlp LIST, or --reserved FILE"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_drop_options *options;
} arguments;

/* Flags for each layer, or NULL where that kind of cut was not asked for. */
typedef struct {
    const bool *blocks, *attn, *mlp;
} cut;

static bool check_options(tsr_scope *sc, const tsr_drop_options *o, const tsr_write_options *write)
{
    int choices = !!o->blocks + (o->attn || o->mlp) + !!o->reserved;
    if (choices > 1)
        return tsr_fail(sc, "usage", NULL, "say what to drop in one way only" TSR_FIX CHOICES);
    if (o->target ? !tsr_is_one_of(o->target, "block attn mlp all") : o->reserved != NULL)
        return tsr_fail(
            sc, "usage", o->reserved, "%s" TSR_FIX "pass --target block, attn, mlp or all",
            o->target ? "there is no such --target"
                      : "reserved_layers.json does not say what kind of layer it counts");
    const char *implied = o->blocks  ? "block"
                          : !choices ? ""
                          : !o->mlp  ? "attn all"
                          : !o->attn ? "mlp all"
                                     : "all";
    if (o->target && !o->reserved && !tsr_is_one_of(o->target, implied))
        return tsr_fail(sc, "usage", NULL,
                        "--target %s does not go with these lists" TSR_FIX "leave it out",
                        o->target);
    return !(o->compact &&
             (write->ranks || tsr_is_one_of(write->layout, "meta mistral composer"))) ||
           tsr_fail(sc, "usage", NULL,
                    "only transformers can run a compact model" TSR_FIX
                    "leave out --compact, or write --to hf");
}

static bool parse_list(tsr_scope *sc, const char *option, const char *text, uint64_t count,
                       const bool **flags)
{
    return !text || (*flags = tsr_layer_list_parse(sc, option, text, count));
}

static bool choose(tsr_scope *sc, const tsr_drop_options *o, uint64_t layers, cut *c)
{
    bool all = tsr_equal(o->target, "all");
    *c = (cut){0};
    if (all)
        c->attn = c->mlp = TSR_ARRAY(sc, bool, layers);
    if (!o->reserved)
        return parse_list(sc, "--blocks", o->blocks, layers, &c->blocks) &&
               parse_list(sc, "--attn", o->attn, layers, &c->attn) &&
               parse_list(sc, "--mlp", o->mlp, layers, &c->mlp);

    /* Jointly, the first half is attention and the second MLPs. */
    const bool *flags = tsr_reserved_read(sc, o->reserved, all ? 2 * layers : layers);
    if (flags && all)
        *c = (cut){.attn = flags, .mlp = flags + layers};
    else
        *(tsr_equal(o->target, "block")  ? &c->blocks
          : tsr_equal(o->target, "attn") ? &c->attn
                                         : &c->mlp) = flags;
    return flags != NULL;
}

static bool leaves_something(tsr_scope *sc, const tsr_model *model, cut c, uint64_t layers)
{
    for (uint64_t i = 0; i < layers; i++) {
        bool attn = (c.attn && c.attn[i]) || tsr_model_is_dropped(model, TSR_GROUP_ATTN, i);
        bool mlp = (c.mlp && c.mlp[i]) || tsr_model_is_dropped(model, TSR_GROUP_DENSE, i);
        if (!(c.blocks && c.blocks[i]) && !(attn && mlp))
            return true;
    }
    return tsr_fail(sc, "impossible", model->path,
                    "that would drop everything: nothing of the %" PRIu64
                    " blocks would be left" TSR_FIX "keep at least one of 0 to %" PRIu64,
                    layers, layers - 1);
}

static bool apply(tsr_scope *sc, tsr_model *model, const tsr_stack *stack, cut c, bool compact)
{
    if (!model->family && (c.attn || c.mlp || compact))
        return tsr_fail(sc, "unsure", model->path,
                        "Tonsor does not know the sublayers of a model that is %s" TSR_FIX
                        "drop whole blocks, with --blocks",
                        tsr_model_type(model));
    if (c.blocks && !tsr_drop_blocks(sc, model, stack, c.blocks))
        return false;
    if (c.attn || c.mlp)
        tsr_drop_sublayers(sc, model, c.attn, c.mlp);

    if (!tsr_model_has_dropped(model)) {
        if (model->family)
            tsr_dropped_loader_remove(sc, model);
        return c.blocks || c.attn || c.mlp ||
               tsr_fail(sc, "usage", model->path, "there is nothing to drop" TSR_FIX CHOICES);
    }
    if (compact) {
        tsr_note(sc, "custom-code", NULL,
                 "load the result with trust_remote_code=True; without it, transformers fills the "
                 "dropped sublayers with random values");
        return tsr_model_compact(sc, model);
    }
    /* An earlier cut stays in the form that it has, but LLM-Drop's code reads no layer_types. */
    bool theirs = tsr_dropped_loader(model) && !tsr_table_get(&model->files, TSR_LOADER_FILE);
    if (c.blocks && !(theirs && tsr_json_has(model->config, "layer_types")))
        return true;
    if ((c.attn || c.mlp) && !tsr_model_require_values(tsr_scope_muted(sc), model, ""))
        return tsr_fail(sc, "quantized", model->path,
                        "the weights are packed, so Tonsor cannot put zeros in their place" TSR_FIX
                        "pass --compact to leave them out, or drop whole blocks with --blocks");
    if (c.attn || c.mlp)
        tsr_warn(sc, "no-smaller", NULL,
                 "the dropped sublayers are zeroed, which any loader runs exactly, so the result "
                 "is no smaller and no faster" TSR_FIX
                 "--compact leaves them out, for transformers with trust_remote_code");
    return tsr_model_zero_dropped(sc, model);
}

static tsr_status drop(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_write_options write;
    tsr_drop_options options;
    if (!TSR_TAKE(sc, &read, a->read) || !TSR_TAKE(sc, &write, a->write) ||
        !TSR_TAKE(sc, &options, a->options) || !tsr_write_options_check(sc, &write) ||
        !check_options(sc, &options, &write))
        return TSR_FAILED;
    tsr_model *model = tsr_model_open(sc, a->source, &read);
    tsr_stack stack;
    cut c;
    if (!model || !tsr_model_explain_lack(sc, model, TSR_ERROR) ||
        !tsr_stack_find(sc, model, &stack) || !choose(sc, &options, stack.count, &c) ||
        !leaves_something(sc, model, c, stack.count))
        return TSR_FAILED;
    if (options.reserved)
        TSR_PUSH(sc, &model->inputs, options.reserved);

    /* Zeroed KV heads would pass for repeats, so those are settled first. */
    if (!tsr_model_settle(sc, model, write.dry_run))
        return TSR_FAILED;
    tsr_json_set_count(sc, report, "parameters_before", tsr_model_parameters(sc, model));
    tsr_json *dropped = tsr_json_set(sc, report, "dropped", tsr_json_object(sc));
    tsr_json_set(sc, dropped, "blocks", tsr_layer_list_json(sc, c.blocks, stack.count, true));
    tsr_json_set(sc, dropped, "attn", tsr_layer_list_json(sc, c.attn, stack.count, true));
    tsr_json_set(sc, dropped, "mlp", tsr_layer_list_json(sc, c.mlp, stack.count, true));
    return apply(sc, model, &stack, c, options.compact) && tsr_model_check(sc, model) &&
                   tsr_model_save(sc, model, a->destination, &write, report)
               ? TSR_OK
               : TSR_FAILED;
}

tsr_status tsr_drop(tsr_context *context, const char *source, const char *destination,
                    const tsr_read_options *read, const tsr_write_options *write,
                    const tsr_drop_options *options)
{
    return tsr_job_run(context, drop, &(arguments){source, destination, read, write, options});
}

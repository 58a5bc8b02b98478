/* PEFT adapters, which are recognised only to say that they are not models. */
#include "layout/layout.h"

#include "base/context.h"
#include "base/path.h"

static void find(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found)
{
    tsr_strings weights =
        tsr_listing_match(sc, folder, "adapter_model.safetensors adapter_model.bin");
    if (weights.count)
        TSR_PUSH(
            sc, found,
            (tsr_source){.layout = &tsr_adapter,
                         .folder = folder->path,
                         .path = tsr_path_join(sc, folder->path, weights.at[weights.count - 1]),
                         .members = "adapter_model.*",
                         .fallback = true});
}

static bool refuse(tsr_scope *sc, const tsr_source *source, const tsr_hints *hints,
                   tsr_model *model)
{
    (void)hints, (void)model;
    const tsr_json *config =
        tsr_json_load(tsr_scope_muted(sc), tsr_path_join(sc, source->folder, "adapter_config.json"),
                      json_type_object);
    const char *base = tsr_json_get_text(config, "base_model_name_or_path"),
               *kind = tsr_json_get_text(config, "peft_type");
    base = base && *base ? base : NULL;
    return tsr_fail(sc, "adapter", source->folder,
                    "this is a %s adapter, not a model: it holds only changes to %s" TSR_FIX
                    "merge it into its base: tonsor patch %s OUT --update %s",
                    !kind || tsr_equal(kind, "LORA") ? "LoRA" : kind,
                    base ? base : "a base model that it does not name",
                    base ? tsr_shell_word(sc, base) : "BASE", tsr_shell_word(sc, source->folder));
}

const tsr_layout tsr_adapter = {.name = "adapter", .find = find, .read = refuse};

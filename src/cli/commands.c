/* The table of commands. */
#include "cli.h"

static tsr_status run_inspect(tsr_context *context, const request *r)
{
    return tsr_inspect(context, r->operands[0], &r->read, &r->inspect);
}

static tsr_status run_convert(tsr_context *context, const request *r)
{
    return tsr_convert(context, r->operands[0], r->operands[1], &r->read, &r->write);
}

static tsr_status run_diff(tsr_context *context, const request *r)
{
    return tsr_diff(context, r->operands[0], r->operands[1], &r->read, &r->diff);
}

static const command commands[] = {
    {
        .name = "inspect",
        .operands = {"SRC"},
        .summary = "say what a checkpoint is",
        .description = "Reads headers only, so it is instant for a model of any size.",
        .examples = "tonsor inspect HuggingFaceTB/SmolLM2-135M-Instruct\n"
                    "tonsor inspect run/latest-rank0.pt --tensors\n"
                    "tonsor inspect llama/ --json",
        .groups = FOR_INSPECT,
        .run = run_inspect,
        .show = show_inspect,
    },
    {
        .name = "convert",
        .operands = {"SRC", "DST"},
        .summary = "write a checkpoint in another layout, dtype, shard size or rank count",
        .description = "Lossless unless --dtype asks otherwise. DST appears whole or not at all. A "
                       "DST that ends\n"
                       "in .safetensors, .pt, .pth or .bin is one file with the names unchanged.",
        .examples = "tonsor convert llama/ state_dict.pt --to composer\n"
                    "tonsor convert run/latest-rank0.pt out/ --like meta-llama/Llama-2-7b-hf\n"
                    "tonsor convert pruned.pt out/ num_attention_heads=16 --dtype bf16\n"
                    "tonsor convert Llama-3.1-405B-FP8/original out/ --to meta\n"
                    "tonsor convert llama-2-70b/ out/ --to meta --mp 4",
        .groups = FOR_WRITERS,
        .run = run_convert,
        .show = show_written,
    },
    {
        .name = "diff",
        .operands = {"A", "B"},
        .summary = "say whether two checkpoints hold the same model, in any layouts",
        .description = "Compares tensors by role, and the config values that change logits. Exits "
                       "with 1 if they\n"
                       "differ. Two values agree when |a - b| <= atol + rtol * |b|.",
        .examples = "tonsor diff llama/ state_dict.pt\n"
                    "tonsor diff model-f32/ model-bf16/ --rtol 0.004",
        .groups = FOR_DIFF,
        .run = run_diff,
        .show = show_diff,
    },
};

const command *command_at(size_t index)
{
    return index < COUNT(commands) ? &commands[index] : NULL;
}

/* The table of commands. */
#include "cli.h"

static tsr_status run_inspect(tsr_context *context, const request *r)
{
    return tsr_inspect(context, r->operands[0], &r->read, &r->inspect);
}

static tsr_status run_doctor(tsr_context *context, const request *r)
{
    return tsr_doctor(context, r->operands[0], &r->read, &r->doctor);
}

static tsr_status run_convert(tsr_context *context, const request *r)
{
    return tsr_convert(context, r->operands[0], r->operands[1], &r->read, &r->write);
}

static tsr_status run_diff(tsr_context *context, const request *r)
{
    return tsr_diff(context, r->operands[0], r->operands[1], &r->read, &r->diff);
}

static tsr_status run_patch(tsr_context *context, const request *r)
{
    tsr_patch_options options = {
        .size = sizeof options, .update = r->updates[0], .updates = r->updates + 1};
    return tsr_patch(context, r->operands[0], r->operands[1], &r->read, &r->write, &options);
}

static tsr_status run_eval(tsr_context *context, const request *r)
{
    return tsr_eval(context, r->operands[0], &r->read, &r->engine, &r->eval);
}

static tsr_status run_generate(tsr_context *context, const request *r)
{
    const char *unprinted = r->generate.chat || r->generate.system ? NULL : r->generate.prompt;
    tsr_generate_options options = r->generate;
    options.on_text = r->json ? NULL : stream_text;
    options.user = &unprinted;
    return tsr_generate(context, r->operands[0], &r->read, &r->engine, &options);
}

static tsr_status run_score(tsr_context *context, const request *r)
{
    return tsr_score(context, r->operands[0], &r->read, &r->engine);
}

static tsr_status run_prune(tsr_context *context, const request *r)
{
    return tsr_prune(context, r->operands[0], r->operands[1], &r->read, &r->write, &r->prune);
}

static tsr_status run_drop(tsr_context *context, const request *r)
{
    tsr_drop_options options = r->drop;
    options.blocks = r->blocks;
    options.attn = r->attn;
    options.mlp = r->mlp;
    return tsr_drop(context, r->operands[0], r->operands[1], &r->read, &r->write, &options);
}

static tsr_status run_shear(tsr_context *context, const request *r)
{
    return tsr_shear(context, r->operands[0], r->operands[1], &r->read, &r->write, &r->shear);
}

static tsr_status run_quantize(tsr_context *context, const request *r)
{
    return tsr_quantize(context, r->operands[0], r->operands[1], &r->read, &r->write, &r->quantize);
}

static tsr_status run_shrink(tsr_context *context, const request *r)
{
    return tsr_shrink(context, r->operands[0], r->operands[1], &r->read, &r->write, &r->shrink);
}

static tsr_status run_train(tsr_context *context, const request *r)
{
    return tsr_train(context, r->operands[0], r->operands[1], &r->read, &r->write, &r->train);
}

static tsr_status run_devices(tsr_context *context, const request *r)
{
    return tsr_devices(context, &r->devices);
}

static tsr_status run_completions(tsr_context *context, const request *r)
{
    (void)context;
    return print_completions(r) ? TSR_OK : TSR_FAILED;
}

static tsr_status run_manpage(tsr_context *context, const request *r)
{
    (void)context, (void)r;
    print_manpage();
    return TSR_OK;
}

static void show_nothing(json_object *report)
{
    (void)report;
}

enum { FOR_CALIBRATORS = FOR_HEALERS | FOR_WINDOWS | FOR_ENGINE | FOR_WRITERS };
enum { FOR_CUTTERS = FOR_CUTS | FOR_CALIBRATORS };

static const command commands[] = {
    {
        .name = "shrink",
        .operands = {"SRC", "DST"},
        .summary = "make the best model that fits a size",
        .description =
            "Measures what quantising each matrix and each kind of cut would cost, chooses the\n"
            "mix with the least KL divergence, and heals it. DST is a .gguf file for llama.cpp,\n"
            "or a folder for vLLM and transformers. Without --data, the model writes its own\n"
            "text. It chooses the types, so it refuses --dtype, --pure and --imatrix.",
        .examples = "tonsor shrink HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --size 90MB\n"
                    "tonsor shrink llama/ out/ --size 30% --data c4.json --task piqa=piqa.jsonl\n"
                    "tonsor shrink llama/ llama.gguf --size 4GB --time 2h --plot sizes.svg",
        .groups = FOR_SHRINK | FOR_CALIBRATORS,
        .run = run_shrink,
        .show = show_shrink,
        .draw = draw_candidates,
    },
    {
        .name = "inspect",
        .operands = {"SRC"},
        .summary = "say what a checkpoint is",
        .description = "Without --sparsity it reads headers only, so it is instant for any size.",
        .examples = "tonsor inspect HuggingFaceTB/SmolLM2-135M-Instruct\n"
                    "tonsor inspect run/latest-rank0.pt --tensors\n"
                    "tonsor inspect llama/ --json",
        .groups = FOR_INSPECT,
        .run = run_inspect,
        .show = show_inspect,
    },
    {
        .name = "doctor",
        .operands = {"SRC"},
        .summary = "say why a checkpoint will not load, and how to mend it",
        .description = "Examines every model at SRC and lists all that is wrong. Exits with 1 if "
                       "there is an error.\n"
                       "Without --deep it reads little more than headers.",
        .examples = "tonsor doctor llama/\n"
                    "tonsor doctor Llama-3.1-405B-FP8/original --deep\n"
                    "tonsor doctor run/ --json",
        .groups = FOR_DOCTOR,
        .run = run_doctor,
        .show = show_doctor,
        .shows_findings = true,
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
        .groups = FOR_CONVERT | FOR_WRITERS,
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
                    "tonsor diff original/ padded/ --logits\n"
                    "tonsor diff model-f32/ model-bf16/ --rtol 0.004",
        .groups = FOR_DIFF | FOR_WINDOWS | FOR_ENGINE,
        .run = run_diff,
        .show = show_diff,
    },
    {
        .name = "patch",
        .operands = {"SRC", "DST"},
        .summary = "replace tensors by an update's, or merge a PEFT adapter",
        .description = "Unknown names and wrong shapes are refused before anything is written.\n"
                       "Several updates apply in the order given.",
        .examples = "tonsor patch llama/ sparse/ --update update_state_dict.pt\n"
                    "tonsor patch llama/ merged/ --update run/checkpoint-500\n"
                    "tonsor patch llama-fp8/ merged/ --update org/lora --dtype bf16",
        .groups = FOR_PATCH | FOR_WRITERS,
        .run = run_patch,
        .show = show_patch,
    },
    {
        .name = "eval",
        .operands = {"SRC"},
        .summary = "measure perplexity, task accuracy, and distance from a base",
        .description =
            "Runs one block at a time, so the model need not fit in memory.\n"
            "Tasks are scored as in lm-evaluation-harness: hellaswag, piqa, arc_easy,\n"
            "arc_challenge, openbookqa, winogrande, boolq, lambada_openai and mmlu. Any other\n"
            "name is for your own items, each with a question, choices and an answer.",
        .examples =
            "tonsor eval llama/ --data wikitext-2-test.txt --samples 24\n"
            "tonsor eval pruned/ --data c4.jsonl.gz --against llama/ --memory 4GB\n"
            "tonsor eval pruned/ --task piqa=piqa.jsonl --task quiz=quiz.csv --against llama/",
        .groups = FOR_EVAL | FOR_WINDOWS | FOR_ENGINE,
        .run = run_eval,
        .show = show_eval,
    },
    {
        .name = "generate",
        .operands = {"SRC"},
        .summary = "continue a prompt, or reply to it",
        .description = "Prints the prompt, then the text as it comes. With --chat, the prompt goes "
                       "through the model's chat template, and only the reply is printed.",
        .examples = "tonsor generate pruned/ --prompt 'Once upon a time'\n"
                    "tonsor generate instruct/ --chat --prompt 'What is a tonsor?'\n"
                    "tonsor generate llama/ --max-tokens 200 --temperature 0.8 --seed 7",
        .groups = FOR_GENERATE | FOR_ENGINE,
        .run = run_generate,
        .show = show_generated,
    },
    {
        .name = "score",
        .operands = {"SRC"},
        .summary = "show how little each block, attention and MLP does",
        .description = "A score is the cosine between a token's hidden state before and after, as "
                       "in LLM-Drop.\n"
                       "Without --data, the model writes its own text.",
        .examples = "tonsor score llama/ --plot scores.svg\n"
                    "tonsor score llama/ --data c4.json --json > scores.json",
        .groups = FOR_SCORE | FOR_WINDOWS | FOR_ENGINE,
        .run = run_score,
        .show = show_score,
        .draw = draw_scores,
    },
    {
        .name = "drop",
        .operands = {"SRC", "DST"},
        .summary = "remove blocks, or their attention or MLP",
        .description = "--count chooses them from --data, or from text that the model writes. A "
                       "LIST is zero-based\n"
                       "and inclusive: 3,5,20-23. Dropped sublayers are zeroed, which any loader "
                       "runs exactly;\n"
                       "--compact makes the model smaller and faster but needs trust_remote_code.",
        .examples =
            "tonsor drop llama/ out/ --count 4\n"
            "tonsor drop llama/ out/ --count 25% --target attn --method iterative --data c4.json\n"
            "tonsor drop llama/ out/ --blocks 24-27 --heal\n"
            "tonsor drop llama/ out/ --attn 22,24-26 --mlp 27 --compact\n"
            "tonsor drop llama/ out/ --reserved reserved_layers.json --target all",
        .groups = FOR_DROP | FOR_CUTTERS,
        .run = run_drop,
        .show = show_drop,
        .draw = draw_curves_of_cut,
    },
    {
        .name = "prune",
        .operands = {"SRC", "DST"},
        .summary = "make the blocks' matrices sparse",
        .description = "With a --method, the result is that method's as published. Without, it is "
                       "healed too.\n"
                       "Without --data, the model writes its own text.",
        .examples =
            "tonsor prune llama/ out/ --sparsity 2:4 --data c4.json\n"
            "tonsor prune llama/ out/ --sparsity 50% --method sparsegpt --exclude down_proj",
        .groups = FOR_PRUNE | FOR_CUTTERS,
        .run = run_prune,
        .show = show_prune,
        .draw = draw_curves_of_cut,
    },
    {
        .name = "shear",
        .operands = {"SRC", "DST"},
        .summary = "cut a model to a smaller shape",
        .description =
            "What stays is chosen and healed on --data, or on text that the model writes. With\n"
            "--learn-masks it is chosen by training. With --masks, the result computes what an\n"
            "LLM-Shearing run's masked model computed in training.",
        .examples =
            "tonsor shear llama/ out/ --keep 75% --data c4.json\n"
            "tonsor shear llama-2-7b/ out/ --layers 24 --hidden 2048 --heads 16 --ffn 5504\n"
            "tonsor shear Qwen/Qwen3-30B-A3B out/ --experts 50% --data c4.json\n"
            "tonsor shear llama/ out/ --keep 50% --data c4.json --learn-masks --tokens 10M\n"
            "tonsor shear run/ out/ --masks --like meta-llama/Llama-2-7b-hf\n"
            "tonsor shear run/latest-rank0.pt pruned.pt --masks --to composer",
        .groups = FOR_SHEAR | FOR_CUTTERS,
        .run = run_shear,
        .show = show_shear,
        .draw = draw_curves_of_cut,
    },
    {
        .name = "quantize",
        .other_spelling = "quantise",
        .operands = {"SRC", "DST"},
        .summary = "store the matrices in few bits, calibrated on text",
        .description = "With a --method, the result is that method's as published. Without, it is "
                       "healed too.\n"
                       "Without --data, the model writes its own text.",
        .examples = "tonsor quantize llama/ llama.gguf --type q4_k_m --data c4.json\n"
                    "tonsor quantize llama/ llama.gguf --bits 5.5 --data c4.json\n"
                    "tonsor quantize llama/ out/ --type w4a16 --data c4.json\n"
                    "tonsor quantize llama/ out/ --type w4a16 --format awq --method awq",
        .groups = FOR_QUANTIZE | FOR_CUTTERS,
        .run = run_quantize,
        .show = show_quantize,
        .draw = draw_curves_of_cut,
    },
    {
        .name = "train",
        .operands = {"SRC", "DST"},
        .summary = "go on training a model, on text or from a teacher",
        .description =
            "Trains every weight with AdamW, in as much memory as it is given. Each "
            "--data is a domain.\n"
            "With reference losses, or a teacher, the mix shifts toward the domains "
            "that lag, as in\n"
            "LLM-Shearing. Without --data, the teacher writes the text. The same "
            "command resumes a run.\n"
            "It writes floats and calibrates nothing, so it refuses quantised types and --samples.",
        .examples =
            "tonsor train llama/ out/ --data notes.txt --tokens 10M\n"
            "tonsor train pruned/ out/ --teacher llama/ --data c4.json --time 30min\n"
            "tonsor train sheared/ out/ --teacher llama/ --data for_ft/ --tokens 1B --device cuda",
        .groups = FOR_TRAIN | FOR_WINDOWS | FOR_ENGINE | FOR_WRITERS,
        .run = run_train,
        .show = show_train,
        .draw = draw_curve,
    },
    {
        .name = "devices",
        .summary = "list the CPU and the GPUs that can run a model",
        .description =
            "--check compares each of their operations with a reference. Exits with 1 if "
            "one is wrong.",
        .examples = "tonsor devices\n"
                    "tonsor devices --check --device cuda:0",
        .groups = FOR_DEVICES,
        .run = run_devices,
        .show = show_devices,
    },
    {
        .name = "completions",
        .operands = {"SHELL"},
        .choices = "bash zsh fish",
        .summary = "print the script with which a shell completes this command",
        .description = "SHELL is bash, zsh or fish. Add its line to the shell's start-up file, in "
                       "zsh after compinit.",
        .examples = "eval \"$(tonsor completions bash)\"\n"
                    "eval \"$(tonsor completions zsh)\"\n"
                    "tonsor completions fish | source",
        .run = run_completions,
        .show = show_nothing,
        .is_about_tonsor = true,
    },
    {
        .name = "manpage",
        .summary = "print the man page",
        .description = "The page is in roff, for man to display.",
        .examples = "tonsor manpage | man -l -\n"
                    "tonsor manpage > ~/.local/share/man/man1/tonsor.1",
        .run = run_manpage,
        .show = show_nothing,
        .is_about_tonsor = true,
    },
};

const command *command_at(size_t index)
{
    return index < COUNT(commands) ? &commands[index] : NULL;
}

bool reads_a_model(const command *c)
{
    return !c->is_about_tonsor && c->operands[0];
}

unsigned groups_of(const command *c)
{
    return c->groups | FOR_HELP | (c->is_about_tonsor ? 0 : FOR_ALL) |
           (reads_a_model(c) ? FOR_READERS : 0);
}

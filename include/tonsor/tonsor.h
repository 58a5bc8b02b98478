/* Tonsor: open, check, convert and cut LLM checkpoints.
 *
 * The library never prints, never exits and keeps no global state. Every call that can fail takes a
 * context, which afterwards holds the reasons and the report. A context serves one call at a time;
 * any number of contexts may be in use at once.
 *
 * Option structs begin with their own size and grow only at the end. Zero is every field's default,
 * and a NULL pointer stands for a struct of defaults:
 *
 *     tsr_write_options write = {.size = sizeof write, .layout = "composer"};
 *     if (tsr_convert(context, "llama/", "llama.pt", NULL, &write) != TSR_OK)
 *         fprintf(stderr, "%s\n", tsr_context_error(context)->message);
 */
#ifndef TONSOR_H
#define TONSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define TSR_API __attribute__((visibility("default")))
#else
#define TSR_API
#endif

/* These are also the command's exit codes. */
typedef enum {
    TSR_OK = 0,
    TSR_NO = 1,     /* the work was done and the answer is no: a difference, a broken model */
    TSR_FAILED = 2, /* the work could not be done; see tsr_context_error */
} tsr_status;

TSR_API const char *tsr_version(void);

/* The instruction set that the kernels use on this CPU, such as "avx2". */
TSR_API const char *tsr_kernel_name(void);

/* ---- Contexts ------------------------------------------------------------------------------- */

typedef struct tsr_context tsr_context;

typedef enum { TSR_NOTE, TSR_WARNING, TSR_ERROR } tsr_severity;

/* Something that a call has to say. Only the library makes these, so fields may be added. The
 * strings are never NULL, and are UTF-8 without control characters. */
typedef struct {
    tsr_severity severity;
    const char *code;    /* stable; listed in docs/messages.md */
    const char *path;    /* the file concerned, or "" */
    const char *message; /* what was expected and what was found */
    const char *fix;     /* the command or step that mends it, or "" */
} tsr_finding;

/* Callbacks may run on any of the call's threads, but never two at once. */
typedef void tsr_finding_fn(void *user, const tsr_finding *finding);
typedef void tsr_progress_fn(void *user, const char *task, uint64_t done, uint64_t total);

/* Progress counts bytes, except in tasks whose names begin with this, which count tokens. A task
 * that resumes may not start at 0. After a comma in its name comes what changes as it goes, such as
 * the loss. */
#define TSR_TASK_RUNNING "running"

/* Returns NULL when memory is short. */
TSR_API tsr_context *tsr_context_new(void);
TSR_API void tsr_context_free(tsr_context *context);

/* Zero, the default, means the cores that this process may use. */
TSR_API void tsr_context_set_threads(tsr_context *context, int threads);
TSR_API void tsr_context_on_finding(tsr_context *context, tsr_finding_fn *callback, void *user);
TSR_API void tsr_context_on_progress(tsr_context *context, tsr_progress_fn *callback, void *user);

/* Makes the running call, or else the next one, fail soon. Safe in any thread or signal handler. */
TSR_API void tsr_context_cancel(tsr_context *context);

/* Makes a warning the first finding of the next call, for a program that has something to say of
 * the options that it passes on. `code` must outlive that call's findings; the rest is copied. */
TSR_API void tsr_context_warn(tsr_context *context, const char *code, const char *message,
                              const char *fix);

/* What the last call left, valid until the next one: its findings in order (NULL past the last),
 * its first error or NULL, and the JSON object that `tonsor --json` prints. */
TSR_API const tsr_finding *tsr_context_finding(const tsr_context *context, size_t index);
TSR_API const tsr_finding *tsr_context_error(const tsr_context *context);
TSR_API const char *tsr_context_report(const tsr_context *context);

/* ---- Options -------------------------------------------------------------------------------- */

/* A source is a file, any one shard, a folder at or near a model, or a hub name. */
typedef struct {
    size_t size;
    const char *layout;          /* which model to take where a folder holds several */
    const char *like;            /* a source that lends the config and tokenizer this one lacks */
    const char *tokenizer;       /* a tokenizer file, or a folder that holds one */
    const char *const *settings; /* "key=value" in Hugging Face's config keys; NULL ends the list */
} tsr_read_options;

typedef struct {
    size_t size;
    const char *layout;        /* default: what the destination's name implies, else "hf" */
    const char *dtype;         /* default: the source's */
    uint64_t max_shard_bytes;  /* default: 5 GB */
    bool dry_run;              /* report the plan and write nothing */
    bool force;                /* replace a checkpoint that is already there */
    bool no_sync;              /* skip the flush to disk */
    bool checklist;            /* Meta's layout: also write checklist.chk */
    bool instruct;             /* add the stop tokens and chat format of this Llama generation */
    const char *chat_template; /* a file that holds a Jinja chat template */
    int64_t ranks;             /* Meta's layout: model-parallel size; default: the source's */

    /* For a `dtype` that quantises. */
    const char *format;  /* "gguf", "compressed-tensors" (a folder's default), "gptq" or "awq" */
    int64_t group_size;  /* the inputs that share a scale, in the last three */
    const char *imatrix; /* llama.cpp's file of the inputs' importances */
    bool pure;           /* give every matrix of a GGUF file the one type, not llama.cpp's mix */

    bool text_only; /* for tsr_convert: write only the decoder of a multimodal model */
} tsr_write_options;

typedef struct {
    size_t size;
    bool tensors;  /* list every tensor */
    bool sparsity; /* count the zeros, which reads every weight */
} tsr_inspect_options;

typedef struct {
    size_t size;
    bool deep; /* read every byte, for checksums, NaN, infinity and dead tensors */
} tsr_doctor_options;

/* Texts, chats or tokens. Give a `path` or a function; with a function, `path` is only a name. */
typedef struct {
    size_t size;
    const char *path; /* a file, a folder, a pipe or "-"; it may end in ":WEIGHT" */
    double weight;    /* in the mix; default: the path's, or 1 */

    /* Called on the calling thread. Returns one record as JSON text, which must last until the next
     * call, or NULL after the last. To fail, it cancels the context first. */
    const char *(*next_record)(void *user);
    void *user;
} tsr_data_source;

/* For whatever runs a model. */
typedef struct {
    size_t size;
    const char *data;      /* as the path of a tsr_data_source */
    int64_t window_tokens; /* default: 512 */
    int64_t samples;       /* how many windows; default: all, or enough to calibrate on */
    uint64_t seed;
    uint64_t memory_bytes; /* default: half of what this process may use */
    const char *scratch;   /* a folder for what does not fit; default: the output's, or $TMPDIR */
    const char *precision; /* of the factors of matrix products: "f32" or "bf16" */
    const char *device;    /* "cpu", the default, "cuda" or "cuda:N" */
    uint64_t device_memory_bytes;          /* default: what is free on the card */
    const tsr_data_source *const *sources; /* mixed with `data`, if any; NULL ends the list */
    const char *text_field; /* the field or column to read; default: the evident one */

    /* Draw windows at random, or take the first. tsr_quantize and tsr_shrink draw unasked. */
    bool shuffle, no_shuffle;
} tsr_engine_options;

typedef struct {
    size_t size;
    const char *against; /* a source to measure KL divergence and top-1 agreement against */

    /* Each is "NAME=FILE", and NULL ends each list. */
    const char *const *tasks;      /* the items of a benchmark, or of the user's own */
    const char *const *shot_files; /* a task's few-shot examples; default: its other items */
    int64_t shots;
    int64_t limit;          /* the first so many items of each task; default: all */
    const char *save_items; /* write each item's log-likelihoods to this file */
    bool force;             /* replace that file if it is there */
} tsr_eval_options;

typedef struct {
    size_t size;
    const char *prompt;
    int64_t max_tokens; /* new ones; default: 128 */
    double temperature; /* 0: always the likeliest token */

    /* Called on the calling thread with each new piece of text, in whole UTF-8 characters. */
    void (*on_text)(void *user, const char *text);
    void *user;

    bool chat;          /* reply to the prompt, through the model's chat template */
    const char *system; /* a system prompt, which implies `chat` */
} tsr_generate_options;

/* Two values agree when |a - b| <= atol + rtol * |b|. */
typedef struct {
    size_t size;
    double atol, rtol;
    const char *save_update; /* write the update with which tsr_patch makes B of A to this file */
    bool force;              /* replace that file if it is there */

    /* Compare what the models compute, not their tensors. |b| is then B's largest logit, and where
     * both tolerances are zero, rtol is 1e-4. Without `engine->data`, the input is random tokens.
     */
    bool logits;
    const tsr_engine_options *engine;
} tsr_diff_options;

/* A tensor in the caller's memory, which is not copied and must not change during the call. */
typedef struct {
    size_t size;
    const char *name;
    const char *dtype; /* Tonsor's name for it or PyTorch's; NULL removes the model's tensor */
    size_t rank;
    const uint64_t *shape;
    const int64_t *stride_bytes; /* for each axis, of any sign; default: row-major */
    const void *data;            /* the first element, at any alignment */
} tsr_memory_tensor;

/* Give updates, or else `tensors`, `config` or both. With a `config`, the tensors of a known
 * family may be new or of new shapes. The result is then checked as opening it would. */
typedef struct {
    size_t size;
    const char *update; /* an update_state_dict.pt, any other source, or a PEFT LoRA adapter */
    const tsr_memory_tensor *const *tensors; /* NULL ends the list */
    const char *config;                      /* a JSON object of the keys that change with them */
    const char *const *updates; /* more updates, applied in order after that; NULL ends the list */
} tsr_patch_options;

/* Healing refits what a cut leaves, so that it follows the original on the calibration text. That
 * is `engine->data` or, without it, text that the model writes. */
typedef struct {
    size_t size;
    bool heal, no_heal; /* default: heal if Tonsor chooses both the cut and the method */
    const tsr_engine_options *engine;
    const char
        *recover; /* then distil from the original for so many tokens, "2M", or so long, "30min" */
} tsr_calibration_options;

/* Lists are zero-based and inclusive: "3,5,20-23". Several, which may overlap, are joined with
 * semicolons. Give `blocks`, or `attn` and `mlp`, or
 * `reserved`, or `count`; or none, to rewrite a model whose sublayers were dropped earlier. */
typedef struct {
    size_t size;
    const char *blocks, *attn, *mlp;
    const char *reserved; /* an LLM-Drop reserved_layers.json, which lists what to keep */
    const char *target;   /* what that file or `count` counts: "block", "attn", "mlp" or "all" */
    bool compact;         /* leave dropped sublayers out and add a loader, rather than zero them */
    const char *count;    /* how many to choose: "4", "25%" or "0.25" */
    const char *method;   /* "similarity", "consecutive", "iterative" or "loss" */
    const char *scores;   /* a file that holds the report of tsr_score */
    const tsr_calibration_options *calibration;
    const char *scores_report; /* the text of that report, in place of `scores` */
} tsr_drop_options;

/* A pattern is a part of a tensor's name, or all of it with wildcards; NULL ends each list. */
typedef struct {
    size_t size;
    const char *sparsity; /* "0.5", "50%" or "2:4" */
    const char *method; /* "magnitude", "wanda", "sparsegpt", "admm" or, the default, "admm-rows" */
    const char *const *include, *const *exclude;
    const char
        *save_update; /* also write the changed tensors, as LLM-Drop's update_state_dict.pt */
    const tsr_calibration_options *calibration;
} tsr_prune_options;

/* Give `masks`, or sizes, or `keep`, or `parameters`. A size of zero is the model's own or, with
 * `masks`, the one in the run's config.pt. */
typedef struct {
    size_t size;
    bool masks;           /* cut by the L0 masks of an LLM-Shearing run */
    bool upstream_export; /* reproduce LLM-Shearing's export rather than the trained model */
    int64_t layers, heads, ffn, hidden, kv_heads;
    const char *keep;       /* a share of the parameters: "75%" or "0.75" */
    const char *parameters; /* at most this many: "1.3B" */
    const tsr_calibration_options *calibration;

    bool learn_masks;          /* to choose what stays; then give one of the next two */
    const char *tokens, *time; /* to train for: "10M", "30min" */
    const char *method;        /* "shearing", the published recipe; default: Tonsor's own */

    /* For that recipe, as in tsr_train_options. */
    double learning_rate;
    const char *batch_tokens;
    const char *const *reference_losses;

    /* The routed experts that each layer keeps: "64", "50%" or "0.5". It is one of the sizes, and
     * `method` may then be "reap" or "expert-drop". */
    const char *experts;
} tsr_shear_options;

/* The format and the group size are in tsr_write_options. */
typedef struct {
    size_t size;
    const char *type;         /* "q4_k_m", "iq4_xs", "w4a16", "fp8", ... */
    double bits;              /* for each weight, on average, in place of a type */
    const char *method;       /* "rtn", "imatrix", "gptq" or "awq"; default: Tonsor's own, healed */
    const char *save_imatrix; /* also write the inputs' importances, for llama.cpp */
    const tsr_calibration_options *calibration;
} tsr_quantize_options;

/* Give `max_bytes` or `share`. The format is in tsr_write_options, whose dtype must be NULL. */
typedef struct {
    size_t size;
    uint64_t max_bytes; /* of all the output's files together */
    double share;       /* the same, as a share of the bytes of the source's weights */
    const char *time;   /* for the whole job, "1h"; what is left of it goes to distilling */
    const tsr_calibration_options *calibration;

    /* To score the result and the original on, as in tsr_eval_options. */
    const char *const *tasks, *const *shot_files;
    int64_t shots, limit;
} tsr_shrink_options;

/* Give `tokens` or `time`, and `engine->data` or a teacher. Each source of data is a domain. What
 * is text here is read as the command reads it, so that "0" is not taken for the default. */
typedef struct {
    size_t size;
    const char *tokens;       /* "10M" */
    const char *time;         /* "30min" */
    const char *teacher;      /* a source to distil from; without data, it writes the text */
    const char *batch_tokens; /* default: about the square root of the tokens */
    double learning_rate;     /* at the peak; default: by the model's width and the batch */
    const char *warmup;       /* steps, or a share of them; default: "5%" */
    const char *schedule;     /* "cosine", the default, "linear" or "constant" */
    const char *final_lr;     /* a rate, or a share of the peak; default: "10%" */
    double weight_decay;
    const char *clip;  /* the gradients' greatest norm, or "0" for any; default: "1" */
    const char *betas; /* default: "0.9,0.95" */
    const char *const *reference_losses; /* "NAME=X"; default: the teacher's; NULL ends the list */
    bool fixed_mix;                      /* keep the domains' proportions, even with a teacher */
    int64_t eval_interval;   /* the steps between two measurements of the domains' losses */
    const char *eval_tokens; /* of each domain for that; as many more are held out */
    int64_t save_interval;   /* the steps between two checkpoints; default: by the clock */
    const tsr_engine_options *engine;
} tsr_train_options;

typedef struct {
    size_t size;
    bool check;         /* compare each device's operations with a reference */
    const char *device; /* only this one; as in tsr_engine_options */
} tsr_devices_options;

/* ---- Jobs: each is one command, and leaves its result in tsr_context_report ----------------- */

TSR_API tsr_status tsr_inspect(tsr_context *context, const char *source,
                               const tsr_read_options *read, const tsr_inspect_options *options);

/* Examines every model at the source. Returns TSR_NO when any finding is an error. */
TSR_API tsr_status tsr_doctor(tsr_context *context, const char *source,
                              const tsr_read_options *read, const tsr_doctor_options *options);

TSR_API tsr_status tsr_convert(tsr_context *context, const char *source, const char *destination,
                               const tsr_read_options *read, const tsr_write_options *write);

/* Returns TSR_NO when the models differ. */
TSR_API tsr_status tsr_diff(tsr_context *context, const char *a, const char *b,
                            const tsr_read_options *read, const tsr_diff_options *options);

/* Replaces tensors by an update's, or merges an adapter. */
TSR_API tsr_status tsr_patch(tsr_context *context, const char *source, const char *destination,
                             const tsr_read_options *read, const tsr_write_options *write,
                             const tsr_patch_options *options);

/* Writes just these tensors, as an update for tsr_patch: as safetensors if `destination` ends so,
 * and otherwise as torch.save would, to update_state_dict.pt if it is a folder. Of the options,
 * only force, dry_run and no_sync apply. */
TSR_API tsr_status tsr_save_update(tsr_context *context, const char *destination,
                                   const tsr_write_options *write,
                                   const tsr_memory_tensor *const *tensors);

TSR_API tsr_status tsr_eval(tsr_context *context, const char *source, const tsr_read_options *read,
                            const tsr_engine_options *engine, const tsr_eval_options *options);

TSR_API tsr_status tsr_generate(tsr_context *context, const char *source,
                                const tsr_read_options *read, const tsr_engine_options *engine,
                                const tsr_generate_options *options);

/* How little each block, attention and MLP changes the residual stream. */
TSR_API tsr_status tsr_score(tsr_context *context, const char *source, const tsr_read_options *read,
                             const tsr_engine_options *engine);

TSR_API tsr_status tsr_drop(tsr_context *context, const char *source, const char *destination,
                            const tsr_read_options *read, const tsr_write_options *write,
                            const tsr_drop_options *options);

TSR_API tsr_status tsr_prune(tsr_context *context, const char *source, const char *destination,
                             const tsr_read_options *read, const tsr_write_options *write,
                             const tsr_prune_options *options);

TSR_API tsr_status tsr_shear(tsr_context *context, const char *source, const char *destination,
                             const tsr_read_options *read, const tsr_write_options *write,
                             const tsr_shear_options *options);
TSR_API tsr_status tsr_quantize(tsr_context *context, const char *source, const char *destination,
                                const tsr_read_options *read, const tsr_write_options *write,
                                const tsr_quantize_options *options);

/* Chooses the cuts and the types that leave the least KL divergence within a size, and makes them.
 */
TSR_API tsr_status tsr_shrink(tsr_context *context, const char *source, const char *destination,
                              const tsr_read_options *read, const tsr_write_options *write,
                              const tsr_shrink_options *options);

/* If the loss stops being finite it fails, and its error says where the last good weights are. */
TSR_API tsr_status tsr_train(tsr_context *context, const char *source, const char *destination,
                             const tsr_read_options *read, const tsr_write_options *write,
                             const tsr_train_options *options);

/* Lists what can run a model. Returns TSR_NO when a device fails its check. */
TSR_API tsr_status tsr_devices(tsr_context *context, const tsr_devices_options *options);

/* ---- Checkpoints: tensors under Hugging Face's names, whatever the layout ------------------- */

typedef struct tsr_checkpoint tsr_checkpoint;

/* Only the library makes these, so fields may be added. */
typedef struct {
    const char *name;
    const char *dtype; /* "f32", "bf16", "f8_e4m3", "i64", ... */
    size_t rank;
    const uint64_t *shape;
    uint64_t elements, bytes;
} tsr_tensor_info;

/* Reads headers only. A checkpoint may outlive the context. Whatever it lends lives until it is
 * closed. */
TSR_API tsr_status tsr_checkpoint_open(tsr_checkpoint **checkpoint, tsr_context *context,
                                       const char *source, const tsr_read_options *read);
TSR_API void tsr_checkpoint_close(tsr_checkpoint *checkpoint);

/* The text of config.json, as far as it is known. */
TSR_API const char *tsr_checkpoint_config(const tsr_checkpoint *checkpoint);

/* NULL past the last tensor. */
TSR_API const tsr_tensor_info *tsr_checkpoint_tensor(const tsr_checkpoint *checkpoint,
                                                     size_t index);

/* Copies `count` elements of a tensor, from `first` on in row-major order, as `dtype` (NULL: as
 * stored; FP8 weights that are read as a wider float have their scales applied). Threads may read
 * one checkpoint at once, each with its own context. */
TSR_API tsr_status tsr_checkpoint_read(const tsr_checkpoint *checkpoint, tsr_context *context,
                                       const char *name, const char *dtype, uint64_t first,
                                       size_t count, void *out);

#ifdef __cplusplus
}
#endif

#endif

/* Containers: named tensors in one file. They know nothing of models, and are recognised by their
 * bytes, never by their extension. */
#ifndef TSR_CONTAINER_CONTAINER_H
#define TSR_CONTAINER_CONTAINER_H

#include "base/json.h"
#include "base/str.h"
#include "tensor/table.h"

typedef struct {
    const char *path;
    /* "safetensors", "torch", "torch-legacy", "torch-unzipped", "dcp", "zero" or "gguf" */
    const char *format;
    tsr_table tensors;             /* of a training checkpoint, only the weights */
    tsr_json *metadata;            /* safetensors' __metadata__ */
    tsr_table embedded;            /* the files that Tonsor stored beside the tensors */
    const struct tsr_torch *torch; /* for the torch formats: everything else that was saved */
    const struct tsr_gguf *gguf;   /* for GGUF: its keys */
    const char *nesting;           /* the keys that led to the weights, such as "state.model" */
    tsr_strings skipped;           /* the keys that were passed over on the way */
} tsr_container;

/* Reads headers only. `path` is a file, or the folder of an unzipped torch file. */
const tsr_container *tsr_container_open(tsr_scope *sc, const char *path);
const tsr_container *tsr_container_read(tsr_scope *sc, const tsr_file *file);

/* For readers: checks a name from the file and the count so far, then adds the tensor. */
bool tsr_container_add(tsr_scope *sc, tsr_container *container, tsr_bytes name,
                       const tsr_tensor *tensor);

/* For readers: fails unless the file is as long as its header says. */
bool tsr_container_ends_at(tsr_scope *sc, const tsr_file *file, uint64_t end);

/* For readers: notes a key that was passed over. The list is for messages, and is kept short. */
void tsr_container_skip(tsr_scope *sc, tsr_container *container, const char *key);

#endif

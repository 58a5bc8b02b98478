/* Telling from a file's first bytes which reader it needs, or why none will do. */
#include "container/container.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "base/utf8.h"
#include "container/gguf.h"
#include "container/safetensors.h"
#include "container/torch.h"

enum { HEAD_BYTES = 512 };

#define MAGIC(text) text, sizeof(text) - 1
#define GGML                                                                                       \
    "a file in a GGML format from before GGUF, which Tonsor does not read",                        \
        "start from the checkpoint that it was made from"
#define FETCH_AGAIN "download the file itself, for example with `hf download ORG/NAME`"

static const struct {
    size_t offset;
    const char *magic;
    size_t size;
    const char *code, *what, *fix;
} strangers[] = {
    {0, MAGIC("version https://git-lfs"), "not-downloaded",
     "a Git LFS pointer: the weights were never downloaded",
     "run `git lfs install && git lfs pull` in the clone, or " FETCH_AGAIN},
    {0, MAGIC("../../blobs/"), "not-downloaded",
     "the text of a link into the hub's cache: the weights were never downloaded, or the link was "
     "copied without them",
     "copy the model with `cp -rL` so that links are followed, or " FETCH_AGAIN},
    {0, MAGIC("/annex/objects/"), "not-downloaded",
     "a git-annex pointer: the weights were never downloaded", "run `git annex get`"},
    {0, MAGIC("\x1F\x8B"), "archive", "gzip-compressed",
     "unpack it with `gunzip` (or `tar -xf` for a .tar.gz) and give the result"},
    {0, MAGIC("BZh"), "archive", "bzip2-compressed",
     "unpack it with `bunzip2` (or `tar -xf` for a .tar.bz2) and give the result"},
    {0,
     MAGIC("\xFD"
           "7zXZ"),
     "archive", "xz-compressed",
     "unpack it with `unxz` (or `tar -xf` for a .tar.xz) and give the result"},
    {0, MAGIC("\x5D\0\0"), "archive", "lzma-compressed",
     "unpack it with `unlzma` and give the result"},
    {0, MAGIC("\x28\xB5\x2F\xFD"), "archive", "zstd-compressed",
     "unpack it with `unzstd` and give the result"},
    {0, MAGIC("\x04\x22\x4D\x18"), "archive", "lz4-compressed",
     "unpack it with `unlz4` and give the result"},
    {0, MAGIC("\x89LZO"), "archive", "lzo-compressed",
     "unpack it with `lzop -d` and give the result"},
    {0, MAGIC("7z\xBC\xAF"), "archive", "a 7-Zip archive",
     "unpack it with `7z x` and give the result"},
    {0, MAGIC("Rar!"), "archive", "a RAR archive", "unpack it with `unrar x` and give the result"},
    {257, MAGIC("ustar"), "archive", "a tar archive",
     "unpack it with `tar -xf` and give the result (from Composer, that is composer_states.pt)"},
    {0, MAGIC("lmgg"), "unsupported", GGML},
    {0, MAGIC("fmgg"), "unsupported", GGML},
    {0, MAGIC("tjgg"), "unsupported", GGML},
    {0, MAGIC("\x89HDF"), "unsupported",
     "an HDF5 (TensorFlow or Keras) file, which Tonsor does not read",
     "get the model's safetensors or PyTorch weights"},
    {4, MAGIC("TFL3"), "unsupported", "a TensorFlow Lite model, which Tonsor does not read",
     "get the model's safetensors or PyTorch weights"},
    {0, MAGIC("\x93NUMPY"), "unsupported", "a NumPy array, which Tonsor does not read",
     "save it with safetensors.numpy.save_file"},
    {0, MAGIC("\x80"), "unsupported", "a plain Python pickle, not one that torch.save wrote",
     "if you trust it, load it in Python and save its tensors with torch.save"},
    {0, MAGIC("\x08"), "unsupported",
     "a protocol buffer, probably ONNX, which Tonsor does not read",
     "get the model's safetensors or PyTorch weights"},
};

static bool is_all_zero(tsr_bytes head)
{
    return head.at[0] == 0 && memcmp(head.at, head.at + 1, head.size - 1) == 0;
}

static bool explain_stranger(tsr_scope *sc, const tsr_file *file, tsr_bytes head)
{
    for (size_t i = 0; i < TSR_COUNT(strangers); i++) {
        if (tsr_fits(strangers[i].offset, strangers[i].size, head.size) &&
            memcmp(head.at + strangers[i].offset, strangers[i].magic, strangers[i].size) == 0) {
            tsr_fail(sc, strangers[i].code, file->path, "this is %s" TSR_FIX "%s",
                     strangers[i].what, strangers[i].fix);
            return true;
        }
    }
    return false;
}

static bool is_text(tsr_bytes head)
{
    for (size_t i = 0; i < head.size; i++)
        if (head.at[i] < ' ' && !(head.at[i] && strchr("\t\r\n", head.at[i])))
            return false;
    for (size_t cut = 0; cut < 4; cut++) /* a long file's head may end within a character */
        if ((cut == 0 || head.size > HEAD_BYTES / 2) &&
            tsr_is_utf8((tsr_bytes){head.at, head.size - cut}))
            return true;
    return false;
}

/* Whether the file starts as safetensors does, with the length of a header. */
static bool starts_with_length(tsr_bytes head)
{
    return head.size >= 8 && tsr_take_uint(&(tsr_cursor){.rest = head}, 8) <= TSR_MAX_HEADER_BYTES;
}

static void explain_text(tsr_scope *sc, const tsr_file *file, const char *text)
{
    text += strspn(text, " \t\r\n");
    if (*text == '<')
        tsr_fail(sc, "not-downloaded", file->path,
                 "this is a web page (HTML or XML), probably an error or a login form: the weights "
                 "were never downloaded" TSR_FIX FETCH_AGAIN);
    else
        tsr_fail(
            sc, "not-downloaded", file->path,
            "this is text (\"%.*s\"), perhaps a server's error message: the weights were never "
            "downloaded" TSR_FIX FETCH_AGAIN,
            (int)tsr_min(strcspn(text, "\r\n"), 120), text);
}

static void explain(tsr_scope *sc, const tsr_file *file, tsr_bytes head)
{
    enum { SMALLEST_BYTES = 16 };
    tsr_bytes text = tsr_decode_text(sc, head);
    if (head.size == 0 || is_all_zero(head))
        tsr_fail(sc, "not-downloaded", file->path,
                 "the file %s: the weights were never downloaded or written" TSR_FIX FETCH_AGAIN,
                 head.size ? "starts with nothing but zeros" : "is empty");
    else if (head.size < SMALLEST_BYTES && !is_text(text))
        tsr_fail(sc, "truncated", file->path,
                 "the file is cut short: it has only %zu bytes" TSR_FIX "download or copy it again",
                 head.size);
    else if (starts_with_length(head) && tsr_ends_with(file->path, ".safetensors"))
        tsr_fail(sc, "corrupt", file->path,
                 "the file starts as safetensors does, but its header is not JSON" TSR_FIX
                 "download or copy it again");
    else if (explain_stranger(sc, file, is_text(text) ? text : head))
        return;
    else if (is_text(text))
        explain_text(sc, file, (const char *)text.at);
    else if (tsr_ends_with(file->path, ".msgpack"))
        tsr_fail(sc, "unsupported", file->path,
                 "this is a Flax (JAX) checkpoint, which Tonsor does not read" TSR_FIX
                 "get the model's safetensors or PyTorch weights");
    else
        tsr_fail(
            sc, "unsupported", file->path,
            "expected a safetensors, torch.save or GGUF file, found one that starts with bytes "
            "%016" PRIx64 TSR_FIX
            "see what `file` makes of it; if it should be one, download or copy it again",
            __builtin_bswap64(tsr_take_uint(&(tsr_cursor){.rest = head}, tsr_min(head.size, 8))));
}

static bool load_head(tsr_scope *sc, const tsr_file *file, tsr_bytes *head)
{
    return tsr_file_load(sc, file, 0, tsr_min(file->size, HEAD_BYTES), head);
}

const tsr_container *tsr_container_read(tsr_scope *sc, const tsr_file *file)
{
    tsr_bytes head;
    if (!load_head(sc, file, &head))
        return NULL;
    tsr_container *container = TSR_NEW(sc, tsr_container);
    container->path = file->path;
    bool ok = false;
    if (tsr_torch_recognise(head))
        ok = tsr_torch_fill(sc, container, tsr_torch_open(sc, file, 0, file->size));
    else if (tsr_gguf_recognise(head))
        ok = tsr_gguf_read(sc, container, file);
    else if (tsr_safetensors_recognise(head))
        ok = tsr_safetensors_read(sc, container, file);
    else
        explain(sc, file, head);
    return ok ? container : NULL;
}

const tsr_container *tsr_container_open(tsr_scope *sc, const char *path)
{
    if (!tsr_torch_is_unzipped(sc, path)) {
        const tsr_file *file = tsr_file_open(sc, path);
        return file ? tsr_container_read(sc, file) : NULL;
    }
    tsr_container *container = TSR_NEW(sc, tsr_container);
    container->path = path;
    return tsr_torch_fill(sc, container, tsr_torch_open_unzipped(sc, path)) ? container : NULL;
}

const tsr_torch *tsr_torch_open_path(tsr_scope *sc, tsr_scope *pickle_scope, const char *path)
{
    const tsr_file *file = tsr_file_open(sc, path);
    tsr_bytes head;
    if (!file || !load_head(sc, file, &head))
        return NULL;
    if (tsr_torch_recognise(head))
        return tsr_torch_open(pickle_scope, file, 0, file->size);
    explain(sc, file, head);
    return NULL;
}

void tsr_container_skip(tsr_scope *sc, tsr_container *container, const char *key)
{
    if (container->skipped.count < TSR_MAX_FINDINGS)
        TSR_PUSH(sc, &container->skipped, tsr_substring(sc, key, strnlen(key, TSR_MAX_NAME_BYTES)));
}

bool tsr_container_add(tsr_scope *sc, tsr_container *container, tsr_bytes name,
                       const tsr_tensor *tensor)
{
    if (name.size > TSR_MAX_NAME_BYTES)
        return tsr_fail(sc, "limit", container->path,
                        "a tensor's name has %zu bytes; the limit is %d", name.size,
                        TSR_MAX_NAME_BYTES);
    if (container->tensors.count == TSR_MAX_TENSORS)
        return tsr_fail(sc, "limit", container->path, "there are more than %d tensors",
                        TSR_MAX_TENSORS);
    const char *text = tsr_substring(sc, name.at, name.size);
    if (strlen(text) != name.size || !tsr_is_utf8(name))
        return tsr_fail(sc, "corrupt", container->path,
                        "the name of tensor %s has a NUL or is not UTF-8", text);
    return tsr_table_add(sc, &container->tensors, text, tensor) ||
           tsr_fail(sc, "duplicate-tensor", container->path, "tensor %s is there twice", text);
}

bool tsr_container_ends_at(tsr_scope *sc, const tsr_file *file, uint64_t end)
{
    uint64_t size = file->size;
    if (end > size)
        return tsr_fail(sc, "truncated", file->path,
                        "the file is cut short by %" PRIu64 " bytes: its header describes %" PRIu64
                        " and it has %" PRIu64 TSR_FIX "download or copy the file again",
                        end - size, end, size);
    return end == size ||
           tsr_fail(sc, "too-long", file->path,
                    "the file is too long by %" PRIu64 " bytes: its header describes %" PRIu64
                    " and it has %" PRIu64 ", as after a download that was resumed wrongly" TSR_FIX
                    "delete the file, then download or copy it again",
                    size - end, end, size);
}

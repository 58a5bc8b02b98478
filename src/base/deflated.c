/* Files whose bytes are a deflate stream inside another file. Deflate cannot seek and tensors are
 * read in any order, so the stream is inflated once into a temporary file that has no name. */
#include "base/deflated.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"

enum { CHUNK_BYTES = 256 << 10 };

struct tsr_deflated {
    const tsr_file *packed;
    uint64_t offset, packed_size;
    const char *folder, *template;
    pthread_mutex_t lock;
    int fd; /* -1 until inflated */
};

static void release(void *resource)
{
    struct tsr_deflated *deflated = resource;
    if (deflated->fd >= 0)
        close(deflated->fd);
    pthread_mutex_destroy(&deflated->lock);
}

const tsr_file *tsr_file_deflated(tsr_scope *sc, const tsr_file *packed, uint64_t offset,
                                  uint64_t packed_size, uint64_t size)
{
    const char *folder = tsr_temporary_folder();
    struct tsr_deflated *deflated = TSR_NEW(sc, struct tsr_deflated);
    *deflated = (struct tsr_deflated){.packed = packed,
                                      .offset = offset,
                                      .packed_size = packed_size,
                                      .folder = tsr_format(sc, "%s", folder),
                                      .template = tsr_format(sc, "%s/tonsor-XXXXXX", folder),
                                      .fd = -1};
    pthread_mutex_init(&deflated->lock, NULL);
    tsr_defer(sc, release, deflated);

    tsr_file *file = TSR_NEW(sc, tsr_file);
    *file = (tsr_file){.path = packed->path,
                       .size = size,
                       .identity = tsr_hash(packed->identity, &offset, sizeof offset),
                       .fd = -1,
                       .deflated = deflated};
    return file;
}

const tsr_file *tsr_deflated_source(const tsr_file *file)
{
    return file->deflated->packed;
}

/* `buffers` is two chunks: one for input, one for output. */
static bool inflate_into(tsr_scope *sc, const tsr_file *file, z_stream *z, uint8_t *buffers, int fd)
{
    const struct tsr_deflated *deflated = file->deflated;
    int status = Z_OK;
    while (status == Z_OK && z->total_out <= file->size) {
        if (z->avail_in == 0) {
            z->next_in = buffers;
            z->avail_in = (uInt)tsr_min(CHUNK_BYTES, deflated->packed_size - z->total_in);
            if (!tsr_file_read(sc, deflated->packed, deflated->offset + z->total_in, z->avail_in,
                               buffers))
                return false;
        }
        uint64_t before = z->total_out;
        z->next_out = buffers + CHUNK_BYTES;
        z->avail_out = CHUNK_BYTES;
        status = inflate(z, Z_NO_FLUSH);
        if (!tsr_write_at(fd, before, buffers + CHUNK_BYTES, z->total_out - before))
            return tsr_fail_errno(sc, deflated->folder, "inflate a record into $TMPDIR");
        if (!tsr_keep_going(sc))
            return false;
    }
    return (status == Z_STREAM_END && z->total_out == file->size) ||
           tsr_fail(sc, "corrupt", file->path,
                    "the compressed record at offset %" PRIu64 " does not inflate to its %" PRIu64
                    " bytes" TSR_FIX "download or copy the file again",
                    deflated->offset, file->size);
}

static int inflate_to_temporary(tsr_scope *sc, const tsr_file *file, uint8_t *buffers)
{
    char *name = strncpy((char *)buffers, file->deflated->template, CHUNK_BYTES);
    int fd = mkostemp(name, O_CLOEXEC);
    if (fd < 0) {
        tsr_fail_errno(sc, file->deflated->folder, "inflate a record into $TMPDIR");
        return -1;
    }
    unlink(name);
    z_stream z = {0};
    bool ok = inflateInit2(&z, -MAX_WBITS) == Z_OK;
    if (!ok)
        tsr_context_out_of_memory(tsr_scope_context(sc));
    ok = ok && inflate_into(sc, file, &z, buffers, fd);
    inflateEnd(&z);
    if (!ok)
        close(fd);
    return ok ? fd : -1;
}

int tsr_deflated_fd(tsr_scope *sc, const tsr_file *file)
{
    struct tsr_deflated *deflated = file->deflated;
    uint8_t *buffers = tsr_scratch(sc, (size_t)2 * CHUNK_BYTES);
    pthread_mutex_lock(&deflated->lock);
    if (deflated->fd < 0)
        deflated->fd = inflate_to_temporary(sc, file, buffers);
    int fd = deflated->fd;
    pthread_mutex_unlock(&deflated->lock);
    tsr_scratch_release(sc, buffers);
    return fd;
}

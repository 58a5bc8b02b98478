/* Filling one planned file. This is where the bytes move. */
#include "container/plan.h"

#include <errno.h>
#include <fcntl.h>
#include <libdeflate.h>
#include <stdatomic.h>
#include <sys/statfs.h>
#include <unistd.h>
#include <zlib.h>

#include "base/context.h"
#include "tensor/sweep.h"

enum { WRITEBACK_BYTES = 32 << 20, BLOCK_BYTES = 4096 };

typedef struct {
    const tsr_output *out;
    const char *path;
    int fd;
    bool sync, remote;
    atomic_bool no_kernel_copy;
    _Atomic uint32_t *crcs; /* [segments] */
} filling;

/* NFS, SMB and Ceph can copy on the server. */
static bool is_remote(int fd)
{
    struct statfs volume;
    uint32_t type = fstatfs(fd, &volume) == 0 ? (uint32_t)volume.f_type : 0;
    return type == 0x6969 || type == 0xFE534D42 || type == 0xFF534D42 || type == 0x00C36400;
}

/* The kernel is asked only where it may move nothing: on a server, or by sharing whole blocks.
 * Where it has to copy, it does so under the output's lock, and two workers that read and write are
 * faster.
 *
 * Any failure just leaves the chunk to the plain path, which knows how to report a real one. */
static bool copy_in_kernel(filling *f, tsr_chunk chunk, uint64_t offset, size_t size)
{
    uint64_t source;
    if (atomic_load(&f->no_kernel_copy) || !tsr_tensor_extent(chunk.tensor, &source) ||
        chunk.tensor->file->deflated)
        return false;
    off_t from = (off_t)(source + chunk.first * tsr_element_bytes(chunk.tensor)),
          to = (off_t)offset;
    if (!f->remote && (from | to) % BLOCK_BYTES)
        return false;
    while (size) {
        ssize_t copied = copy_file_range(chunk.tensor->file->fd, &from, f->fd, &to, size, 0);
        if (copied <= 0) {
            atomic_store(&f->no_kernel_copy, true);
            return false;
        }
        size -= (size_t)copied;
    }
    return true;
}

/* A CRC is linear: the whole's is the XOR of each chunk's, shifted past the bytes that follow it.
 * So chunks may finish in any order. */
static void add_to_crc(filling *f, tsr_chunk chunk, const void *bytes, size_t size)
{
    uint64_t after =
        (chunk.tensor->count - chunk.first - chunk.count) * tsr_element_bytes(chunk.tensor);
    uLong shifted = crc32_combine(libdeflate_crc32(0, bytes, size), 0, (z_off_t)after);
    atomic_fetch_xor(&f->crcs[chunk.index], (uint32_t)shifted);
}

static bool fill_chunk(tsr_scope *sc, void *arg, tsr_chunk chunk)
{
    filling *f = arg;
    const tsr_segment *segment = &f->out->segments.at[chunk.index];
    size_t size = chunk.count * tsr_element_bytes(chunk.tensor);
    uint64_t offset = segment->offset + chunk.first * tsr_element_bytes(chunk.tensor);

    if (segment->crc_offsets[0] || !copy_in_kernel(f, chunk, offset, size)) {
        void *bytes = tsr_chunk_read(sc, chunk);
        if (!bytes)
            return false;
        if (segment->crc_offsets[0])
            add_to_crc(f, chunk, bytes, size);
        bool ok = tsr_write_at(f->fd, offset, bytes, size) || tsr_fail_errno(sc, f->path, "write");
        tsr_scratch_release(sc, bytes);
        if (!ok)
            return false;
    }

    /* Keep the disk busy with the window behind us, so that the final flush has little left. */
    uint64_t window = (offset + size) / WRITEBACK_BYTES;
    if (f->sync && window >= 2 && window != offset / WRITEBACK_BYTES)
        sync_file_range(f->fd, (off_t)((window - 2) * WRITEBACK_BYTES), WRITEBACK_BYTES,
                        SYNC_FILE_RANGE_WRITE);
    return true;
}

static bool write_crcs(tsr_scope *sc, const filling *f)
{
    for (size_t i = 0; i < f->out->segments.count; i++) {
        const tsr_segment *segment = &f->out->segments.at[i];
        uint32_t crc = atomic_load(&f->crcs[i]);
        for (size_t k = 0; k < TSR_COUNT(segment->crc_offsets) && segment->crc_offsets[k]; k++)
            if (!tsr_write_at(f->fd, segment->crc_offsets[k], &crc, sizeof crc))
                return tsr_fail_errno(sc, f->path, "write");
    }
    return true;
}

static bool fill(tsr_scope *sc, void *arg)
{
    filling *f = arg;
    /* Reserving the blocks finds a full disk early and speeds the writes. Not everyone can. */
    if (f->out->size && fallocate(f->fd, 0, 0, (off_t)f->out->size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        return tsr_fail_errno(sc, f->path, "reserve space");

    tsr_tensors tensors = {0};
    TSR_EACH(const tsr_segment, segment, &f->out->segments)
        TSR_PUSH(sc, &tensors, segment->tensor);
    f->crcs = tsr_alloc(sc, tensors.count, sizeof *f->crcs);
    return tsr_sweep(sc, &tensors, fill_chunk, f) && write_crcs(sc, f) &&
           (!f->sync || fsync(f->fd) == 0 || tsr_fail_errno(sc, f->path, "flush to disk"));
}

bool tsr_output_write(tsr_scope *sc, const tsr_output *out, const char *path, bool sync)
{
    filling f = {.out = out, .path = path, .sync = sync};
    f.fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (f.fd < 0)
        return tsr_fail_errno(sc, path, "create the file");
    f.remote = is_remote(f.fd);
    /* NFS reports failed writes on close, so that is not left to the scope. */
    bool ok = tsr_scope_run(sc, fill, &f);
    return close(f.fd) == 0 ? ok : ok && tsr_fail_errno(sc, path, "write");
}

/* Keeping activations between blocks. */
#include "engine/stream.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/context.h"

bool tsr_stream_open(tsr_scope *sc, tsr_stream *stream, size_t width, size_t rows,
                     const char *folder)
{
    *stream = (tsr_stream){tsr_rows_new(sc, width, folder ? TSR_BATCH_ROWS : rows),
                           {.path = folder, .size = tsr_rows_bytes(width, rows), .fd = -1}};
    if (!folder)
        return true;
    char *name = tsr_format(sc, "%s/tonsor-XXXXXX", folder);
    stream->spill.fd = mkostemp(name, O_CLOEXEC);
    if (stream->spill.fd < 0)
        return tsr_fail_errno(sc, folder, "make a scratch file");
    unlink(name);
    tsr_defer_close(sc, stream->spill.fd);
    tsr_note(sc, "spilling", folder, "%s of activations do not fit in --memory, and are kept here",
             tsr_size_text(sc, stream->spill.size));
    return true;
}

static uint64_t bytes_of(const tsr_stream *stream, size_t rows)
{
    return rows * stream->rows.stride * sizeof(float);
}

bool tsr_stream_get(tsr_scope *sc, const tsr_stream *stream, size_t first, size_t count,
                    tsr_rows *batch)
{
    bool spilled = stream->spill.fd >= 0;
    *batch = (tsr_rows){tsr_row_at(stream->rows, spilled ? 0 : first), stream->rows.stride};
    return !spilled || tsr_file_read(sc, &stream->spill, bytes_of(stream, first),
                                     bytes_of(stream, count), batch->at);
}

bool tsr_stream_put(tsr_scope *sc, const tsr_stream *stream, size_t first, size_t count)
{
    return stream->spill.fd < 0 ||
           tsr_write_at(stream->spill.fd, bytes_of(stream, first), stream->rows.at,
                        bytes_of(stream, count)) ||
           tsr_fail_errno(sc, stream->spill.path, "write the scratch file");
}

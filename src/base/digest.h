/* The checksums that checkpoints are published with. */
#ifndef TSR_BASE_DIGEST_H
#define TSR_BASE_DIGEST_H

#include "base/file.h"

typedef enum {
    TSR_MD5,      /* Meta's checklist.chk */
    TSR_SHA256,   /* the hub's large files */
    TSR_GIT_SHA1, /* the hub's small files: SHA-1 of "blob <size>\0" and the content */
} tsr_digest_kind;

enum { TSR_DIGEST_HEX_BYTES = 65 };

/* A digest of `size` bytes that come in pieces. Adding allocates nothing; a failure shows at the
 * end, which gives lower-case hexadecimal. `path` is for messages. */
typedef struct tsr_digest tsr_digest;
tsr_digest *tsr_digest_start(tsr_scope *sc, tsr_digest_kind kind, uint64_t size);
void tsr_digest_add(tsr_digest *digest, const void *bytes, size_t size);
bool tsr_digest_end(tsr_scope *sc, tsr_digest *digest, const char *path,
                    char hex[TSR_DIGEST_HEX_BYTES]);

/* Adds a whole file, advancing the progress count. */
bool tsr_digest_add_file(tsr_scope *sc, tsr_digest *digest, const tsr_file *file);

/* Reads the whole file, advancing the progress count, and gives lower-case hexadecimal. */
bool tsr_file_digest(tsr_scope *sc, const tsr_file *file, tsr_digest_kind kind,
                     char hex[TSR_DIGEST_HEX_BYTES]);

/* A CRC-32 is linear: the whole's is the XOR of what this gives for each piece, in any order. */
uint32_t tsr_crc_of_piece(const void *bytes, size_t size, uint64_t bytes_after);

#endif

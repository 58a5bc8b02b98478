/* Digests through libcrypto, and CRCs. */
#include "base/digest.h"

#include <libdeflate.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <zlib.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/str.h"

enum { CHUNK_BYTES = 512 << 10 };

struct tsr_digest {
    const EVP_MD *method;
    EVP_MD_CTX *state;
    bool computed;
};

static void free_state(void *state)
{
    EVP_MD_CTX_free(state);
}

tsr_digest *tsr_digest_start(tsr_scope *sc, tsr_digest_kind kind, uint64_t size)
{
    tsr_digest *digest = TSR_NEW(sc, tsr_digest);
    digest->method = kind == TSR_MD5 ? EVP_md5() : kind == TSR_SHA256 ? EVP_sha256() : EVP_sha1();
    digest->state = tsr_defer(sc, free_state, EVP_MD_CTX_new());
    digest->computed = EVP_DigestInit_ex(digest->state, digest->method, NULL);
    if (kind == TSR_GIT_SHA1) {
        const char *header = tsr_format(sc, "blob %" PRIu64, size);
        tsr_digest_add(digest, header, strlen(header) + 1);
    }
    return digest;
}

void tsr_digest_add(tsr_digest *digest, const void *bytes, size_t size)
{
    digest->computed = digest->computed && EVP_DigestUpdate(digest->state, bytes, size);
}

bool tsr_digest_add_file(tsr_scope *sc, tsr_digest *digest, const tsr_file *file)
{
    void *chunk = tsr_scratch(sc, CHUNK_BYTES);
    bool ok = true;
    for (uint64_t at = 0; ok && digest->computed && at < file->size; at += CHUNK_BYTES) {
        size_t size = tsr_min(CHUNK_BYTES, file->size - at);
        ok = tsr_file_read(sc, file, at, size, chunk) && tsr_progress_advance(sc, size);
        if (ok)
            tsr_digest_add(digest, chunk, size);
    }
    tsr_scratch_release(sc, chunk);
    return ok;
}

bool tsr_digest_end(tsr_scope *sc, tsr_digest *digest, const char *path,
                    char hex[TSR_DIGEST_HEX_BYTES])
{
    unsigned char value[EVP_MAX_MD_SIZE];
    unsigned length;
    if (!digest->computed || !EVP_DigestFinal_ex(digest->state, value, &length))
        return tsr_fail(sc, "io", path, "this system's libcrypto cannot compute %s",
                        EVP_MD_name(digest->method));
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", value[i]);
    return true;
}

bool tsr_file_digest(tsr_scope *sc, const tsr_file *file, tsr_digest_kind kind,
                     char hex[TSR_DIGEST_HEX_BYTES])
{
    tsr_digest *digest = tsr_digest_start(sc, kind, file->size);
    return tsr_digest_add_file(sc, digest, file) && tsr_digest_end(sc, digest, file->path, hex);
}

uint32_t tsr_crc_of_piece(const void *bytes, size_t size, uint64_t bytes_after)
{
    return (uint32_t)crc32_combine(libdeflate_crc32(0, bytes, size), 0, (z_off_t)bytes_after);
}

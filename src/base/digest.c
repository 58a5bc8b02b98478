/* File digests, through libcrypto. */
#include "base/digest.h"

#include <openssl/evp.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/str.h"

enum { CHUNK_BYTES = 512 << 10 };

static void free_state(void *state)
{
    EVP_MD_CTX_free(state);
}

bool tsr_file_digest(tsr_scope *sc, const tsr_file *file, tsr_digest_kind kind,
                     char hex[TSR_DIGEST_HEX_BYTES])
{
    const EVP_MD *method = kind == TSR_MD5      ? EVP_md5()
                           : kind == TSR_SHA256 ? EVP_sha256()
                                                : EVP_sha1();
    EVP_MD_CTX *state = tsr_defer(sc, free_state, EVP_MD_CTX_new());
    bool computed = EVP_DigestInit_ex(state, method, NULL);
    if (kind == TSR_GIT_SHA1) {
        const char *header = tsr_format(sc, "blob %" PRIu64, file->size);
        computed = computed && EVP_DigestUpdate(state, header, strlen(header) + 1);
    }

    void *chunk = tsr_scratch(sc, CHUNK_BYTES);
    bool read = true;
    for (uint64_t at = 0; read && computed && at < file->size; at += CHUNK_BYTES) {
        size_t size = tsr_min(CHUNK_BYTES, file->size - at);
        read = tsr_file_read(sc, file, at, size, chunk) && tsr_progress_advance(sc, size);
        computed = !read || EVP_DigestUpdate(state, chunk, size);
    }
    tsr_scratch_release(sc, chunk);

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length;
    if (!computed || !EVP_DigestFinal_ex(state, digest, &length))
        return tsr_fail(sc, "io", file->path, "this system's libcrypto cannot compute %s",
                        EVP_MD_name(method));
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return read;
}

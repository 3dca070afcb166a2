#include "formats/checksum.h"

#include <string.h>

#include "base/library.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

/* OpenSSL's EVP functions. Their types are opaque, so its headers are not needed. */
typedef struct Crypto {
    const void *(*sha1)(void), *(*sha256)(void);
    void *(*create)(void);
    void (*destroy)(void *context);
    int (*begin)(void *context, const void *kind, void *engine);
    int (*add)(void *context, const void *data, size_t size);
    int (*end)(void *context, uint8_t *digest, unsigned *size);
} Crypto;

static bool load_crypto(Crypto *crypto, Error *err) {
    static const char *const files[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1", NULL};
    const Library library = {files, "Verifying downloads needs libcrypto: install libssl3 (Debian) or openssl "
                                    "(conda-forge)."};
    const LibrarySymbol symbols[] = {
        {"EVP_sha1", &crypto->sha1},           {"EVP_sha256", &crypto->sha256},
        {"EVP_MD_CTX_new", &crypto->create},   {"EVP_MD_CTX_free", &crypto->destroy},
        {"EVP_DigestInit_ex", &crypto->begin}, {"EVP_DigestUpdate", &crypto->add},
        {"EVP_DigestFinal_ex", &crypto->end},
    };
    return library_load(&library, symbols, COUNT(symbols), err);
}

bool is_checksum(const char *name) {
    const size_t digits = strspn(name, "0123456789abcdef");
    return name[digits] == '\0' && (digits == SHA1_DIGITS || digits == SHA256_DIGITS);
}

static bool digest_file(Arena *scratch, const char *path, bool as_git, uint8_t *digest, Error *err) {
    Crypto crypto;
    Bytes content;
    if (!load_crypto(&crypto, err) || !file_map(scratch, path, &content, err)) return false;
    const char *header = arena_printf(scratch, "blob %zu", content.size); /* git hashes it first, with its NUL */
    void *context = crypto.create();
    const bool ok = context && crypto.begin(context, as_git ? crypto.sha1() : crypto.sha256(), NULL) &&
                    crypto.add(context, header, as_git ? strlen(header) + 1 : 0) &&
                    crypto.add(context, content.data, content.size) && crypto.end(context, digest, NULL);
    crypto.destroy(context);
    return ok || system_error(err, "libcrypto could not compute the checksum of %s.", path);
}

const char *file_checksum(Arena *arena, const char *path, const char *like, Error *err) {
    REQUIRE(is_checksum(like));
    const size_t digits = strlen(like);
    uint8_t digest[SHA256_DIGITS / 2] = {0};
    Arena *scratch = arena_new();
    const bool ok = digest_file(scratch, path, digits == SHA1_DIGITS, digest, err);
    arena_free(scratch);
    if (!ok) return NULL;
    char *text = arena_alloc(arena, digits + 1);
    for (size_t i = 0; i < digits / 2; i++) snprintf(text + 2 * i, sizeof "ff", "%02x", digest[i]);
    return text;
}

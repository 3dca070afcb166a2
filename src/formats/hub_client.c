#include "formats/hub_client.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/input.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/checksum.h"

enum { COMMIT_LENGTH = 40, LONGEST_NAME = 200, ANNOUNCED_BYTES = 1000000, SECONDS_BETWEEN_NOTES = 10 };

bool hub_is_plain_name(const char *name, size_t length) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    return length > 0 && length <= LONGEST_NAME && name[0] != '.' && strspn(name, allowed) >= length;
}

bool hub_is_commit(const char *text) {
    return strlen(text) == COMMIT_LENGTH && strspn(text, "0123456789abcdef") == COMMIT_LENGTH;
}

/* ---- The environment, read as huggingface_hub reads it ---- */

static const char *path_setting(Arena *arena, const char *name, const char *otherwise) {
    const char *path = environment_text(name) ? environment_text(name) : otherwise, *home = environment_text("HOME");
    return home && text_starts_with(path, "~/") ? path_join(arena, home, path + 2) : path;
}

static bool switch_setting(const char *name) {
    static const char *const truths[] = {"1", "on", "yes", "true"};
    const char *text = environment_text(name);
    for (size_t i = 0; text && i < COUNT(truths); i++) {
        if (strcasecmp(text, truths[i]) == 0) return true;
    }
    return false;
}

static bool timeout_setting(const char *name, long *seconds, Error *err) {
    const char *text = environment_text(name);
    char *end = "";
    const double value = text ? strtod(text, &end) : 10;
    if (*end || !(value > 0)) return user_error(err, "%s is '%s', but must be a number of seconds.", name, text);
    *seconds = (long)ceil(fmin(value, 30000)); /* libcurl keeps some timeouts in 16 bits */
    return true;
}

static const char *token_setting(Arena *arena, const char *home) {
    if (switch_setting("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return NULL;
    const char *text = environment_text("HF_TOKEN");
    if (!text) text = environment_text("HUGGING_FACE_HUB_TOKEN");
    if (!text) {
        const char *path = path_setting(arena, "HF_TOKEN_PATH", path_join(arena, home, "token"));
        Bytes file;
        Error absent;
        if (!input_text(arena, path, MAX_TEXT_FILE_BYTES, &file, &absent)) return NULL;
        text = file.data;
    }
    text += strspn(text, " \t\r\n");
    return *text ? arena_strndup(arena, text, strcspn(text, " \t\r\n")) : NULL;
}

bool hub_client_init(Arena *arena, const char *repository, HubClient *client, Error *err) {
    const char *caches = path_setting(arena, "XDG_CACHE_HOME", "~/.cache");
    const char *home = path_setting(arena, "HF_HOME", path_join(arena, caches, "huggingface"));
    const char *cache = path_setting(arena, "HUGGINGFACE_HUB_CACHE", path_join(arena, home, "hub"));
    cache = path_setting(arena, "HF_HUB_CACHE", cache);
    if (cache[0] == '~') return user_error(err, "the cache of the hub has no place.\nSet HOME or HF_HOME.");

    const int owner_length = (int)strcspn(repository, "/");
    const char *name = arena_printf(arena, "models--%.*s--%s", owner_length, repository, repository + owner_length + 1);
    const char *endpoint = environment_text("HF_ENDPOINT") ? environment_text("HF_ENDPOINT") : "https://huggingface.co";
    *client = (HubClient){
        .arena = arena,
        .repository = repository,
        .endpoint = endpoint,
        .token = token_setting(arena, home),
        .folder = path_join(arena, cache, name),
        .locks = arena_printf(arena, "%s/.locks/%s", cache, name),
        .offline = switch_setting("HF_HUB_OFFLINE") || switch_setting("TRANSFORMERS_OFFLINE"),
    };
    return timeout_setting("HF_HUB_ETAG_TIMEOUT", &client->head_timeout, err) &&
           timeout_setting("HF_HUB_DOWNLOAD_TIMEOUT", &client->download_timeout, err);
}

/* ---- Requests ---- */

/* ERROR_SYSTEM marks what is worth another try. */
static bool status_error(const HubClient *client, long status, Error *err) {
    if (status == 401 || status == 403) {
        return user_error(err,
                          "%s answered %ld: the name is unknown, private or gated.\nCheck the name, or set HF_TOKEN "
                          "to a token that may read it.",
                          client->endpoint, status);
    }
    const bool passing = status >= 500 || status == 408 || status == 429;
    error_set(err, passing ? ERROR_SYSTEM : ERROR_USER, "%s answered %ld.", client->endpoint, status);
    return false;
}

/* Pauses and returns true if a request that has failed `failures` times should be made again. */
static bool try_again(const Error *err, int failures, int attempts) {
    if (err->kind != ERROR_SYSTEM || failures >= attempts) return false;
    usleep(100000U << (2 * (failures - 1))); /* 0.1, 0.4, 1.6 s */
    return true;
}

static bool read_entry(const HubClient *client, const HttpResponse *response, HubEntry *entry, Error *err) {
    const char *commit = http_header(response, "x-repo-commit");
    entry->commit = commit && hub_is_commit(commit) ? commit : NULL;
    if (response->status == 404) return true;
    if (response->status >= 400) return status_error(client, response->status, err);

    /* A large file lies on another host, and the redirect to it describes it. */
    const char *etag = http_header(response, "x-linked-etag"), *size = http_header(response, "x-linked-size");
    if (!etag) etag = http_header(response, "etag");
    if (!size) size = http_header(response, "content-length");
    if (etag && text_starts_with(etag, "W/")) etag += 2;
    if (etag && *etag == '"') etag = arena_strndup(client->arena, etag + 1, strcspn(etag + 1, "\""));
    if (!entry->commit || !etag || !hub_is_plain_name(etag, strlen(etag))) {
        return user_error(err, "%s gave no valid commit and ETag.\nCheck HF_ENDPOINT and the proxy.", entry->url);
    }
    entry->exists = true;
    entry->etag = etag;
    entry->size = size ? strtoll(size, NULL, 10) : -1;
    return true;
}

static const char *url_of(const HubClient *client, const char *revision, const char *file) {
    Arena *arena = client->arena;
    const char *url = arena_printf(arena, "%s/resolve/", path_join(arena, client->endpoint, client->repository));
    for (const char *slash = strchr(revision, '/'); slash; slash = strchr(revision, '/')) {
        url = arena_printf(arena, "%s%.*s%%2F", url, (int)(slash - revision), revision);
        revision = slash + 1;
    }
    return arena_printf(arena, "%s%s/%s", url, revision, file);
}

bool hub_client_look_up(HubClient *client, const char *revision, const char *file, int attempts, HubEntry *entry,
                        Error *err) {
    if (!client->http) client->http = http_open(client->arena, client->endpoint, client->token, err);
    if (!client->http) return false;
    *entry = (HubEntry){.url = url_of(client, revision, file)};
    const HttpRequest request = {entry->url, client->head_timeout, .enough = "x-linked-size"};
    for (int failures = 1;; failures++) {
        HttpResponse response;
        if (http_send(client->http, &request, &response, err) && read_entry(client, &response, entry, err)) return true;
        if (!try_again(err, failures, attempts)) return false;
    }
}

/* ---- Folders ---- */

typedef struct Listing {
    Arena *arena;
    LIST(char) text;
} Listing;

static bool receive_listing(const HttpResponse *response, Bytes piece, void *context, Error *err) {
    enum { MOST_BYTES = 1 << 22 };
    Listing *listing = context;
    for (size_t i = 0; i < piece.size; i++) LIST_PUSH(listing->arena, listing->text, piece.data[i]);
    return listing->text.count <= MOST_BYTES || user_error(err, "the list of files is too long.");
}

static const Json *request_listing(HubClient *client, const char *url, Error *err) {
    Listing listing = {client->arena};
    const HttpRequest request = {url, client->head_timeout, receive_listing, &listing};
    HttpResponse response;
    if (!http_send(client->http, &request, &response, err)) return NULL;
    if (response.status == 200 && listing.text.count > 0) {
        return json_owned(client->arena, json_parse(listing.text.items, (size_t)listing.text.count, NULL, err));
    }
    status_error(client, response.status, err);
    return NULL;
}

bool hub_client_list(HubClient *client, const char *commit, const char *folder, StringList *names) {
    enum { ATTEMPTS = 2 };
    REQUIRE(client->http); /* the commit was looked up */
    Arena *arena = client->arena;
    const char *path = arena_printf(arena, "api/models/%s/tree/%s/%s", client->repository, commit, folder);
    const Json *list = NULL;
    Error err = {0};
    for (int failures = 1; !list; failures++) {
        list = request_listing(client, path_join(arena, client->endpoint, path), &err);
        if (!list && !try_again(&err, failures, ATTEMPTS)) return false;
    }
    const char *prefix = arena_printf(arena, "%s/", folder);
    for (size_t i = 0; i < json_length(list); i++) {
        const char *file = json_get_string(json_object_array_get_idx(list, i), "path");
        if (file && text_starts_with(file, prefix)) LIST_PUSH(arena, *names, file + strlen(prefix));
    }
    return json_object_is_type(list, json_type_array);
}

/* ---- Downloads ---- */

typedef struct Download {
    const char *file, *path;
    int descriptor;
    int64_t size, received;
    bool begun;       /* the current response has given a piece */
    bool interrupted; /* by the caller, so no further try follows */
    double noted_at;
} Download;

/* A server that ignores the range sends the file from its start. */
static bool begin_body(Download *download, const HttpResponse *response, Error *err) {
    download->begun = true;
    if (response->status == 206) {
        const char *range = http_header(response, "content-range");
        if (range && strtoll(range + strcspn(range, " "), NULL, 10) == download->received) return true;
        download->received = 0;
        return system_error(err, "the server sent another range than was asked for.");
    }
    download->received = 0;
    return ftruncate(download->descriptor, 0) == 0 || errno_error(err, "write", download->path);
}

static bool receive_piece(const HttpResponse *response, Bytes piece, void *context, Error *err) {
    Download *download = context;
    download->interrupted = interrupted(err);
    if (download->interrupted) return false;
    if (!download->begun && !begin_body(download, response, err)) return false;
    if (download->size >= 0 && download->received + (int64_t)piece.size > download->size) {
        download->received = 0;
        return system_error(err, "the server sent more than the %lld bytes it announced.", (long long)download->size);
    }
    for (size_t done = 0; done < piece.size;) {
        const ssize_t written = pwrite(download->descriptor, piece.data + done, piece.size - done, download->received);
        if (written < 0) return errno_error(err, "write", download->path);
        done += (size_t)written;
        download->received += written;
    }
    if (seconds_now() - download->noted_at >= SECONDS_BETWEEN_NOTES) {
        download->noted_at = seconds_now();
        log_info("%s: %s so far", download->file, human_bytes((double)download->received).text);
    }
    return true;
}

static bool request_rest(HubClient *client, const HubEntry *entry, Download *download, Error *err) {
    if (ftruncate(download->descriptor, download->received) != 0) return errno_error(err, "write", download->path);
    if (download->received == download->size) return true;
    download->begun = false;
    const HttpRequest request = {entry->url, client->download_timeout, receive_piece, download, download->received};
    HttpResponse response;
    if (!http_send(client->http, &request, &response, err)) return false;
    if (response.status / 100 != 2) return status_error(client, response.status, err);
    if (download->size < 0 || download->received == download->size) return true;
    return system_error(err, "the server sent %lld of %lld bytes.", (long long)download->received,
                        (long long)download->size);
}

/* Only tries that bring nothing new count as failures, so a long download survives any number of breaks. */
static bool request_all(HubClient *client, const HubEntry *entry, Download *download, Error *err) {
    int64_t furthest = download->received;
    for (int failures = 1; !request_rest(client, entry, download, err); failures++) {
        if (download->received > furthest) failures = 1;
        furthest = max_i64(furthest, download->received);
        if (!download->interrupted && try_again(err, failures, HUB_ATTEMPTS)) continue;
        if (download->received == 0) unlink(download->path);
        return false;
    }
    return fsync(download->descriptor) == 0 || errno_error(err, "write", download->path);
}

/* The hub's ETag is the content's checksum. What fails it is fetched once more from its start, since the fault may lie
 * in what an earlier run left. */
static bool request_verified(HubClient *client, const HubEntry *entry, Download *download, Error *err) {
    if (!is_checksum(entry->etag)) {
        log_warning("%s gave no checksum for %s, so it cannot be verified.", client->endpoint, download->file);
        return request_all(client, entry, download, err);
    }
    const char *found = NULL;
    for (int tries = 0; tries < 2; tries++, download->received = 0) {
        if (!request_all(client, entry, download, err)) return false;
        found = file_checksum(client->arena, download->path, entry->etag, err);
        if (!found) return false;
        if (strcmp(found, entry->etag) == 0) return true;
    }
    unlink(download->path);
    return system_error(err,
                        "it arrived damaged twice: its checksum is %s, but should be %s.\n"
                        "Check HF_ENDPOINT, the proxy and the disk.",
                        found, entry->etag);
}

static bool download_blob(HubClient *client, const char *file, const HubEntry *entry, const char *blob, Error *err) {
    Download download = {file, arena_printf(client->arena, "%s.incomplete", blob), .size = entry->size};
    download.descriptor = open(download.path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (download.descriptor < 0) return errno_error(err, "write", download.path);
    const int64_t kept = lseek(download.descriptor, 0, SEEK_END);
    download.received = kept <= entry->size ? max_i64(kept, 0) : 0;
    download.noted_at = seconds_now();
    if (entry->size >= ANNOUNCED_BYTES) {
        log_info("downloading %s of %s (%s)", file, client->repository, human_bytes((double)entry->size).text);
    }
    const bool ok = request_verified(client, entry, &download, err);
    close(download.descriptor);
    return ok && (rename(download.path, blob) == 0 || errno_error(err, "write", blob));
}

bool hub_client_download(HubClient *client, const char *file, const HubEntry *entry, Error *err) {
    Arena *arena = client->arena;
    const char *blob = arena_printf(arena, "%s/blobs/%s", client->folder, entry->etag);
    if (!directory_create(path_parent(arena, blob), err) || !directory_create(client->locks, err)) return false;

    /* The lock is the one that huggingface_hub takes. */
    const char *lock_path = arena_printf(arena, "%s/%s.lock", client->locks, entry->etag);
    const int lock = file_lock(lock_path, arena_printf(arena, "waiting for another process to download %s", file));
    if (lock < 0) return errno_error(err, "write", lock_path);
    const bool ok = path_exists(blob) || download_blob(client, file, entry, blob, err);
    close(lock);
    return ok;
}

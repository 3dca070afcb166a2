/* A repository's folder in the cache is laid out as huggingface_hub does it:
 *     blobs/ETAG               a file's bytes
 *     snapshots/COMMIT/FILE    a link to its blob
 *     .no_exist/COMMIT/FILE    the server said that the commit lacks the file
 *     refs/REVISION            the commit that a branch or tag had when last seen */
#include "formats/hub.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "formats/hub_client.h"

static const char single_file[] = "model.safetensors", index_file[] = "model.safetensors.index.json";

/* A model has the first, a tokenizer alone the second, and an adapter the third. */
static const char model_file[] = "config.json", tokenizer_file[] = "tokenizer.json",
                  adapter_file[] = "adapter_config.json";
static const char *const key_files[] = {model_file, tokenizer_file, adapter_file};
static const char *const adapter_files[] = {"adapter_model.safetensors", "braid_base.json", adapter_file};

static const char *const small_files[] = {
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "config.json", /* last, so that a snapshot that has it has the others */
};

typedef struct Snapshot {
    HubClient *client;
    const char *commit;
    bool download; /* or else only look at the cache */
} Snapshot;

static const char *cache_path(const Snapshot *snapshot, const char *area, const char *file) {
    return arena_printf(snapshot->client->arena, "%s/%s/%s/%s", snapshot->client->folder, area, snapshot->commit, file);
}

static bool has(const Snapshot *snapshot, const char *file) {
    return path_exists(cache_path(snapshot, "snapshots", file));
}

static bool is_settled(const Snapshot *snapshot, const char *file) {
    return has(snapshot, file) || path_exists(cache_path(snapshot, ".no_exist", file));
}

static bool write_with_parents(Arena *arena, const char *path, const char *text, Error *err) {
    return directory_create(path_parent(arena, path), err) && file_write(path, text, strlen(text), err);
}

static bool link_blob(const Snapshot *snapshot, const char *file, const char *etag, Error *err) {
    Arena *arena = snapshot->client->arena;
    const char *path = cache_path(snapshot, "snapshots", file);
    const char *target = path_join(arena, strchr(file, '/') ? "../../../blobs" : "../../blobs", etag);
    if (!directory_create(path_parent(arena, path), err)) return false;
    if (path_exists(path)) return true;
    unlink(path); /* a link whose blob was removed */
    if (symlink(target, path) == 0 || errno == EEXIST) return true;
    const char *blob = arena_printf(arena, "%s/blobs/%s", snapshot->client->folder, etag);
    return rename(blob, path) == 0 || errno_error(err, "write", path); /* a file system without links */
}

/* Brings a file into the snapshot if the repository has it. */
static bool fetch(const Snapshot *snapshot, const char *file, Error *err) {
    if (!snapshot->download || is_settled(snapshot, file)) return true;
    HubClient *client = snapshot->client;
    HubEntry entry;
    const bool ok = hub_client_look_up(client, snapshot->commit, file, HUB_ATTEMPTS, &entry, err) &&
                    (!entry.exists ||
                     (hub_client_download(client, file, &entry, err) && link_blob(snapshot, file, entry.etag, err)));
    if (!ok) return error_context(err, "downloading %s", file);
    /* A mirror's 404 names no commit, and says nothing of the hub's files. The mark only saves a request. */
    Error ignored;
    if (!entry.exists && entry.commit) {
        write_with_parents(client->arena, cache_path(snapshot, ".no_exist", file), "", &ignored);
    }
    return true;
}

static bool fetch_shards(const Snapshot *snapshot, Error *err) {
    const char *path = cache_path(snapshot, "snapshots", index_file);
    const Json *index = json_read_object(snapshot->client->arena, path, err);
    if (!index) return false;
    Json *map = json_get(index, "weight_map");
    if (!json_object_is_type(map, json_type_object)) return user_error(err, "%s has no weight_map.", path);
    const char *previous = "";
    json_object_object_foreach(map, tensor, value) {
        const char *shard = json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
        if (!hub_is_plain_name(shard, strlen(shard)) || !text_ends_with(shard, ".safetensors")) {
            return user_error(err, "%s puts %s in '%s', which is not a safetensors file beside it.", path, tensor,
                              shard);
        }
        if (strcmp(shard, previous) == 0) continue;
        if (!fetch(snapshot, shard, err)) return false;
        if (!has(snapshot, shard)) return user_error(err, "%s is missing.", shard);
        previous = shard;
    }
    return true;
}

static bool fetch_weights(const Snapshot *snapshot, Error *err) {
    if (!has(snapshot, index_file) && !fetch(snapshot, single_file, err)) return false;
    if (has(snapshot, single_file)) return true;
    if (!fetch(snapshot, index_file, err)) return false;
    if (has(snapshot, index_file)) return fetch_shards(snapshot, err);
    return user_error(err, "there is neither %s nor %s.\nOnly safetensors weights are read.", single_file, index_file);
}

/* Without a list of the folder, it asks for the one template there that braid renders. */
static bool fetch_named_templates(const Snapshot *snapshot, Error *err) {
    static const char folder[] = "additional_chat_templates";
    if (!snapshot->download) return true;
    HubClient *client = snapshot->client;
    StringList names = {0};
    if (!hub_client_list(client, snapshot->commit, folder, &names)) LIST_PUSH(client->arena, names, "tool_use.jinja");
    for (int64_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (!text_ends_with(name, ".jinja")) continue;
        if (!hub_is_plain_name(name, strlen(name))) {
            log_warning("%s: %s/%.60s is left out, since its name is not plain.", client->repository, folder, name);
        } else if (!fetch(snapshot, path_join(client->arena, folder, name), err)) {
            return false;
        }
    }
    return true;
}

static bool complete(const Snapshot *snapshot, HubFiles files, Error *err) {
    if (!fetch_named_templates(snapshot, err)) return false;
    for (size_t i = 0; i < COUNT(small_files); i++) {
        if (!fetch(snapshot, small_files[i], err)) return false;
    }
    for (size_t i = 0; i < COUNT(adapter_files) && !has(snapshot, model_file); i++) {
        if (!fetch(snapshot, adapter_files[i], err)) return false;
    }
    if (has(snapshot, adapter_file)) return true;
    if (!has(snapshot, model_file) && !has(snapshot, tokenizer_file)) {
        return user_error(err, "there is neither %s nor %s.", model_file, tokenizer_file);
    }
    return files == HUB_SMALL_FILES || fetch_weights(snapshot, err);
}

static const char *ref_path(const HubClient *client, const char *revision) {
    return arena_printf(client->arena, "%s/refs/%s", client->folder, revision);
}

static const char *cached_commit(const HubClient *client, const char *revision) {
    if (hub_is_commit(revision)) return revision;
    Bytes ref;
    Error absent;
    if (!file_map(client->arena, ref_path(client, revision), &ref, &absent)) return NULL;
    char *commit = arena_strndup(client->arena, ref.data, ref.size);
    commit[strcspn(commit, "\r\n")] = '\0';
    return hub_is_commit(commit) ? commit : NULL;
}

static bool ask_for_commit(Snapshot *snapshot, const char *revision, int attempts, Error *err) {
    HubClient *client = snapshot->client;
    if (client->offline) return user_error(err, "HF_HUB_OFFLINE is set.");
    for (size_t i = 0; i < COUNT(key_files); i++) {
        HubEntry entry;
        if (!hub_client_look_up(client, revision, key_files[i], attempts, &entry, err)) {
            if (err->kind == ERROR_SYSTEM) error_prefix(err, "cannot reach %s", client->endpoint);
            return false;
        }
        snapshot->commit = entry.commit;
        if (entry.exists) return true;
    }
    return user_error(err, "%s has no such model at revision %s.\nCheck the name.", client->endpoint, revision);
}

/* `err` holds why the hub gave no answer. The name may well be a mistyped path, so the failure is the user's. */
static bool explain_absence(const Snapshot *cached, const char *name, const Error *lack, Error *err) {
    err->kind = ERROR_USER;
    if (!cached->commit) return error_context(err, "%s: no such file, and not a hub model that can be had", name);
    return error_context(err, "%s: the cached copy is incomplete (%.*s), and cannot be completed", name,
                         (int)strcspn(lack->message, "\n") - 1, lack->message);
}

static bool find_snapshot(HubClient *client, const char *name, const char *revision, HubFiles files, Snapshot *found,
                          Error *err) {
    const Snapshot cached = {client, cached_commit(client, revision)};
    Error lack = {0};
    const bool usable = cached.commit && complete(&cached, files, &lack);
    *found = (Snapshot){client, .download = true};
    if (!ask_for_commit(found, revision, usable ? 1 : HUB_ATTEMPTS - 1, err)) {
        if (!usable) return explain_absence(&cached, name, &lack, err);
        log_info("using the cached copy of %s: %.*s", name, (int)strcspn(err->message, "\n"), err->message);
        if (!is_settled(&cached, tokenizer_file)) log_warning("the cached copy of %s has no %s", name, tokenizer_file);
        *err = (Error){0};
        *found = cached;
        return true;
    }
    if (!complete(found, files, err)) return error_context(err, "%s", name);
    /* Last, so that an interrupted update leaves the revision at its older, complete snapshot. */
    if (cached.commit && (hub_is_commit(revision) || strcmp(cached.commit, found->commit) == 0)) return true;
    return write_with_parents(client->arena, ref_path(client, revision), found->commit, err);
}

/* The number of parts between slashes, or 0 if one of them is not a plain name. */
static int count_plain_parts(const char *text) {
    for (int parts = 1;; parts++) {
        const size_t length = strcspn(text, "/");
        if (!hub_is_plain_name(text, length)) return 0;
        if (text[length] == '\0') return parts;
        text += length + 1;
    }
}

static bool is_hub_name(const char *repository, const char *revision) {
    return count_plain_parts(repository) == 2 && count_plain_parts(revision) > 0 && !strstr(repository, "--") &&
           !text_ends_with(repository, ".json") && !text_ends_with(repository, ".safetensors");
}

const char *hub_resolve(Arena *arena, const char *name, HubFiles files, Error *err) {
    if (path_exists(name)) return name;
    if (errno == EACCES) {
        error_set_errno(err, "open", name);
        return NULL;
    }
    Arena *scratch = arena_new();
    const char *at = strchr(name, '@'), *revision = at ? at + 1 : "main", *directory = NULL;
    const char *repository = arena_strndup(scratch, name, strcspn(name, "@"));
    HubClient client;
    Snapshot snapshot;
    if (!is_hub_name(repository, revision)) {
        error_set(err, ERROR_USER, "%s: no such file, and not a hub model.\nGive a path, or a name like owner/model.",
                  name);
    } else if (hub_client_init(scratch, repository, &client, err) &&
               find_snapshot(&client, name, revision, files, &snapshot, err)) {
        directory = arena_printf(arena, "%s/snapshots/%s", client.folder, snapshot.commit);
    }
    arena_free(scratch);
    return directory;
}

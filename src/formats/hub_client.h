/* Single files of one repository on the hub: what the server says of them, and their download into the cache. */
#pragma once

#include "formats/http.h"

typedef struct HubClient {
    Arena *arena;
    const char *repository; /* "owner/model" */
    const char *endpoint, *token;
    const char *folder; /* the repository's in the cache: it holds blobs/, refs/ and snapshots/ */
    const char *locks;
    long head_timeout, download_timeout;
    bool offline;
    Http *http; /* opened by the first request */
} HubClient;

typedef struct HubEntry {
    bool exists;
    const char *url;
    const char *commit; /* NULL if the server did not say */
    const char *etag;   /* the name of its blob */
    int64_t size;       /* -1 if the server did not say */
} HubEntry;

enum { HUB_ATTEMPTS = 4 };

/* Reads the HF_* variables. */
bool hub_client_init(Arena *arena, const char *repository, HubClient *client, Error *err);

/* A missing file is no error. */
bool hub_client_look_up(HubClient *client, const char *revision, const char *file, int attempts, HubEntry *entry,
                        Error *err);

/* Appends the names in one of the repository's folders. False if the server gives no list: the hub gives none for a
 * folder that is absent, and a mirror may give none at all. */
bool hub_client_list(HubClient *client, const char *commit, const char *folder, StringList *names);

/* Makes blobs/ETAG exist, going on from what an earlier try left. `file` names it in the log. */
bool hub_client_download(HubClient *client, const char *file, const HubEntry *entry, Error *err);

/* Whether the first `length` bytes are safe as one part of a path and of a URL. */
bool hub_is_plain_name(const char *name, size_t length);
bool hub_is_commit(const char *text);

/* A hub on the loopback interface, which answers as the real one does. It serves one repository, owner/model. */
#pragma once

#include <pthread.h>

#include "base/file.h"

#define MOCK_COMMIT "0123456789abcdef0123456789abcdef01234567"

typedef struct MockFile {
    const char *name, *content;
    const char *checksum; /* its ETag, if not NULL */
} MockFile;

typedef struct MockBehaviour {
    const MockFile *files; /* ends with a zeroed entry */
    const char *commit;    /* NULL: MOCK_COMMIT */
    const char *etag;      /* of every file; NULL: "etag-NAME" */
    const char *token;     /* demanded, if not NULL */
    const char *redirect;  /* where weights are; NULL: this server under another host name */
    int busy_answers;      /* the first so many requests get 503 */
    int weight_bytes;      /* the connection breaks after so many bytes of weights; 0: never */
    int announced_surplus; /* added to the size that the redirect states for weights */
    int damaged_bodies;    /* the first so many bodies of weights start with a wrong byte */
    bool ignores_ranges;
    bool lists_nothing; /* as a mirror that only serves files */
} MockBehaviour;

typedef struct MockHub {
    MockBehaviour behaviour;
    const char *endpoint;
    int requests, downloads, weight_bytes_sent;
    bool token_left_the_hub;
    int listener, port;
    pthread_t thread;
} MockHub;

/* Serves until mock_hub_stop, or until `arena` is freed. */
MockHub *mock_hub_start(Arena *arena, MockBehaviour behaviour);
void mock_hub_stop(MockHub *hub);

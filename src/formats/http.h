/* HTTP through libcurl, which is opened at first use. The usual variables for proxies and certificates apply. */
#pragma once

#include "base/file.h"

typedef struct Http Http;

typedef struct HttpResponse {
    long status;
    StringList headers;   /* "Name: value" */
    const char *redirect; /* the absolute URL that the response points to, or NULL */
} HttpResponse;

/* Takes the next piece of a successful response's body. After filling the Error, false stops the transfer. */
typedef bool (*HttpReceiver)(const HttpResponse *response, Bytes piece, void *context, Error *err);

typedef struct HttpRequest {
    const char *url;
    long timeout;         /* seconds: for all of a HEAD, or for a GET to stay silent */
    HttpReceiver receive; /* NULL makes it a HEAD */
    void *context;
    int64_t first_byte;
    const char *enough; /* a redirect that has this header is not followed */
} HttpRequest;

/* `token`, which may be NULL, goes only to URLs of the same scheme, host and port as `endpoint`. */
Http *http_open(Arena *arena, const char *endpoint, const char *token, Error *err);

/* Follows redirects, and keeps their "X-" headers after those of the last response. Any status is a success. */
bool http_send(Http *http, const HttpRequest *request, HttpResponse *response, Error *err);

/* NULL if it is absent. */
const char *http_header(const HttpResponse *response, const char *name);

#include "formats/http.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/environment.h"
#include "base/library.h"

enum { MAX_REDIRECTS = 10 };

typedef struct Curl {
    CURL *(*init)(void);
    void (*reset)(CURL *);
    void (*cleanup)(CURL *);
    CURLcode (*set)(CURL *, CURLoption, ...);
    CURLcode (*get)(CURL *, CURLINFO, ...);
    CURLcode (*perform)(CURL *);
    const char *(*describe)(CURLcode);
} Curl;

struct Http {
    Arena *arena;
    Curl curl;
    CURL *handle;       /* keeps connections open between requests */
    const char *origin; /* "https://host/" */
    struct curl_slist authorization;
    char failure[CURL_ERROR_SIZE];
};

typedef struct Transfer {
    Arena *arena;
    const HttpRequest *request;
    HttpResponse *response;
    Error *err;
    bool stopped; /* by the receiver */
} Transfer;

static bool load_curl(Curl *curl, Error *err) {
    static const char *const files[] = {"libcurl.so.4", "libcurl-gnutls.so.4", NULL};
    const Library library = {files, "Downloads need libcurl: install libcurl4 (Debian) or libcurl (conda-forge)."};
    const LibrarySymbol symbols[] = {
        {"curl_easy_init", &curl->init},         {"curl_easy_reset", &curl->reset},
        {"curl_easy_cleanup", &curl->cleanup},   {"curl_easy_setopt", &curl->set},
        {"curl_easy_getinfo", &curl->get},       {"curl_easy_perform", &curl->perform},
        {"curl_easy_strerror", &curl->describe},
    };
    return library_load(&library, symbols, COUNT(symbols), err);
}

Http *http_open(Arena *arena, const char *endpoint, const char *token, Error *err) {
    Http *http = ARENA_NEW(arena, Http);
    http->arena = arena;
    if (!load_curl(&http->curl, err)) return NULL;
    http->handle = http->curl.init();
    if (!http->handle) {
        error_set(err, ERROR_SYSTEM, "libcurl could not start.");
        return NULL;
    }
    arena_defer(arena, http->curl.cleanup, http->handle);
    const char *host = endpoint + strcspn(endpoint, "/");
    host += strspn(host, "/");
    http->origin = arena_printf(arena, "%.*s/", (int)(host + strcspn(host, "/") - endpoint), endpoint);
    if (token) http->authorization.data = arena_printf(arena, "Authorization: Bearer %s", token);
    return http;
}

const char *http_header(const HttpResponse *response, const char *name) {
    const size_t length = strlen(name);
    for (int64_t i = 0; i < response->headers.count; i++) {
        const char *line = response->headers.items[i];
        if (strncasecmp(line, name, length) != 0 || line[length] != ':') continue;
        return line + length + 1 + strspn(line + length + 1, " \t");
    }
    return NULL;
}

static size_t take_header(char *data, size_t size, size_t count, void *context) {
    Transfer *transfer = context;
    char *line = arena_strndup(transfer->arena, data, size * count);
    line[strcspn(line, "\r\n")] = '\0';
    if (text_starts_with(line, "HTTP/")) { /* drops what a proxy said before */
        *transfer->response = (HttpResponse){.status = strtol(line + strcspn(line, " "), NULL, 10)};
    } else {
        LIST_PUSH(transfer->arena, transfer->response->headers, line);
    }
    return size * count;
}

static size_t take_body(char *data, size_t size, size_t count, void *context) {
    Transfer *transfer = context;
    const HttpRequest *request = transfer->request;
    const Bytes piece = {data, size * count};
    if (transfer->response->status / 100 != 2) return piece.size;
    transfer->stopped = !request->receive(transfer->response, piece, request->context, transfer->err);
    return transfer->stopped ? 0 : piece.size;
}

/* The variables that Python's clients honour and libcurl does not. */
static void apply_environment(const Http *http, const char *url) {
    static const char *const bundles[] = {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}; /* the last wins */
    for (size_t i = 0; i < COUNT(bundles); i++) {
        const char *bundle = environment_text(bundles[i]);
        if (bundle) http->curl.set(http->handle, path_is_directory(bundle) ? CURLOPT_CAPATH : CURLOPT_CAINFO, bundle);
    }
    const char *folder = environment_text("SSL_CERT_DIR"), *proxy = environment_text("HTTP_PROXY");
    if (folder) http->curl.set(http->handle, CURLOPT_CAPATH, folder);
    if (proxy && text_starts_with(url, "http:") && !environment_text("http_proxy")) {
        http->curl.set(http->handle, CURLOPT_PROXY, proxy);
    }
}

static void prepare(Http *http, const char *url, Transfer *transfer) {
    const HttpRequest *request = transfer->request;
    const Curl *curl = &http->curl;
    CURL *handle = http->handle;
    curl->reset(handle);
    http->failure[0] = '\0';
    curl->set(handle, CURLOPT_ERRORBUFFER, http->failure);
    curl->set(handle, CURLOPT_URL, url);
    curl->set(handle, CURLOPT_USERAGENT, "braid/" BRAID_VERSION);
    curl->set(handle, CURLOPT_NOSIGNAL, 1L);
    curl->set(handle, CURLOPT_CONNECTTIMEOUT, request->timeout);
    curl->set(handle, CURLOPT_HEADERFUNCTION, take_header);
    curl->set(handle, CURLOPT_HEADERDATA, transfer);
    apply_environment(http, url);
    if (http->authorization.data && text_starts_with(url, http->origin)) {
        curl->set(handle, CURLOPT_HTTPHEADER, &http->authorization);
    }
    if (!request->receive) {
        curl->set(handle, CURLOPT_NOBODY, 1L);
        curl->set(handle, CURLOPT_TIMEOUT, request->timeout);
        return;
    }
    curl->set(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl->set(handle, CURLOPT_LOW_SPEED_TIME, request->timeout);
    curl->set(handle, CURLOPT_WRITEFUNCTION, take_body);
    curl->set(handle, CURLOPT_WRITEDATA, transfer);
    if (request->first_byte > 0) {
        curl->set(handle, CURLOPT_RANGE, arena_printf(http->arena, "%lld-", (long long)request->first_byte));
    }
}

static bool send_once(Http *http, const char *url, const HttpRequest *request, HttpResponse *response, Error *err) {
    if (!text_starts_with(url, "https://") && !text_starts_with(url, "http://")) {
        return user_error(err, "%s is not an http or https address.", url);
    }
    *response = (HttpResponse){0};
    Transfer transfer = {http->arena, request, response, err};
    prepare(http, url, &transfer);
    const CURLcode code = http->curl.perform(http->handle);
    if (transfer.stopped) return false;
    if (code != CURLE_OK) return system_error(err, "%s.", http->failure[0] ? http->failure : http->curl.describe(code));
    const char *redirect = NULL;
    http->curl.get(http->handle, CURLINFO_REDIRECT_URL, &redirect);
    if (redirect) response->redirect = arena_strdup(http->arena, redirect);
    return true;
}

bool http_send(Http *http, const HttpRequest *request, HttpResponse *response, Error *err) {
    const char *url = request->url;
    StringList earlier = {0};
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        if (!send_once(http, url, request, response, err)) return false;
        for (int64_t i = 0; i < earlier.count; i++) LIST_PUSH(http->arena, response->headers, earlier.items[i]);
        if (!response->redirect || (request->enough && http_header(response, request->enough))) return true;
        url = response->redirect;
        earlier.count = 0;
        for (int64_t i = 0; i < response->headers.count; i++) {
            const char *line = response->headers.items[i];
            if (strncasecmp(line, "x-", 2) == 0) LIST_PUSH(http->arena, earlier, line);
        }
    }
    return system_error(err, "more than %d redirects.", MAX_REDIRECTS);
}

#include "formats/mock_hub.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/check.h"

static void send_head(int client, int status, const char *headers, size_t length) {
    dprintf(client, "HTTP/1.1 %d -\r\n%sContent-Length: %zu\r\nConnection: close\r\n\r\n", status, headers, length);
}

static const MockFile *file_at(const MockHub *hub, const char *path) {
    for (const MockFile *file = hub->behaviour.files; file->name; file++) {
        if (text_ends_with(path, file->name) && path[strlen(path) - strlen(file->name) - 1] == '/') return file;
    }
    return NULL;
}

static void answer_as_storage(Arena *arena, MockHub *hub, int client, const char *request, const MockFile *file) {
    static const char range_header[] = "Range: bytes=";
    if (strstr(request, "Authorization")) hub->token_left_the_hub = true;
    const char *range = hub->behaviour.ignores_ranges ? NULL : strstr(request, range_header);
    const int size = (int)strlen(file->content),
              first = range ? (int)strtol(range + strlen(range_header), NULL, 10) : 0;
    const char *headers = range ? arena_printf(arena, "Content-Range: bytes %d-%d/%d\r\n", first, size - 1, size) : "";
    const int sent = (int)min_i64(size - first, hub->behaviour.weight_bytes ? hub->behaviour.weight_bytes : size);
    hub->downloads++;
    hub->weight_bytes_sent += sent;
    send_head(client, range ? 206 : 200, headers, (size_t)(size - first));
    char *body = arena_strndup(arena, file->content + first, (size_t)sent);
    if (hub->behaviour.damaged_bodies-- > 0) body[0] ^= 1;
    dprintf(client, "%s", body);
}

static void answer_with_file(Arena *arena, MockHub *hub, int client, const char *request, const MockFile *file) {
    const MockBehaviour *b = &hub->behaviour;
    const char *commit = arena_printf(arena, "X-Repo-Commit: %s\r\n", b->commit ? b->commit : MOCK_COMMIT);
    if (!file) {
        send_head(client, 404, commit, 0);
        return;
    }
    const char *etag = b->etag ? b->etag : arena_printf(arena, "etag-%s", file->name);
    if (file->checksum) etag = file->checksum;
    const size_t size = strlen(file->content);
    if (text_ends_with(file->name, ".safetensors")) {
        const char *place = b->redirect ? b->redirect : arena_printf(arena, "http://localhost:%d/storage", hub->port);
        const char *headers = arena_printf(arena, "%sX-Linked-ETag: \"%s\"\r\nX-Linked-Size: %d\r\nLocation: %s/%s\r\n",
                                           commit, etag, (int)size + b->announced_surplus, place, file->name);
        send_head(client, 302, headers, 0);
    } else if (strstr(request, "/resolve/")) {
        send_head(client, 307, arena_printf(arena, "%sLocation: /cache/%s\r\n", commit, file->name), 0);
    } else {
        const bool is_get = text_starts_with(request, "GET");
        hub->downloads += is_get;
        send_head(client, 200, arena_printf(arena, "ETag: W/\"%s\"\r\n", etag), size);
        if (is_get) dprintf(client, "%s", file->content);
    }
}

static void answer_with_listing(Arena *arena, const MockHub *hub, int client, const char *folder) {
    const char *entries = "";
    for (const MockFile *file = hub->behaviour.files; file->name; file++) {
        if (!text_starts_with(file->name, folder)) continue;
        entries =
            arena_printf(arena, "%s%s{\"type\":\"file\",\"path\":\"%s\"}", entries, *entries ? "," : "", file->name);
    }
    send_head(client, *entries ? 200 : 404, "", strlen(entries) + 2);
    dprintf(client, "[%s]", entries);
}

static void answer(Arena *arena, MockHub *hub, int client, const char *request) {
    const char *start = strchr(request, ' ') + 1, *path = arena_strndup(arena, start, strcspn(start, " "));
    const MockFile *file = file_at(hub, path);
    const char *token = hub->behaviour.token;
    const bool allowed = !token || strstr(request, arena_printf(arena, "Authorization: Bearer %s\r\n", token));
    if (hub->requests++ < hub->behaviour.busy_answers) {
        send_head(client, 503, "", 0);
    } else if (text_starts_with(path, "/storage/") && file) {
        answer_as_storage(arena, hub, client, request, file);
    } else if (allowed && strstr(path, "/api/models/owner/model/tree/") && !hub->behaviour.lists_nothing) {
        answer_with_listing(arena, hub, client, strrchr(path, '/') + 1);
    } else if (allowed && (strstr(path, "/owner/model/resolve/") || strstr(path, "/cache/"))) {
        answer_with_file(arena, hub, client, request, file);
    } else {
        send_head(client, 401, "", 0);
    }
}

static void *serve(void *context) {
    MockHub *hub = context;
    for (int client = accept(hub->listener, NULL, NULL); client >= 0; client = accept(hub->listener, NULL, NULL)) {
        char request[4096] = {0};
        ssize_t length = 0, got = 1;
        while (got > 0 && !strstr(request, "\r\n\r\n")) {
            got = read(client, request + length, sizeof request - 1 - (size_t)length);
            length += got;
        }
        Arena *arena = arena_new();
        if (got > 0) answer(arena, hub, client, request);
        arena_free(arena);
        close(client);
    }
    return NULL;
}

void mock_hub_stop(MockHub *hub) {
    if (hub->listener < 0) return;
    shutdown(hub->listener, SHUT_RDWR);
    pthread_join(hub->thread, NULL);
    close(hub->listener);
    hub->listener = -1;
}

static void release(void *hub) {
    mock_hub_stop(hub);
}

MockHub *mock_hub_start(Arena *arena, MockBehaviour behaviour) {
    signal(SIGPIPE, SIG_IGN);
    MockHub *hub = ARENA_NEW(arena, MockHub);
    hub->behaviour = behaviour;
    hub->listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    assert_int_equal(bind(hub->listener, (struct sockaddr *)&address, size), 0);
    assert_int_equal(listen(hub->listener, 8), 0);
    assert_int_equal(getsockname(hub->listener, (struct sockaddr *)&address, &size), 0);
    hub->port = ntohs(address.sin_port);
    hub->endpoint = arena_printf(arena, "http://127.0.0.1:%d", hub->port);
    assert_int_equal(pthread_create(&hub->thread, NULL, serve, hub), 0);
    arena_defer(arena, release, hub);
    return hub;
}

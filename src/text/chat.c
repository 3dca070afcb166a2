/* chat.py gives a conversation's text and the assistant's spans of it. Here those become ids and a mask. */
#include "text/chat.h"

#include <pthread.h>
#include <semaphore.h>

#include "base/log.h"
#include "base/python.h"
#include "text/chat_template.h"
#include "text/fields.h"
#include "text/pipeline.h"
#include "text/utf8.h"

enum { MAX_RENDERERS = 16, SECONDS_TO_RENDER = 30 };

static const PythonJob renderer_job = {
    "text/chat.py", "jinja2", "the chat template",
    "Run scripts/build, or pip install jinja2; BRAID_PYTHON names the interpreter to use."};

typedef struct Renderer {
    Arena *arena; /* NULL: it has not started */
    Child *child;
    pthread_mutex_t in_use;
} Renderer;

struct Renderers {
    Renderer all[MAX_RENDERERS];
    sem_t free;
    _Atomic bool warned_of_tools;
};

static void stop_renderer(Renderer *renderer) {
    arena_free(renderer->arena);
    renderer->arena = NULL;
}

static void stop_renderers(void *resource) {
    Renderers *renderers = resource;
    for (int i = 0; i < MAX_RENDERERS; i++) stop_renderer(&renderers->all[i]);
}

Renderers *renderers_new(Arena *arena) {
    Renderers *renderers = ARENA_NEW(arena, Renderers);
    sem_init(&renderers->free, 0, MAX_RENDERERS);
    for (int i = 0; i < MAX_RENDERERS; i++) pthread_mutex_init(&renderers->all[i].in_use, NULL);
    arena_defer(arena, stop_renderers, renderers);
    return renderers;
}

/* The first that is free, so that no more start than there are threads. */
static Renderer *take_renderer(Renderers *renderers) {
    while (sem_wait(&renderers->free) != 0) continue;
    int i = 0;
    while (pthread_mutex_trylock(&renderers->all[i].in_use) != 0) i = (i + 1) % MAX_RENDERERS;
    return &renderers->all[i];
}

static Json *exchange(const ChatTemplate *chat, Renderer *renderer, const char *request, Error *err) {
    if (!renderer->arena) {
        renderer->arena = arena_new();
        renderer->child = python_start(renderer->arena, &renderer_job, NULL, err);
        if (!renderer->child) return NULL;
        child_send(renderer->child, bytes_of(chat->settings));
    }
    child_send(renderer->child, bytes_of(request));
    Bytes line;
    if (!child_receive(renderer->child, SECONDS_TO_RENDER, &line, err)) return NULL;
    return json_parse(line.data, line.size, NULL, err);
}

static Json *message_at(const Conversation *conversation, size_t index) {
    return json_object_array_get_idx(conversation->messages, index);
}

static void warn_of_lost_tools(const ChatTemplate *chat, const Conversation *conversation) {
    bool has_tools = conversation->tools != NULL;
    for (size_t i = 0; i < json_object_array_length(conversation->messages); i++) {
        has_tools |= json_get(message_at(conversation, i), "tool_calls") != NULL;
    }
    if (!has_tools || strstr(chat->settings, "tool") || chat->renderers->warned_of_tools) return;
    chat->renderers->warned_of_tools = true;
    log_warning("the chat template knows nothing of tools, so it leaves out the data's \"tools\" and \"tool_calls\". "
                "--chat-template gives another.");
}

/* Without `learnt`, a JSON list of the messages' indices, it asks for a prompt. `*answer` lives as long as `arena`. */
static bool render(const Tokenizer *tokenizer, Arena *arena, const Conversation *conversation, Json *learnt,
                   Json **answer, Error *err) {
    if (!chat_has_template(tokenizer)) {
        return user_error(err, "this is a conversation, but the model has no %s.",
                          tokenizer ? "chat template.\nPass --chat-template with a file such as "
                                      "examples/chat_template.jinja, or with a model whose template to use"
                                    : "tokenizer.\nPass --tokenizer-model, or give \"input_ids\"");
    }
    const ChatTemplate *chat = tokenizer->chat;
    warn_of_lost_tools(chat, conversation);
    Json *request = json_object_new_object();
    json_object_object_add(request, "messages", json_object_get(conversation->messages));
    json_object_object_add(request, "tools", json_object_get(conversation->tools));
    json_object_object_add(request, "variables", json_object_get(conversation->variables));
    if (learnt) json_object_object_add(request, "learnt", json_object_get(learnt));

    Renderer *renderer = take_renderer(chat->renderers);
    *answer = json_owned(arena, exchange(chat, renderer, json_line(request), err));
    if (!*answer) stop_renderer(renderer);
    pthread_mutex_unlock(&renderer->in_use);
    sem_post(&chat->renderers->free);
    json_object_put(request);
    const char *cause = json_get_string(*answer, "error");
    return *answer && (!cause || user_error(err, "the chat template fails: %s.", cause));
}

static bool encode(const Tokenizer *tokenizer, Arena *arena, Bytes text, TokenList *ids, Error *err) {
    if (tokenizer->chat_pipeline) return pipeline_encode(tokenizer->chat_pipeline, arena, text, false, ids, err);
    return tokenizer_encode(tokenizer, arena, text, false, ids, err);
}

bool chat_prompt(const Tokenizer *tokenizer, Arena *arena, const Conversation *conversation, Bytes *text,
                 TokenList *ids, Error *err) {
    Json *answer;
    if (!render(tokenizer, arena, conversation, NULL, &answer, err)) return false;
    const Bytes rendered = json_bytes(json_get(answer, "text"));
    if (text) *text = rendered;
    return !ids || encode(tokenizer, arena, rendered, ids, err);
}

static bool is_switched_off(const Json *message, const char *key) {
    const Json *value = json_get(message, key);
    return value && !json_object_get_boolean(value);
}

static Json *list_learnt(const Conversation *conversation) {
    Json *learnt = json_object_new_array();
    for (size_t i = (size_t)conversation->first_learnt; i < json_object_array_length(conversation->messages); i++) {
        const Json *message = message_at(conversation, i);
        const char *role = json_get_string(message, "role");
        if (!role || strcmp(role, "assistant") != 0) continue;
        if (is_switched_off(message, "weight") || is_switched_off(message, "step_loss_mask")) continue;
        json_object_array_add(learnt, json_object_new_int64((int64_t)i));
    }
    return learnt;
}

/* A text and its ids. */
typedef struct Encoded {
    const Tokenizer *tokenizer;
    Bytes text;
    TokenList ids;
    const size_t *starts; /* [ids + 1]: where each token starts; NULL if the tokens do not spell the text exactly */
} Encoded;

static const size_t *find_starts(Arena *arena, const Encoded *e) {
    size_t *starts = ARENA_ARRAY(arena, size_t, e->ids.count + 1);
    for (int64_t i = 0; i < e->ids.count; i++) {
        const Bytes token = tokenizer_token_bytes(e->tokenizer, e->ids.items[i]);
        if (!bytes_start_with(bytes_between(e->text, starts[i], e->text.size), token)) return NULL;
        starts[i + 1] = starts[i] + token.size;
    }
    return starts[e->ids.count] == e->text.size ? starts : NULL;
}

/* The tokens that lie wholly before an offset, and whether the next one lies across it. */
typedef struct Border {
    int64_t before;
    bool crossed;
} Border;

static bool find_border(const Encoded *e, size_t offset, Border *border, Error *err) {
    int64_t count = 0;
    if (e->starts) {
        while (count < e->ids.count && e->starts[count + 1] <= offset) count++;
        *border = (Border){count, e->starts[count] < offset};
        return true;
    }
    /* The tokenizer normalises, or adds or strips spaces: compare with the ids of the text up to the offset. */
    Arena *arena = arena_new();
    TokenList head = {0};
    const bool ok = encode(e->tokenizer, arena, bytes_between(e->text, 0, offset), &head, err);
    while (count < min_i64(head.count, e->ids.count) && head.items[count] == e->ids.items[count]) count++;
    *border = (Border){count, count < min_i64(head.count, e->ids.count)};
    arena_free(arena);
    return ok;
}

/* As in transformers, a token is learnt if any of it lies in a span. */
static bool mark_spans(const Encoded *e, const Json *spans, uint8_t *mask, Error *err) {
    for (size_t i = 0; i + 1 < json_object_array_length(spans); i += 2) {
        const size_t start = json_object_get_uint64(json_object_array_get_idx(spans, i));
        const size_t end = json_object_get_uint64(json_object_array_get_idx(spans, i + 1));
        if (start >= end || end > e->text.size) continue;
        Border first, last;
        if (!find_border(e, start, &first, err) || !find_border(e, end, &last, err)) return false;
        for (int64_t token = first.before; token < last.before + last.crossed; token++) mask[token] = 1;
    }
    return true;
}

bool chat_document(const Tokenizer *tokenizer, Arena *arena, const Conversation *conversation, TokenList *ids,
                   uint8_t **mask, Error *err) {
    Json *answer, *learnt = json_owned(arena, list_learnt(conversation));
    if (!render(tokenizer, arena, conversation, learnt, &answer, err)) return false;
    Encoded e = {.tokenizer = tokenizer, .text = json_bytes(json_get(answer, "text"))};
    if (!encode(tokenizer, arena, e.text, &e.ids, err)) return false;
    e.starts = find_starts(arena, &e);
    *ids = e.ids;
    *mask = ARENA_ARRAY(arena, uint8_t, e.ids.count);
    return mark_spans(&e, json_get(answer, "spans"), *mask, err);
}

bool chat_has_template(const Tokenizer *tokenizer) {
    return tokenizer && tokenizer->chat;
}

uint64_t chat_fingerprint(const Tokenizer *tokenizer) {
    return chat_has_template(tokenizer) ? hash_bytes(0, bytes_of(tokenizer->chat->settings)) : 0;
}

bool chat_reads_clock(const Tokenizer *tokenizer) {
    return chat_has_template(tokenizer) && strstr(tokenizer->chat->settings, "strftime_now");
}

void chat_rest(const Tokenizer *tokenizer) {
    if (chat_has_template(tokenizer)) stop_renderers(tokenizer->chat->renderers);
}

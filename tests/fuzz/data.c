/* The readers of data, and of what a run keeps of it. */
#include <string.h>

#include "base/stream.h"
#include "data/conversation.h"
#include "data/fragments.h"
#include "data/json_items.h"
#include "data/samples.h"
#include "data/store.h"
#include "fuzz/targets.h"
#include "options/table.h"

/* A packed input may stand for gigabytes. */
enum { MOST_BYTES = 1 << 22, MOST_TOKENS = 1 << 20, VOCABULARY = 1000 };

static const RouteShape routes = {.layers = 2, .top_k = 2, .experts = 4, .hashed_layers = 1};

static bool read_json(Trial *t) {
    int64_t line;
    const Bytes text = take_part(t);
    Json *json = json_owned(t->arena, json_parse(text.data, text.size, &line, t->err));
    REQUIRE(line >= 1 && line <= (int64_t)text.size + 1);
    return json && json_line(json);
}

static bool read_stream(Trial *t) {
    Stream *stream = stream_open(t->arena, put_part(t, "text"), t->err);
    if (!stream) return false;
    Bytes text = {.size = 1};
    for (size_t done = 0; text.size > 0 && done < MOST_BYTES; done += text.size) {
        if (!stream_peek(stream, 1, &text, t->err)) return false;
        REQUIRE(!memchr(text.data, '\r', text.size));
        stream_skip(stream, text.size);
    }
    return true;
}

/* What the kernels rely on. */
static void check_tokens(const int32_t *ids, const uint8_t *mask, const int32_t *experts, int64_t length) {
    for (int64_t i = 0; i < length; i++) REQUIRE(ids[i] >= 0 && ids[i] < VOCABULARY && (!mask || mask[i] <= 1));
    for (int64_t i = 0; experts && i < length * route_width(routes); i++)
        REQUIRE(experts[i] >= -1 && experts[i] < routes.experts);
}

static bool read_fragments(Trial *t, const char *path, bool prompts) {
    const Encoding encoding = {.vocabulary = {tokenizer_bytes(t->arena), VOCABULARY, routes},
                               .keys = words_of(t->arena, "text"),
                               .specials = true,
                               .end_texts = !prompts,
                               .prompts = prompts,
                               .threads = 1};
    FragmentReader *reader = fragments_open(t->arena, (StringList){&path, 1}, &encoding);
    for (int64_t tokens = 0; tokens < MOST_TOKENS;) {
        const Fragment *fragment;
        if (!fragments_next(reader, &fragment, t->err)) return false;
        if (!fragment) break;
        check_tokens(fragment->ids, fragment->loss_mask, fragment->routes, fragment->length);
        tokens += fragment->length + 1;
    }
    return true;
}

static bool read_records(Trial *t) {
    const char *path = put_part(t, "data");
    if (file_is_parquet(path)) return user_error(t->err, "Parquet is for pyarrow to parse.");
    const bool as_prompts = read_fragments(t, path, true);
    return read_fragments(t, path, false) || as_prompts;
}

static bool read_conversation(Trial *t) {
    Json *record = json_owned(t->arena, json_item_parse(take_part(t), t->err));
    if (!record) return false;
    Conversation conversation;
    const bool as_prompt = conversation_from_record(t->arena, record, true, &conversation, t->err);
    return conversation_from_record(t->arena, record, false, &conversation, t->err) || as_prompt;
}

static bool read_corpus(Trial *t, const Corpus *corpus) {
    for (int64_t d = 0, tokens = 0; corpus && d < corpus->documents && tokens < MOST_TOKENS; d++) {
        Record record = {.length = corpus->length(corpus, d)};
        record.ids = ARENA_ARRAY(t->arena, int32_t, record.length);
        record.loss_mask = ARENA_ARRAY(t->arena, uint8_t, record.length);
        if (corpus->route_width) record.routes = ARENA_ARRAY(t->arena, int32_t, record.length * corpus->route_width);
        if (!corpus->read(corpus, d, 0, &record, t->err)) return false;
        check_tokens(record.ids, record.loss_mask, record.routes, record.length);
        REQUIRE(corpus->place(corpus, t->arena, d));
        tokens += record.length;
    }
    return corpus != NULL;
}

static bool read_indexed(Trial *t) {
    put_part(t, "pair.idx");
    put_part(t, "pair.bin");
    return read_corpus(t, corpus_indexed(t->arena, path_join(t->arena, t->directory, "pair"), VOCABULARY, t->err));
}

static bool read_token_cache(Trial *t) {
    const Vocabulary vocabulary = {.size = VOCABULARY, .routes = routes};
    const Corpus *corpus = store_open(t->arena, take_part(t), words_of(t->arena, "data"), vocabulary);
    return corpus ? read_corpus(t, corpus) : user_error(t->err, "it would be made anew.");
}

/* The order is made once, to learn its file's name. The input then takes that file's place. */
static bool read_order_cache(Trial *t) {
    enum { LENGTH = 16, ROWS = 40 };
    Options *options = trial_options(t, "seq-length 16 seed 1");
    REQUIRE(options_set(options, "data-cache-path", t->directory, SOURCE_FLAG, t->err));
    const Corpus *corpus = corpus_indexed(t->arena, "tests/data/megatron/data/prose_text_document", VOCABULARY, t->err);
    REQUIRE(corpus);
    const Span span = span_by_documents(corpus, 0, 1);
    StringList names;
    REQUIRE(samples_new(t->arena, &span, options, ROWS, t->err));
    REQUIRE(directory_list(t->arena, t->directory, &names, t->err) && names.count == 1);
    put_part(t, names.items[0]);

    Samples *samples = samples_new(t->arena, &span, options, ROWS, t->err);
    Row *row = row_new(t->arena, LENGTH);
    for (int64_t i = 0; samples && i < ROWS; i++) {
        if (!samples_row(samples, i, true, row, t->err)) return false;
        check_tokens(row->input_ids, row->loss_mask, NULL, LENGTH);
    }
    return samples != NULL;
}

const Target data_targets[] = {
    {"json", read_json},
    {"stream", read_stream},
    {"records", read_records},
    {"conversation", read_conversation},
    {"indexed", read_indexed},
    {"token_cache", read_token_cache},
    {"order_cache", read_order_cache},
    {0},
};

#include "text/pipeline.h"

#include <omp.h>
#include <pthread.h>

#include "text/internal.h"
#include "text/utf8.h"

enum {
    CHUNK_SIZE = 64 * 1024,     /* what a thread takes of a long text at a time */
    BATCH_PIECES = 16,          /* so many are cut at once, so that their lines of the word cache load together */
    SETTLING_PIECES = 4,        /* after so many, cuts that began at a wrong place have mostly met the right ones */
    KEPT_BUFFER_BYTES = 1 << 22 /* larger scratch is not held between texts */
};

/* What one thread needs. It is kept between texts, for the sake of the word cache. */
typedef struct Workspace {
    struct Workspace *next;
    Matcher *matcher;
    BpeScratch bpe;
    Buffer buffers[MAX_STAGES];
} Workspace;

struct WorkspacePool {
    pthread_mutex_t lock;
    Arena *arena;
    Workspace *idle;
};

typedef struct Encoder {
    const Pipeline *pipeline;
    Workspace *workspace;
    Arena *arena;
    TokenList ids;
    bool spreads; /* a long text may become OpenMP tasks */
    const char *failure;
} Encoder;

/* A text at one stage. */
typedef struct Job {
    Cutting cutting;
    int stage;
    bool starts_input;
} Job;

typedef struct Chunk {
    Cursor start, end;
    size_t until;
    Encoder encoder;
} Chunk;

static void trim_buffer(Buffer *buffer, size_t kept_bytes) {
    if (buffer->capacity > kept_bytes) buffer_release(buffer);
}

static void trim_workspace(Workspace *workspace, size_t kept_bytes) {
    for (int i = 0; i < MAX_STAGES; i++) trim_buffer(&workspace->buffers[i], kept_bytes);
    trim_buffer(&workspace->bpe.spelling, kept_bytes);
    trim_buffer(&workspace->bpe.symbols, kept_bytes);
    trim_buffer(&workspace->bpe.queue, kept_bytes);
}

static void release_pool(void *resource) {
    WorkspacePool *pool = resource;
    for (Workspace *workspace = pool->idle; workspace; workspace = workspace->next) trim_workspace(workspace, 0);
    arena_free(pool->arena);
    pthread_mutex_destroy(&pool->lock);
}

WorkspacePool *workspace_pool_new(Arena *arena) {
    WorkspacePool *pool = ARENA_NEW(arena, WorkspacePool);
    pthread_mutex_init(&pool->lock, NULL);
    pool->arena = arena_new();
    arena_defer(arena, release_pool, pool);
    return pool;
}

static Workspace *workspace_take(WorkspacePool *pool) {
    pthread_mutex_lock(&pool->lock);
    Workspace *workspace = pool->idle;
    if (workspace) {
        pool->idle = workspace->next;
    } else {
        workspace = ARENA_NEW(pool->arena, Workspace);
        workspace->matcher = matcher_new(pool->arena);
        workspace->bpe.cache = word_cache_new(pool->arena);
    }
    pthread_mutex_unlock(&pool->lock);
    return workspace;
}

static void workspace_return(WorkspacePool *pool, Workspace *workspace) {
    trim_workspace(workspace, KEPT_BUFFER_BYTES);
    pthread_mutex_lock(&pool->lock);
    workspace->next = pool->idle;
    pool->idle = workspace;
    pthread_mutex_unlock(&pool->lock);
}

static void append_ids(Encoder *encoder, const TokenList *ids) {
    if (ids->count == 0) return;
    int32_t *end = tokens_reserve(encoder->arena, &encoder->ids, ids->count);
    memcpy(end, ids->items, (size_t)ids->count * sizeof *end);
    encoder->ids.count += ids->count;
}

static void encode_from_stage(Encoder *encoder, int stage, Bytes text, bool starts_input);

/* Encodes pieces until the search has reached `until`, and returns where it then stands. */
static Cursor encode_pieces(Encoder *encoder, const Job *job, Cursor cursor, size_t until) {
    Workspace *workspace = encoder->workspace;
    const bool cuts_words = job->stage + 1 == encoder->pipeline->stage_count;
    while (cursor.search < until && !encoder->failure) {
        const bool starts_input = job->starts_input && cursor.done == 0;
        Piece pieces[BATCH_PIECES];
        int count = 0;
        for (; count < BATCH_PIECES && cursor.search < until; count++) {
            if (!cutting_next(&job->cutting, workspace->matcher, &cursor, &pieces[count])) {
                encoder->failure = "the tokenizer's pattern takes too many steps on this text";
                return cursor;
            }
            if (cuts_words) bpe_prefetch(&workspace->bpe, pieces[count].text);
        }
        for (int i = 0; i < count; i++) {
            encode_from_stage(encoder, job->stage + 1, pieces[i].text, starts_input && i == 0);
            if (pieces[i].token >= 0) LIST_PUSH(encoder->arena, encoder->ids, pieces[i].token);
        }
    }
    return cursor;
}

/* Where a piece probably ends, a chunk's size after `cursor`. */
static Cursor guess_cut(const Encoder *encoder, const Cutting *cutting, Cursor cursor) {
    cursor = cutting_skip(cutting, cursor, CHUNK_SIZE);
    for (int i = 0; i < SETTLING_PIECES && cursor.search < cutting->searched.size; i++) {
        Piece piece;
        cutting_next(cutting, encoder->workspace->matcher, &cursor, &piece);
        if (piece.text.size > CHUNK_SIZE) break;
    }
    return cursor;
}

static void encode_chunk(const Pipeline *pipeline, const Job *job, Chunk *chunk) {
    chunk->encoder = (Encoder){pipeline, workspace_take(pipeline->workspaces), arena_new(), .spreads = true};
    chunk->end = encode_pieces(&chunk->encoder, job, chunk->start, chunk->until);
    workspace_return(pipeline->workspaces, chunk->encoder.workspace);
}

/* Chunks start at guessed cuts, and each sees the whole text. A chunk's ids are used only if the chunks before it ended
 * at the very cursor where it began, and else it is encoded again. So no guess can change an id. */
static void encode_in_chunks(Encoder *encoder, const Job *job) {
    Arena *arena = arena_new();
    LIST(Chunk) chunks = {0};
    for (Cursor start = {0}; start.search < job->cutting.searched.size;) {
        const Cursor next = guess_cut(encoder, &job->cutting, start);
        LIST_PUSH(arena, chunks, (Chunk){.start = start, .until = next.search});
        start = next;
    }
#pragma omp taskloop grainsize(1)
    for (int64_t i = 0; i < chunks.count; i++) encode_chunk(encoder->pipeline, job, &chunks.items[i]);

    Cursor cursor = {0};
    for (int64_t i = 0; i < chunks.count; i++) {
        const Chunk *chunk = &chunks.items[i];
        if (cursor.done == chunk->start.done && cursor.search == chunk->start.search && !chunk->encoder.failure) {
            append_ids(encoder, &chunk->encoder.ids);
            cursor = chunk->end;
        } else {
            cursor = encode_pieces(encoder, job, cursor, chunk->until);
        }
        arena_free(chunk->encoder.arena);
    }
    arena_free(arena);
}

static void encode_from_stage(Encoder *encoder, int stage, Bytes text, bool starts_input) {
    const Pipeline *pipeline = encoder->pipeline;
    Buffer *buffers = encoder->workspace->buffers;
    for (; text.size > 0 && stage < pipeline->stage_count && !pipeline->stages[stage].cuts; stage++) {
        text = rewrite_apply(&pipeline->stages[stage].rewrite, text, starts_input, &buffers[stage]);
    }
    if (text.size == 0) return;
    if (stage < pipeline->stage_count) {
        const Job job = {cutting_start(&pipeline->stages[stage].cutter, text, &buffers[stage]), stage, starts_input};
        if (encoder->spreads && text.size > 2 * (size_t)CHUNK_SIZE) {
            encode_in_chunks(encoder, &job);
        } else {
            encode_pieces(encoder, &job, (Cursor){0}, job.cutting.searched.size);
        }
    } else if (text.size > MAX_WORD_BYTES) {
        encoder->failure = "the text has a single word of more than 512 MB";
    } else if (pipeline->unigram) {
        unigram_encode(pipeline->unigram, &pipeline->bpe, &encoder->workspace->bpe.symbols, text, encoder->arena,
                       &encoder->ids);
    } else {
        bpe_encode(&pipeline->bpe, &encoder->workspace->bpe, text, encoder->arena, &encoder->ids);
    }
}

bool pipeline_encode(const Pipeline *pipeline, Arena *arena, Bytes text, bool add_special, TokenList *ids, Error *err) {
    const size_t valid = utf8_valid_length(text);
    if (valid < text.size) {
        return user_error(err, "the text is not valid UTF-8 at byte %zu (0x%02x).\nConvert it to UTF-8, as iconv does.",
                          valid, (uint8_t)text.data[valid]);
    }
    Encoder encoder = {pipeline, workspace_take(pipeline->workspaces), arena, *ids};
    encoder.spreads = text.size > 2 * (size_t)CHUNK_SIZE && !omp_in_parallel() && omp_get_max_threads() > 1;
    if (add_special) append_ids(&encoder, &pipeline->before);
    if (encoder.spreads) {
#pragma omp parallel
#pragma omp single
        encode_from_stage(&encoder, 0, text, true);
    } else {
        encode_from_stage(&encoder, 0, text, true);
    }
    if (add_special) append_ids(&encoder, &pipeline->after);
    workspace_return(pipeline->workspaces, encoder.workspace);
    if (encoder.failure) return user_error(err, "%s.\nCut the text into shorter documents.", encoder.failure);
    *ids = encoder.ids;
    return true;
}

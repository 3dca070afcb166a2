#include "data/fragments.h"

#include <omp.h>

#include "base/interrupt.h"
#include "base/log.h"

/* A batch is sized by its text, with a charge for each piece so that very short lines cannot swell it. */
enum { BATCH_BYTES_PER_THREAD = 1 << 19, PIECE_CHARGE = 512, SECONDS_BETWEEN_NOTES = 10 };

typedef struct Job {
    Piece piece;
    FragmentList fragments;
} Job;

struct FragmentReader {
    StringList paths;
    Encoding encoding;
    PieceReader *pieces;
    Arena *batch; /* owns the jobs and their results */
    LIST(Job) jobs;
    int64_t job, fragment; /* the next to hand out */
    int64_t records;       /* that have been read whole */
    bool finished;         /* no batch follows this one */
    Error failure;         /* what follows its jobs, if anything */
    double bytes_read, last_note;
    bool warned[IGNORED_KEYS];
};

static void free_batch(void *resource) {
    const FragmentReader *reader = resource;
    arena_free(reader->batch);
}

FragmentReader *fragments_open(Arena *arena, StringList paths, const Encoding *encoding) {
    FragmentReader *reader = ARENA_NEW(arena, FragmentReader);
    reader->paths = paths;
    reader->encoding = *encoding;
    reader->pieces = pieces_open(arena, paths, encoding->vocabulary.tokenizer);
    reader->last_note = seconds_now();
    arena_defer(arena, free_batch, reader);
    return reader;
}

static void read_batch(FragmentReader *reader) {
    arena_free(reader->batch);
    reader->batch = arena_new();
    reader->jobs.count = reader->jobs.capacity = reader->job = 0;
    for (size_t bytes = 0; bytes < (size_t)reader->encoding.threads * BATCH_BYTES_PER_THREAD;) {
        Piece piece;
        reader->finished = !pieces_next(reader->pieces, reader->batch, &piece, &reader->failure) || !piece.text.data;
        if (reader->finished) return;
        const bool wanted = reader->records % max_i64(reader->encoding.parts, 1) == reader->encoding.part;
        reader->records += piece.is_json || piece.last;
        if (wanted) LIST_PUSH(reader->batch, reader->jobs, (Job){.piece = piece});
        bytes += piece.text.size + PIECE_CHARGE;
        reader->bytes_read += (double)piece.text.size;
    }
}

/* Keeps the earliest failure, whichever thread meets it, and ends the batch there. */
static void note_failure(FragmentReader *reader, Arena *arena, int64_t job, const Error *err) {
    if (job >= reader->jobs.count) return;
    const Piece *piece = &reader->jobs.items[job].piece;
    reader->failure = *err;
    error_prefix(&reader->failure, "%s",
                 place_of(arena, reader->paths.items[piece->file], piece->is_json ? piece->line : 0));
    reader->jobs.count = job;
    reader->finished = true;
}

static void encode_batch(FragmentReader *reader) {
    const int64_t count = reader->jobs.count;
#pragma omp parallel num_threads(reader->encoding.threads) if (count > 1)
    {
        omp_set_num_threads(reader->encoding.threads); /* for the tokenizer, which spreads a lone piece itself */
        Arena *arena = arena_new();
#pragma omp critical(fragment_reader)
        arena_own(reader->batch, arena);
#pragma omp for schedule(dynamic)
        for (int64_t i = 0; i < count; i++) {
            bool wanted; /* after a failure the rest is not, and a template that hangs would hang on each */
#pragma omp critical(fragment_reader)
            wanted = i < reader->jobs.count;
            Job *job = &reader->jobs.items[i];
            Error err;
            if (!wanted || encode_piece(&reader->encoding, arena, &job->piece, &job->fragments, &err)) continue;
#pragma omp critical(fragment_reader)
            note_failure(reader, arena, i, &err);
        }
    }
}

static void note_progress(FragmentReader *reader) {
    if (reader->finished || reader->jobs.count == 0 || seconds_now() - reader->last_note < SECONDS_BETWEEN_NOTES)
        return;
    reader->last_note = seconds_now();
    log_info("Tokenised %s, now in file %lld of %lld.", human_bytes(reader->bytes_read).text,
             (long long)reader->jobs.items[0].piece.file + 1, (long long)reader->paths.count);
}

static void warn_of_ignored_keys(FragmentReader *reader, const Fragment *fragment) {
    static const char *const causes[IGNORED_KEYS] = {
        [IGNORED_LABELS] = "\"labels\" is not a copy of \"input_ids\", unshifted, with -100 where nothing is learnt",
        [IGNORED_ATTENTION_MASK] = "\"attention_mask\" is not a 0 or 1 for each of \"input_ids\"",
        [IGNORED_COMPLETION_MASK] = "\"completion_mask\" is not a 0 or 1 for each of \"input_ids\"",
        [IGNORED_ASSISTANT_MASKS] = "\"assistant_masks\" is not a 0 or 1 for each of \"input_ids\"",
        [IGNORED_SYSTEM] = "\"system\" is neither a string nor a list of parts",
    };
    for (int key = 0; key < IGNORED_KEYS; key++) {
        if (!fragment->ignored[key] || reader->warned[key]) continue;
        reader->warned[key] = true;
        log_warning("%s: %s, so it is ignored, here and in any later record like this one.",
                    fragments_place(reader, reader->batch, fragment), causes[key]);
    }
}

bool fragments_next(FragmentReader *reader, const Fragment **fragment, Error *err) {
    *fragment = NULL;
    while (reader->job == reader->jobs.count && !reader->finished) {
        if (interrupted(err)) return false;
        read_batch(reader);
        encode_batch(reader);
        note_progress(reader);
    }
    if (reader->job == reader->jobs.count) {
        if (reader->failure.kind != ERROR_NONE) *err = reader->failure;
        return reader->failure.kind == ERROR_NONE;
    }
    const FragmentList *fragments = &reader->jobs.items[reader->job].fragments;
    *fragment = &fragments->items[reader->fragment++];
    warn_of_ignored_keys(reader, *fragment);
    if (reader->fragment == fragments->count) {
        reader->job++;
        reader->fragment = 0;
    }
    return true;
}

const char *fragments_place(const FragmentReader *reader, Arena *arena, const Fragment *fragment) {
    return place_of(arena, reader->paths.items[fragment->file], fragment->line);
}

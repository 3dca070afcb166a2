#include "data/records.h"

#include "data/corpus.h"
#include "data/fragments.h"
#include "data/paths.h"

struct RecordReader {
    Encoding encoding;
    DataFiles files;
    int64_t next_file;

    /* What is being read: one .bin, or a run of other files. */
    Arena *source_arena;
    const Corpus *corpus;
    int64_t next_document;
    FragmentReader *fragments;

    Arena *record_arena;
    Record record;
};

static void close_source(RecordReader *reader) {
    arena_free(reader->source_arena);
    reader->source_arena = NULL;
    reader->corpus = NULL;
    reader->fragments = NULL;
}

static void records_close(void *resource) {
    RecordReader *reader = resource;
    close_source(reader);
    arena_free(reader->record_arena);
}

RecordReader *records_open(Arena *arena, const Options *options, Vocabulary vocabulary, bool prompts, Error *err) {
    StringList words;
    FileGroups groups;
    if (!paths_from_options(arena, options, &words, err) || !paths_parse(arena, words, &groups, err)) return NULL;
    if (groups.count == 0) {
        error_set(err, ERROR_USER, "there is nothing to read.\nPass --data-path.");
        return NULL;
    }
    if (groups.items[0].weight > 0) {
        error_set(err, ERROR_USER, "--data-path has weights, but this command reads each record once.\nDrop them.");
        return NULL;
    }
    RecordReader *reader = ARENA_NEW(arena, RecordReader);
    reader->files = groups.items[0].files;
    reader->encoding = encoding_from_options(options, vocabulary);
    reader->encoding.prompts = prompts;
    reader->encoding.chat = prompts && options_switch(options, "chat");
    arena_defer(arena, records_close, reader);
    return reader;
}

static bool open_source(RecordReader *reader, Error *err) {
    Arena *arena = reader->source_arena = arena_new();
    const DataFile *files = reader->files.items;
    if (files[reader->next_file].indexed) {
        reader->next_document = 0;
        reader->corpus = corpus_indexed(arena, files[reader->next_file++].path, reader->encoding.vocabulary.size, err);
        return reader->corpus != NULL;
    }
    StringList paths = {0};
    for (; reader->next_file < reader->files.count && !files[reader->next_file].indexed; reader->next_file++) {
        LIST_PUSH(arena, paths, files[reader->next_file].path);
    }
    reader->fragments = fragments_open(arena, paths, &reader->encoding);
    return true;
}

/* This and the next leave `record.place` NULL at the end of their source. */
static bool next_sequence(RecordReader *reader, Error *err) {
    const Corpus *corpus = reader->corpus;
    if (reader->next_document == corpus->documents) return true;
    const int64_t document = reader->next_document++;
    Record *record = &reader->record;
    record->length = corpus->length(corpus, document);
    record->ids = ARENA_ARRAY(reader->record_arena, int32_t, record->length);
    record->place = corpus->place(corpus, reader->record_arena, document);
    return corpus->read(corpus, document, 0, record, err);
}

static bool next_document(RecordReader *reader, Error *err) {
    Arena *arena = reader->record_arena;
    TokenList ids = {0};
    const Fragment *fragment;
    do {
        if (!fragments_next(reader->fragments, &fragment, err)) return false;
        if (!fragment) return true;
        for (int64_t i = 0; i < fragment->length; i++) LIST_PUSH(arena, ids, fragment->ids[i]);
    } while (!fragment->ends_document);
    reader->record = (Record){.length = ids.count,
                              .ids = ids.items,
                              .loss_mask = fragment->loss_mask,
                              .routes = fragment->routes,
                              .place = fragments_place(reader->fragments, arena, fragment)};
    return true;
}

bool records_next(RecordReader *reader, const Record **record, Error *err) {
    *record = NULL;
    arena_free(reader->record_arena);
    reader->record_arena = arena_new();
    reader->record = (Record){0};
    while (!reader->record.place) {
        if (!reader->corpus && !reader->fragments) {
            close_source(reader);
            if (reader->next_file == reader->files.count) return true;
            if (!open_source(reader, err)) return false;
        }
        if (!(reader->corpus ? next_sequence(reader, err) : next_document(reader, err))) return false;
        if (!reader->record.place) close_source(reader);
    }
    *record = &reader->record;
    return true;
}

#include "data/sources.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "data/paths.h"

typedef struct Opener {
    Arena *arena;
    const Options *options;
    Vocabulary vocabulary;
} Opener;

static bool add_source(const Opener *o, const Corpus *corpus, SourceList *list, Error *err) {
    if (!corpus) return false;
    if (corpus->tokens == 0) return user_error(err, "%s is empty: it holds no tokens.", corpus->name);
    LIST_PUSH(o->arena, *list, (Source){.corpus = corpus});
    return true;
}

/* The corpora of a group share its weight in proportion to their tokens. */
static bool open_group(const Opener *o, const FileGroup *group, SourceList *list, Error *err) {
    const int64_t first = list->count;
    StringList texts = {0};
    for (int64_t i = 0; i < group->files.count; i++) {
        const DataFile *file = &group->files.items[i];
        if (!file->indexed) {
            LIST_PUSH(o->arena, texts, file->path);
        } else if (!add_source(o, corpus_indexed(o->arena, file->path, o->vocabulary.size, err), list, err)) {
            return false;
        }
    }
    if (texts.count > 0 &&
        !add_source(o, corpus_tokenised(o->arena, texts, o->options, o->vocabulary, err), list, err)) {
        return false;
    }
    double tokens = 0;
    for (int64_t i = first; i < list->count; i++) tokens += (double)list->items[i].corpus->tokens;
    for (int64_t i = first; i < list->count; i++) {
        list->items[i].weight = group->weight * ((double)list->items[i].corpus->tokens / tokens);
    }
    return true;
}

static bool open_groups(const Opener *o, FileGroups groups, SourceList *list, Error *err) {
    for (int64_t i = 0; i < groups.count; i++) {
        if (!open_group(o, &groups.items[i], list, err)) return false;
    }
    return true;
}

static bool check_flags(const Options *options, StringList shared, bool splittable, Error *err) {
    const int ways = (shared.count > 0) + (options_list(options, "train-data-path").count > 0) +
                     options_switch(options, "mock-data");
    if (ways == 0) return user_error(err, "there is no data to train on.\nPass --data-path, or --mock-data.");
    if (ways > 1) {
        return user_error(err,
                          "--data-path, --train-data-path and --mock-data each name the training data.\nKeep one.");
    }
    if (splittable || !options_given(options, "split")) return true;
    return user_error(err, "--split divides --data-path, but --train-data-path and --valid-data-path are used whole.\n"
                           "Drop --split.");
}

bool sources_open(Arena *arena, const Options *options, Vocabulary vocabulary, Sources *sources, Error *err) {
    const StringList train = options_list(options, "train-data-path"), valid = options_list(options, "valid-data-path");
    *sources = (Sources){.splittable = train.count == 0 && valid.count == 0};
    StringList shared;
    if (!paths_from_options(arena, options, &shared, err)) return false;
    if (!check_flags(options, shared, sources->splittable, err)) return false;

    FileGroups train_groups, valid_groups; /* all paths are checked before any is tokenised */
    if (!paths_parse(arena, train.count > 0 ? train : shared, &train_groups, err)) return false;
    if (!paths_parse(arena, valid, &valid_groups, err)) return false;
    const Opener o = {arena, options, vocabulary};
    if (!open_groups(&o, train_groups, &sources->train, err)) return false;
    if (!open_groups(&o, valid_groups, &sources->validation, err)) return false;

    /* Megatron ignores the weight of a part's only source, but not that of the only source of --data-path. */
    if (train.count > 0 && sources->train.count == 1) sources->train.items[0].weight = 0;
    if (sources->validation.count == 1) sources->validation.items[0].weight = 0;
    if (!options_switch(options, "mock-data")) return true;
    const uint64_t seed = (uint64_t)options_int(options, "seed");
    return add_source(&o, corpus_mock(arena, vocabulary, options_int(options, "seq-length"), seed), &sources->train,
                      err);
}

bool split_parse(const char *text, Split *split, Error *err) {
    static const char separators[] = " ,/:[]()";
    double shares[3] = {0};
    const char *rest = text + strspn(text, separators);
    for (size_t i = 0; i < COUNT(shares) && strspn(rest, "0123456789.") > 0; i++) {
        char *end;
        shares[i] = strtod(rest, &end);
        rest = end + strspn(end, separators);
    }
    const double sum = shares[0] + shares[1] + shares[2];
    if (*rest || !(shares[0] > 0) || !isfinite(sum)) {
        return user_error(err,
                          "--split is \"%s\", but must be the shares of training (above 0), validation and test.\n"
                          "For example, pass --split 90,10,0.",
                          text);
    }
    split->train_end = shares[0] / sum;
    split->validation_end = split->train_end + shares[1] / sum;
    return true;
}

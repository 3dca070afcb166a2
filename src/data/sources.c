#include "data/sources.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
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

/* The words of each list of paths. */
typedef struct Lists {
    StringList shared, train, valid, test;
} Lists;

/* A part of --per-split-data-args-path: a list of words, or a string of them. */
static bool read_part_list(Arena *arena, const Json *file, const char *key, StringList *words, Error *err) {
    Json *value = json_get(file, key);
    *words = words_of(arena, json_get_string(file, key));
    if (value && !json_bytes(value).data && !json_object_is_type(value, json_type_array)) {
        return user_error(err, "\"%s\" must be a list of paths, or a string of them, but holds %.60s.", key,
                          json_line(value));
    }
    for (size_t i = 0; i < json_length(value); i++) {
        const char *word = json_object_get_string(json_object_array_get_idx(value, i));
        LIST_PUSH(arena, *words, word ? word : "null");
    }
    return words->count > 0 || strcmp(key, "train") != 0 || user_error(err, "\"train\" must list the training data.");
}

static bool read_lists(Arena *arena, const Options *options, Lists *lists, Error *err) {
    *lists = (Lists){.train = options_list(options, "train-data-path"),
                     .valid = options_list(options, "valid-data-path"),
                     .test = options_list(options, "test-data-path")};
    if (!paths_from_options(arena, options, &lists->shared, err)) return false;
    const char *path = options_text(options, "per-split-data-args-path");
    if (!path) return true;
    if (lists->shared.count + lists->train.count + lists->valid.count + lists->test.count > 0) {
        return user_error(err, "--per-split-data-args-path lists all the data.\nDrop the other flags that name data.");
    }
    const Json *file = json_read_object(arena, path, err);
    if (!file) return false;
    return (read_part_list(arena, file, "train", &lists->train, err) &&
            read_part_list(arena, file, "valid", &lists->valid, err) &&
            read_part_list(arena, file, "test", &lists->test, err)) ||
           error_context(err, "%s", path);
}

static bool check_flags(const Options *options, const Lists *lists, bool splittable, Error *err) {
    const int ways = (lists->shared.count > 0) + (lists->train.count > 0) + options_switch(options, "mock-data");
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
    Lists lists;
    if (!read_lists(arena, options, &lists, err)) return false;
    *sources = (Sources){.splittable = lists.train.count == 0 && lists.valid.count == 0};
    if (!check_flags(options, &lists, sources->splittable, err)) return false;

    FileGroups train_groups, valid_groups, test_groups; /* all paths are checked before any is tokenised */
    if (!paths_parse(arena, lists.train.count > 0 ? lists.train : lists.shared, &train_groups, err)) return false;
    if (!paths_parse(arena, lists.valid, &valid_groups, err)) return false;
    if (!paths_parse(arena, lists.test, &test_groups, err)) return false;
    const Opener o = {arena, options, vocabulary};
    if (!open_groups(&o, train_groups, &sources->train, err)) return false;
    if (!open_groups(&o, valid_groups, &sources->validation, err)) return false;
    if (!open_groups(&o, test_groups, &sources->test, err)) return false;

    /* Megatron ignores the weight of a part's only source, but not that of the only source of --data-path. */
    if (lists.train.count > 0 && sources->train.count == 1) sources->train.items[0].weight = 0;
    if (sources->validation.count == 1) sources->validation.items[0].weight = 0;
    if (sources->test.count == 1) sources->test.items[0].weight = 0;
    if (!options_switch(options, "mock-data")) return true;
    const uint64_t seed = (uint64_t)options_int(options, "seed");
    return add_source(&o, corpus_mock(arena, vocabulary, options_int(options, "seq-length"), seed), &sources->train,
                      err);
}

bool split_parse(const char *text, Split *split, Error *err) {
    static const char separators[] = " ,/:[]()'\"";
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
    split->test_end = split->validation_end + shares[2] / sum;
    return true;
}

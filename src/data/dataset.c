#include "data/dataset.h"

#include <xxhash.h>

#include "base/log.h"
#include "base/random.h"
#include "data/part.h"
#include "data/row_rules.h"
#include "data/sources.h"

struct Dataset {
    Arena *arena;
    RowShape shape;
    RowRules rules;
    Part parts[PART_TEST + 1]; /* by DataPart */
    uint64_t fingerprint;
    bool has_routes;
};

static bool read_shape(const Options *options, RowShape *shape, Error *err) {
    const int64_t seq_length = options_int(options, "seq-length"), seed = options_int(options, "seed");
    REQUIRE(seq_length > 0);
    if (seq_length == INT32_MAX) { /* a row reads one token more */
        return user_error(err, "--seq-length is %d, but must be below that.", INT32_MAX);
    }
    if (seed > UINT32_MAX) {
        return user_error(err, "--seed is %lld, but must lie between 0 and %u.", (long long)seed, UINT32_MAX);
    }
    *shape = (RowShape){.options = options,
                        .seq_length = (int32_t)seq_length,
                        .seed = (uint32_t)seed,
                        .sft = options_switch(options, "sft"),
                        .long_documents = LONG_ERROR,
                        .by_document = options_switch(options, "dataloader-inter-document-masking"),
                        .surplus = options_number(options, "mid-level-dataset-surplus")};
    if (options_is(options, "long-documents", "cut")) shape->long_documents = LONG_CUT;
    if (options_is(options, "long-documents", "drop")) shape->long_documents = LONG_DROP;
    return true;
}

static void survey(Dataset *dataset, SourceList sources) {
    dataset->fingerprint = random_bits(dataset->fingerprint, (uint64_t)sources.count);
    for (int64_t i = 0; i < sources.count; i++) {
        dataset->has_routes |= sources.items[i].corpus->route_width > 0;
        dataset->shape.sft |= sources.items[i].corpus->has_masks || dataset->has_routes;
        dataset->fingerprint = random_bits(dataset->fingerprint, sources.items[i].corpus->fingerprint);
    }
}

/* Gives a part the fractions from `from` to `to` of each source. */
static bool fill_part(Dataset *dataset, DataPart which, SourceList sources, double from, double to, Error *err) {
    Part *part = &dataset->parts[which];
    *part = (Part){.shape = &dataset->shape, .weighted = sources.count > 0 && sources.items[0].weight > 0};
    part->stretches = which == PART_TRAIN && sources.count == 1;
    for (int64_t i = 0; i < sources.count && to > from; i++) {
        const Corpus *corpus = sources.items[i].corpus;
        const bool by_tokens = corpus->has_text_files && !dataset->shape.sft;
        const Span span = by_tokens ? span_by_tokens(corpus, from, to) : span_by_documents(corpus, from, to);
        const int64_t before = part->sources.count;
        if (!part_add(dataset->arena, part, &span, sources.items[i].weight, err)) return false;
        if (which == PART_TRAIN && part->sources.count == before && sources.count > 1) {
            log_warning("%s gives no row to train on, and is left out of the blend.", corpus->name);
        }
    }
    if (part->epoch_rows == 0) part->epoch_tokens = 0;
    return true;
}

static bool report_too_small(const Dataset *dataset, const char *purpose, SourceList sources, double share,
                             Error *err) {
    const Corpus *corpus = sources.items[0].corpus;
    const char *taken = share < 1 ? arena_printf(dataset->arena, ", of which --split takes %.3g%%,", 100 * share) : "";
    if (dataset->shape.sft) {
        return user_error(err,
                          "%s: of its %lld documents%s none is left for %s at --seq-length %d.\n"
                          "Give more data, or a longer --seq-length.",
                          corpus->name, (long long)corpus->documents, taken, purpose, dataset->shape.seq_length);
    }
    return user_error(err,
                      "%s: its %lld tokens%s are too few for %s: a row of --seq-length %d takes %d.\n"
                      "Give more data or a shorter --seq-length, or pack whole documents with --sft.",
                      corpus->name, (long long)corpus->tokens, taken, purpose, dataset->shape.seq_length,
                      dataset->shape.seq_length + 1);
}

/* The test data has no say in how the run trains, nor in its fingerprint. */
static bool fill_test(Dataset *dataset, const Sources *sources, Split split, Error *err) {
    if (sources->test.count == 0)
        return fill_part(dataset, PART_TEST, sources->train, split.validation_end, split.test_end, err);
    for (int64_t i = 0; i < sources->test.count; i++) {
        const Corpus *corpus = sources->test.items[i].corpus;
        const bool unmasked = corpus->has_masks && !dataset->shape.sft;
        if (!unmasked && (corpus->route_width == 0 || dataset->has_routes)) continue;
        return user_error(err, "--test-data-path: %s has %s, and the training data has none.\nUse braid score on it.",
                          corpus->name, unmasked ? "prompts or loss masks" : "routed_experts");
    }
    return fill_part(dataset, PART_TEST, sources->test, 0, 1, err) &&
           (dataset_epoch_rows(dataset, PART_TEST) > 0 || report_too_small(dataset, "the test", sources->test, 1, err));
}

static bool fill_parts(Dataset *dataset, const Options *options, const Sources *sources, Split split, Error *err) {
    /* Fine-tuning holds documents back only when it is told to. */
    if (!sources->splittable || (dataset->shape.sft && !options_given(options, "split"))) split = (Split){1, 1, 1};
    if (!fill_part(dataset, PART_TRAIN, sources->train, 0, split.train_end, err)) return false;
    if (dataset_epoch_rows(dataset, PART_TRAIN) == 0) {
        return report_too_small(dataset, "training", sources->train, split.train_end, err);
    }
    if (!fill_test(dataset, sources, split, err)) return false;
    if (sources->validation.count > 0) {
        if (!fill_part(dataset, PART_VALIDATION, sources->validation, 0, 1, err)) return false;
        return dataset_epoch_rows(dataset, PART_VALIDATION) > 0 ||
               report_too_small(dataset, "validation", sources->validation, 1, err);
    }
    if (!fill_part(dataset, PART_VALIDATION, sources->train, split.train_end, split.validation_end, err)) return false;
    if (dataset_epoch_rows(dataset, PART_VALIDATION) == 0 && split.validation_end > split.train_end) {
        (options_given(options, "split") ? log_warning : log_info)(
            "--split %s leaves too little for one row of validation, so there is none.",
            options_text(options, "split"));
    }
    return true;
}

static bool open_dataset(Dataset *dataset, const Options *options, Vocabulary vocabulary, Error *err) {
    Split split;
    Sources sources;
    if (!read_shape(options, &dataset->shape, err) || !split_parse(options_text(options, "split"), &split, err) ||
        !sources_open(dataset->arena, options, vocabulary, &sources, err)) {
        return false;
    }
    if (options_is(options, "dataloader-type", "cyclic")) {
        log_warning("--dataloader-type cyclic: rows come in the order of single, which also reshuffles every epoch.");
    }
    survey(dataset, sources.train);
    survey(dataset, sources.validation);
    return row_rules_read(dataset->arena, options, vocabulary.tokenizer, dataset->shape.sft, &dataset->rules, err) &&
           fill_parts(dataset, options, &sources, split, err);
}

Dataset *dataset_open(Arena *arena, const Options *options, Vocabulary vocabulary, Error *err) {
    Dataset *dataset = ARENA_NEW(arena, Dataset);
    dataset->arena = arena;
    return open_dataset(dataset, options, vocabulary, err) ? dataset : NULL;
}

bool dataset_is_sft(const Dataset *dataset) {
    return dataset->shape.sft;
}

bool dataset_has_routes(const Dataset *dataset) {
    return dataset->has_routes;
}

int64_t dataset_epoch_rows(const Dataset *dataset, DataPart part) {
    return dataset->parts[part].epoch_rows;
}

int64_t dataset_epoch_tokens(const Dataset *dataset, DataPart part) {
    return dataset->parts[part].epoch_tokens;
}

uint64_t dataset_fingerprint(const Dataset *dataset) {
    uint64_t fingerprint = dataset->fingerprint;
    for (DataPart p = PART_TRAIN; p < PART_TEST; p++) {
        const Part *part = &dataset->parts[p];
        for (int64_t s = 0; s < part->sources.count && part->weighted; s++) {
            fingerprint = XXH3_64bits_withSeed(&part->sources.items[s].weight, sizeof(double), fingerprint);
        }
    }
    return fingerprint;
}

bool dataset_order(Dataset *dataset, DataPart which, int64_t rows, Error *err) {
    return dataset_order_as_asked(dataset, which, rows, rows, err);
}

bool dataset_order_as_asked(Dataset *dataset, DataPart which, int64_t asked, int64_t rows, Error *err) {
    Part *part = &dataset->parts[which];
    if (part->epoch_rows == 0 || rows == 0) return true;
    const int64_t limit = part_row_limit(part);
    if (which != PART_TRAIN || rows <= limit) {
        return part_order(dataset->arena, part, min_i64(asked, limit), min_i64(rows, limit), err);
    }
    const char *mend = limit == part->epoch_rows
                           ? "A blend without weights is read once: put a weight before each path, or train"
                           : "Train";
    return user_error(err, "the run takes %lld rows, but the data can give %lld.\n%s for fewer steps.", (long long)rows,
                      (long long)limit, mend);
}

bool dataset_row(Dataset *dataset, DataPart which, int64_t index, Row *row, Error *err) {
    Part *part = &dataset->parts[which];
    REQUIRE(part->rows > 0 && row->length == dataset->shape.seq_length);
    if (which != PART_TRAIN) index %= part->rows; /* running out of these is no reason to end a run */
    if (!part_row(part, index, row, err)) return false;
    row_rules_apply(&dataset->rules, row);
    return true;
}

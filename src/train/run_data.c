#include "train/run_data.h"

#include "base/log.h"

/* The rows of one evaluation on a part. Unless --eval-iters asks for it, none is taken twice. */
static int64_t evaluation_rows(const Options *options, const RunData *data, DataPart part) {
    const int64_t available = dataset_epoch_rows(data->dataset, part);
    const int64_t batch = options_int(options, "eval-global-batch-size");
    const int64_t rows = options_int(options, "eval-iters") * (batch > 0 ? batch : largest_step_rows(&data->length));
    return options_given(options, "eval-iters") && available > 0 ? rows : min_i64(rows, available);
}

/* Data that the user has set aside is evaluated at the end at least. */
static bool evaluates(const Options *options) {
    static const char *const flags[] = {"eval-iters", "split", "valid-data-path", "test-data-path",
                                        "per-split-data-args-path"};
    bool asked = options_has(options, "eval-interval");
    for (size_t i = 0; i < COUNT(flags); i++) asked |= options_given(options, flags[i]);
    return asked;
}

static bool order_test(const Options *options, RunData *data, Error *err) {
    if (evaluates(options)) data->test_rows = evaluation_rows(options, data, PART_TEST);
    return dataset_order(data->dataset, PART_TEST, data->test_rows, err);
}

static bool order_validation(const Options *options, RunData *data, Error *err) {
    if (!evaluates(options)) return true;
    const int64_t rows = evaluation_rows(options, data, PART_VALIDATION);
    if (rows == 0 && options_int(options, "eval-iters") > 0 &&
        (options_given(options, "eval-interval") || options_given(options, "eval-iters"))) {
        log_warning("there is no validation: the data has no validation part that fills a row. See --split.");
    }
    if (rows == 0) return true;

    const int64_t steps = data->length.iterations;
    data->validation_rows = rows;
    data->validation_interval = options_has(options, "eval-interval") ? options_int(options, "eval-interval") : steps;
    data->ordered_validation_rows = (steps / data->validation_interval + 1) * rows;
    return dataset_order(data->dataset, PART_VALIDATION, data->ordered_validation_rows, err);
}

static bool open_rows(Arena *arena, Options *options, Vocabulary vocabulary, RunData *data, Error *err) {
    *data = (RunData){.tokenizer = vocabulary.tokenizer, .seq_length = (int32_t)options_int(options, "seq-length")};
    if (!run_batches_resolve(arena, options, &data->length, err)) return false;
    data->dataset = dataset_open(arena, options, vocabulary, err);
    if (!data->dataset) return false;
    const int64_t epoch = options_switch(options, "mock-data") ? 0 : dataset_epoch_rows(data->dataset, PART_TRAIN);
    if (!run_length_resolve(options, epoch, &data->length, err)) return false;
    data->train_rows = data->length.rows;
    return true;
}

int64_t run_data_rows_in_hand(const Options *options, const RunData *data) {
    int64_t rows = data->train_rows;
    for (DataPart part = PART_VALIDATION; part <= PART_TEST && evaluates(options); part++) {
        rows = max_i64(rows, evaluation_rows(options, data, part));
    }
    return min_i64(max_i64(rows, 1), largest_step_rows(&data->length));
}

bool run_data_order(const Options *options, RunData *data, Error *err) {
    return dataset_order_as_asked(data->dataset, PART_TRAIN, data->length.asked_rows, data->train_rows, err) &&
           order_validation(options, data, err) && order_test(options, data, err);
}

bool run_data_for_model(Arena *arena, Options *options, Model *model, RunData *data, Error *err) {
    const int data_ranks = model->mesh ? model->mesh->layout.data : 1;
    if (!model_resolve_seq_length(model, options, err) || !run_batches_deal(options, data_ranks, err)) return false;
    if (!open_rows(arena, options, model_vocabulary(model), data, err)) return false;
    model->replays_routes = dataset_has_routes(data->dataset);
    return true;
}

bool run_data_open(Arena *arena, Options *options, RunData *data, Error *err) {
    const char *pattern = options_text(options, "hybrid-layer-pattern");
    if (options_has(options, "model") || (pattern && strchr(pattern, 'E'))) {
        Model *model = model_open(arena, options, options_text(options, "model"), HUB_SMALL_FILES, err);
        return model && run_data_for_model(arena, options, model, data, err) && run_data_order(options, data, err);
    }
    /* Without routes the rows do not depend on the layers, so flags that describe them need not be whole. */
    Tokenizer *tokenizer;
    if (!tokenizer_choose(arena, options, NULL, options_int(options, "vocab-size"), &tokenizer, err)) return false;
    options_derive_int(options, "seq-length", default_seq_length(options_int(options, "max-position-embeddings")));
    const int64_t size = padded_vocabulary(options, tokenizer ? tokenizer_size(tokenizer) : 0);
    return open_rows(arena, options, (Vocabulary){tokenizer, size}, data, err) && run_data_order(options, data, err);
}

#include "cli/commands.h"
#include "cli/output.h"
#include "data/conversation.h"
#include "data/records.h"
#include "generate/generator.h"

typedef LIST(Completion) Completions;

/* Prints completions in their order: text as it comes for the first unfinished one, and JSON when one is whole. */
typedef struct Printer {
    const Tokenizer *tokenizer;
    const Completions *completions;
    bool json;
    const RouteShape *routes; /* NULL: they are not printed */
    int64_t current, shown;   /* the completion being printed, and its bytes or ids so far */
} Printer;

static void print_as_json(Printer *printer, const Completion *c) {
    Json *line = json_object_new_object();
    json_object_object_add(line, "input_ids", json_new_ids(c->prompt, c->prompt_length));
    json_object_object_add(line, "output_ids", json_new_ids(c->tokens.items, c->tokens.count));
    json_object_object_add(line, "logprobs", json_of_floats(c->logprobs.items, c->logprobs.count));
    if (printer->tokenizer)
        json_object_object_add(line, "text", json_new_bytes((Bytes){c->text.items, (size_t)c->text.count}));
    json_set_text(line, "finish_reason", finish_name(c->finish));
    if (printer->routes) {
        const int64_t inputs = c->tokens.count > 0 ? c->prompt_length + c->tokens.count - 1 : 0;
        json_object_object_add(line, "routed_experts", routes_to_json(c->routes.items, *printer->routes, inputs));
    }
    print_json(line);
}

static void print_as_text(Printer *printer, const Completion *c) {
    if (printer->tokenizer) {
        for (; printer->shown < c->settled; printer->shown++) putchar(c->text.items[printer->shown]);
    } else {
        for (; printer->shown < c->tokens.count; printer->shown++)
            printf("%s%d", printer->shown ? " " : "", c->tokens.items[printer->shown]);
    }
    if (c->finish != FINISH_NOT_YET) putchar('\n');
}

static void print_progress(const Completion *changed, int64_t index, void *context) {
    Printer *printer = context;
    while (printer->current < printer->completions->count) {
        const Completion *c = &printer->completions->items[printer->current];
        if (!printer->json) print_as_text(printer, c);
        if (c->finish == FINISH_NOT_YET) break;
        if (printer->json) print_as_json(printer, c);
        printer->current++;
        printer->shown = 0;
    }
    fflush(stdout);
}

/* An empty prompt becomes an end token, after which a model starts a new document. */
static bool add_prompt(Arena *arena, const Model *model, TokenList ids, Completions *completions, Error *err) {
    const int32_t end = model->tokenizer ? tokenizer_end_token(model->tokenizer) : -1;
    if (ids.count == 0 && end < 0)
        return user_error(err, "the prompt is empty, and the model has no end token to start from.");
    const Completion completion = {
        .prompt_length = max_i64(ids.count, 1),
        .prompt = ids.count ? arena_copy(arena, ids.items, (size_t)ids.count * sizeof end)
                            : arena_copy(arena, &end, sizeof end),
    };
    if (!model_check_ids(model, completion.prompt, completion.prompt_length, err)) return false;
    LIST_PUSH(arena, *completions, completion);
    return true;
}

static bool read_prompts(Arena *arena, const Model *model, const Options *options, Completions *completions,
                         Error *err) {
    const char *prompt = options_text(options, "prompt");
    if (prompt) {
        if (!model->tokenizer) {
            return user_error(err, "--prompt: this model has no tokenizer.\nName one with --tokenizer-model, or give "
                                   "input_ids through --data-path.");
        }
        TokenList ids = {0};
        const bool special = !options_switch(options, "tokenizer-hf-no-include-special-tokens");
        const Bytes text = {prompt, strlen(prompt)};
        const bool ok = options_switch(options, "chat")
                            ? chat_prompt_of_text(model->tokenizer, arena, text, &ids, err)
                            : tokenizer_encode(model->tokenizer, arena, text, special, &ids, err);
        return (ok && add_prompt(arena, model, ids, completions, err)) || error_context(err, "--prompt");
    }
    RecordReader *reader = records_open(arena, options, model_vocabulary(model), true, err);
    for (const Record *record; reader && records_next(reader, &record, err);) {
        if (!record) return true;
        if (!add_prompt(arena, model, (TokenList){record->ids, record->length}, completions, err)) {
            return error_context(err, "%s", record->place);
        }
    }
    return false;
}

static Completions repeated(Arena *arena, Completions prompts, int64_t samples) {
    Completions all = {0};
    for (int64_t i = 0; i < prompts.count * samples; i++) LIST_PUSH(arena, all, prompts.items[i / samples]);
    completions_number(all.items, all.count);
    return all;
}

/* At least 1, so that a prompt that is too long is refused. */
static int64_t room_for_new_tokens(const Model *model, const Completions *completions) {
    int64_t longest = 0;
    for (int64_t i = 0; i < completions->count; i++) longest = max_i64(longest, completions->items[i].prompt_length);
    return max_i64(1, model->config->max_positions - longest + 1);
}

bool command_generate(Arena *arena, Options *options, Error *err) {
    const bool from_flag = options_has(options, "prompt");
    if (from_flag ? options_source(options, "data-path") == SOURCE_FLAG : !options_has(options, "data-path")) {
        return user_error(err, "generate needs either --prompt or --data-path.");
    }
    if (options_switch(options, "return-routed-experts") && !options_switch(options, "json")) {
        return user_error(err, "--return-routed-experts needs --json.");
    }
    if (!generation_check_layout(options, err)) return false;
    Model *model = model_load(arena, options, NEED_WEIGHTS, err);
    Completions completions = {0};
    Generation generation;
    if (!model || !read_prompts(arena, model, options, &completions, err) ||
        !generation_resolve(arena, model, options, &generation, err)) {
        return false;
    }
    if (model->config->learned_positions && !options_given(options, "max-new-tokens")) {
        generation.max_new_tokens = min_i64(generation.max_new_tokens, room_for_new_tokens(model, &completions));
    }
    completions = repeated(arena, completions, options_int(options, "num-samples"));
    Printer printer = {model->tokenizer, &completions, options_switch(options, "json")};
    if (generation.returns_routes) printer.routes = &model->config->routes;
    generation.observer = print_progress;
    generation.context = &printer;
    if (!generate(arena, model, &generation, completions.items, completions.count, err)) return false;
    print_progress(NULL, 0, &printer); /* for those that needed no token */
    return true;
}

/* Every back end, the reference too, against flash-linear-attention's token-by-token loops, run in float64. */
#include <math.h>

#include "formats/safetensors.h"
#include "kernels/harness.h"

enum { KEY_HEADS = 2, KEY_DIM = 16, VALUE_DIM = 12 };

typedef struct GoldenCase {
    Case base;
    int value_heads;
    float lower_bound;
} GoldenCase;

/* A row's name is that of its file. */
#define DOCUMENTS .lengths = {70, 1, 29}, .slot_count = 3, .slots = {0, 1, 2}, .past = {1, 1, 1}
static const GoldenCase cases[] = {
    {{"gdn", DOCUMENTS}, 4},
    {{"kda", DOCUMENTS}, 2},
    {{"kda_safe_gate", DOCUMENTS}, 2, .lower_bound = -5},
};

typedef struct Golden {
    Trial *trial;
    TensorSet tensors;
} Golden;

/* A tensor of the file, as `rows` rows: the values of an input, or what is expected of an output. */
static Spec golden_spec(const Golden *g, const char *name, Role role, int64_t rows) {
    const StoredTensor *tensor = tensor_set_find(&g->tensors, name);
    REQUIRE(tensor && strcmp(tensor->type, "F32") == 0 && stored_count(tensor) % rows == 0);
    const float *values = arena_copy(g->trial->arena, tensor->data, stored_bytes(tensor));
    Spec spec = {name, role, rows, stored_count(tensor) / rows, STORED_FP32, .array = rows != g->trial->tokens};
    if (role == ROLE_INPUT) {
        spec.values = values;
    } else {
        spec.expected = values;
    }
    if (role == ROLE_UPDATED) spec.values = ARENA_ARRAY(g->trial->arena, float, stored_count(tensor));
    return spec;
}

static Matrix by_token(const Golden *g, const char *name, Role role) {
    const Spec spec = golden_spec(g, name, role, g->trial->tokens);
    return trial_operand(g->trial, &spec);
}

static float *flat(const Golden *g, const char *name, Role role) {
    const Spec spec = golden_spec(g, name, role, 1);
    return trial_operand(g->trial, &spec).data;
}

static void run_scan(const Golden *g, const GoldenCase *c) {
    Trial *t = g->trial;
    Scan s = {trial_borders(t), SCAN_DELTA, KEY_HEADS, c->value_heads, KEY_DIM, VALUE_DIM};
    s.scale = 1 / sqrtf(KEY_DIM);
    s.q = by_token(g, "q", ROLE_INPUT);
    s.k = by_token(g, "k", ROLE_INPUT);
    s.v = by_token(g, "v", ROLE_INPUT);
    s.log_decay = by_token(g, "g", ROLE_INPUT);
    s.beta = by_token(g, "beta", ROLE_INPUT);
    s.initial_state = flat(g, "initial_state", ROLE_INPUT);
    s.o = by_token(g, "o", ROLE_OUTPUT);
    s.final_state = flat(g, "final_state", ROLE_OUTPUT);
    s.kept = trial_scan_kept(t, &s);
    LAUNCH(t, scan, &s);

    s.d_o = by_token(g, "d_o", ROLE_INPUT);
    s.d_final_state = flat(g, "d_final_state", ROLE_INPUT);
    s.dq = by_token(g, "d_q", ROLE_OUTPUT);
    s.dk = by_token(g, "d_k", ROLE_OUTPUT);
    s.dv = by_token(g, "d_v", ROLE_OUTPUT);
    s.d_log_decay = by_token(g, "d_g", ROLE_OUTPUT);
    s.d_beta = by_token(g, "d_beta", ROLE_OUTPUT);
    s.d_initial_state = flat(g, "d_initial_state", ROLE_OUTPUT);
    LAUNCH(t, scan_backward, &s);
}

/* The files have no raw beta, so that half is held to the reference only. */
static void run_gates(const Golden *g, const GoldenCase *c) {
    Trial *t = g->trial;
    ScanGates s = {c->value_heads, c->lower_bound, 0, INFINITY};
    s.a_log = flat(g, "A_log", ROLE_INPUT);
    s.dt_bias = flat(g, "dt_bias", ROLE_INPUT);
    s.raw_decay = by_token(g, "raw_gate", ROLE_INPUT);
    s.raw_beta = INPUT(t, "raw_beta", t->tokens, s.heads);
    s.log_decay = by_token(g, "g", ROLE_OUTPUT);
    s.beta = OUTPUT(t, "beta", t->tokens, s.heads);
    LAUNCH(t, scan_gates, &s);

    s.d_log_decay = by_token(g, "d_g", ROLE_INPUT);
    s.d_beta = by_token(g, "d_beta", ROLE_INPUT);
    s.d_raw_decay = by_token(g, "d_raw_gate", ROLE_OUTPUT);
    s.d_raw_beta = OUTPUT(t, "d_raw_beta", t->tokens, s.heads);
    s.d_a_log = flat(g, "d_A_log", ROLE_UPDATED);
    s.d_dt_bias = flat(g, "d_dt_bias", ROLE_UPDATED);
    LAUNCH(t, scan_gates_backward, &s);
}

static void with_file(Trial *t, const GoldenCase *c, void (*run)(const Golden *, const GoldenCase *)) {
    Golden g = {t};
    Error err;
    const char *path = arena_printf(t->arena, "tests/data/ops/%s.safetensors", c->base.name);
    if (safetensors_read(t->arena, path, &g.tensors, &err)) {
        run(&g, c);
    } else {
        trial_fail(t, "%s", err.message);
    }
}

static void run_golden_scan(Trial *t, const void *row) {
    with_file(t, row, run_scan);
}

static void run_golden_gates(Trial *t, const void *row) {
    with_file(t, row, run_gates);
}

int main(void) {
    const Suite suites[] = {
        {"golden scan", run_golden_scan, ROWS(cases), .fp32_only = true},
        {"golden gates", run_golden_gates, &cases[1], sizeof cases[0], COUNT(cases) - 1, .fp32_only = true}, /* KDA's */
    };
    return run_suites(suites, COUNT(suites));
}

/* The statistics of a scan. */
#include "kernels/harness.h"

typedef struct TallyCase {
    Case base;
    int64_t gates, state_elements;
    int64_t padding; /* tokens at the end */
} TallyCase;

static const TallyCase cases[] = {
    {{"one token", .lengths = {1}, .slot_count = 1}, 1, 1},
    {{"a gate a head, and padding", .lengths = {70, 9, 20}, .slot_count = 2, .slots = {-1, 1, -1}}, 4, 768, 20},
    {{"a gate a channel", LAYOUT_MISALIGNED, .lengths = {30, 5, 8}, .slot_count = 3, .slots = {2, -1, 0}}, 531, 35},
    {{"more tokens than blocks", .lengths = {700}, .slot_count = 1}, 3, 150001},
    {{"no document has a slot", .lengths = {5, 5}, .slot_count = 1, .slots = {-1, -1}}, 2, 16},
};

static float fill_log_decay(const Case *row, uint64_t key, int64_t r, int64_t column) {
    return (float)(-3 * random_uniform(random_bits(key, (uint64_t)r), (uint64_t)column));
}

static void run_tally(Trial *t, const void *row) {
    const TallyCase *c = row;
    int32_t *is_real = ARENA_ARRAY(t->arena, int32_t, t->tokens);
    for (int64_t i = 0; i < t->tokens - c->padding; i++) is_real[i] = 1;
    ScanTally s = {.borders = trial_borders(t), .state_elements = c->state_elements};
    s.is_real = trial_table(t, "is_real", is_real, (size_t)t->tokens * sizeof(int32_t));
    s.log_decay = INPUT(t, "log_decay", t->tokens, c->gates, STORED_FP32, .fill = fill_log_decay);
    s.states = FLOATS(t, "states", ROLE_INPUT, c->base.slot_count, c->state_elements, .spread = 7);
    s.sums = UPDATED(t, "sums", 1, SCAN_SUMS, STORED_FP64, .array = true, .mean = 3).data;
    LAUNCH(t, scan_tally, &s);
}

int main(void) {
    const Suite suite = {"scan_tally", run_tally, ROWS(cases), .fp32_only = true};
    return run_suites(&suite, 1);
}

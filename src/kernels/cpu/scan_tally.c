#include "kernels/cpu/cpu.h"

static void sum_decays(const void *arguments, const Task *task) {
    const ScanTally *op = arguments;
    const int64_t cols = op->log_decay.cols;
    double total = 0;
    for (int64_t t = task->first; t < task->end; t++) {
        if (!op->is_real[t]) continue;
        const float *log_decay = float_row(op->log_decay, t);
        for (int64_t j = 0; j < cols; j += LANES) {
            vec_store_part(task->workspace + j, vec_exp(vec_load_part(log_decay + j, cols - j)), cols - j);
        }
        total += row_sum(task->workspace, cols);
    }
    *task->sums[0] = (float)total;
}

void cpu_scan_tally(Launch *launch, const ScanTally *op) {
    float decays = 0;
    Work work = work_on_rows(op->borders.tokens, op->log_decay.cols);
    work.workspace = op->log_decay.cols;
    work.sums[0] = (WorkSum){&decays, 1};
    run_tasks(launch, work, sum_decays, op);

    double squares = 0;
    SumSquares sum = {op->states, op->state_elements, &squares};
    if (launch->measuring) {
        cpu_sum_squares(launch, &sum);
        return;
    }
    const size_t scratch_before = launch->scratch_used;
    for (int32_t d = 0; d < op->borders.counts->documents; d++) {
        const int32_t slot = op->borders.documents[d].slot;
        if (slot < 0) continue;
        sum.x = op->states + slot * op->state_elements;
        launch->scratch_used = scratch_before;
        cpu_sum_squares(launch, &sum);
        op->sums[SUM_STATES]++;
    }
    for (int64_t t = 0; t < op->borders.tokens; t++) op->sums[SUM_TOKENS] += op->is_real[t] != 0;
    op->sums[SUM_DECAYS] += decays / (double)op->log_decay.cols;
    op->sums[SUM_STATE_SQUARES] += squares / (double)op->state_elements;
}

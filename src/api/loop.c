/* The pieces of a caller's own training loop. */
#include <math.h>

#include "api/api.h"
#include "base/random.h"
#include "comm/exchange.h"
#include "data/given_borders.h"

static bool read_batch(braid_model *handle, const braid_batch *batch, Error *err) {
    if (batch->tokens < 1 || batch->tokens > INT32_MAX / 2 || !batch->input_ids) {
        return user_error(err, "a batch needs input_ids of 1 to 2^30 tokens.");
    }
    arena_free(handle->batch_memory);
    handle->batch_memory = arena_new();
    Row *row = handle->row = row_new(handle->batch_memory, (int32_t)batch->tokens);
    const GivenBorders borders = {batch->documents, batch->cu_seqlens, batch->cu_seqlens_padded,
                                  .is_cut = handle->model->mesh->layout.context > 1};
    if (!row_from_borders(row, batch->input_ids, &borders, err)) return false;
    for (int32_t s = 0; s < row->segments; s++) {
        if (!model_check_length(handle->model, row->starts[s + 1] - row->starts[s], err)) return false;
    }
    return model_check_ids(handle->model, row->input_ids, row->length, err);
}

/* Ranks that divide a row would otherwise wait for ever, or mix the parts of different rows. */
static bool read_common_batch(braid_model *handle, const braid_batch *batch, Error *err) {
    Group *sharers = mesh_group(handle->model->mesh, AXIS_TENSOR | AXIS_CONTEXT);
    if (!host_agree(sharers, read_batch(handle, batch, err), err)) return false;
    const Row *row = handle->row;
    uint64_t hash = 0;
    for (int32_t t = 0; t < row->length; t++) {
        hash = random_bits(hash, (uint64_t)row->positions[t] << 32 | (uint32_t)row->input_ids[t]);
    }
    double bounds[] = {(double)hash, -(double)hash};
    host_max(sharers, bounds, COUNT(bounds));
    return bounds[0] == -bounds[1] ||
           user_error(err, "ranks that share a row were given different batches.\n"
                           "Give every tensor and context rank the same whole batch: braid cuts it.");
}

static bool fetch_results(const braid_model *handle, const Pass *pass, const Tensor *source, float *values,
                          Error *err) {
    const Row *row = handle->row;
    if (values) program_download(pass->program, values, source, (size_t)row->length * sizeof(float));
    if (!handle->model->device->wait(handle->model->device, err)) return false;
    for (int32_t t = 0; values && t < row->length; t++) {
        if (!row->loss_mask[t]) values[t] = 0;
    }
    return true;
}

static bool run_forward(braid_model *handle, PassKind kind, const braid_batch *batch, float *logprobs, float *entropies,
                        Error *err) {
    handle->forward = NULL;
    if (!read_common_batch(handle, batch, err)) return false;
    Pass *pass = model_pass_for_tokens(handle->model, kind, MTP_UNUSED, batch->tokens);
    const Row *rows[] = {handle->row};
    if (!pass_feed(handle->model, pass, &(Feed){.rows = rows, .count = 1}, err)) return false;
    program_run(pass->program, FORWARD);
    if (kind == PASS_GRADIENT) handle->forward = pass;
    return fetch_results(handle, pass, pass->predictions[0].logprob, logprobs, err) &&
           fetch_results(handle, pass, pass->predictions[0].entropy, entropies, err);
}

bool braid_score(braid_model *model, const braid_batch *batch, float *logprobs, float *entropies, braid_error *error) {
    Error err;
    return api_result(run_forward(model, PASS_SCORE, batch, logprobs, entropies, &err), &err, error);
}

bool braid_forward(braid_model *model, const braid_batch *batch, float *logprobs, float *entropies,
                   braid_error *error) {
    Error err;
    const bool ok =
        api_is_trainable(model, &err) && run_forward(model, PASS_GRADIENT, batch, logprobs, entropies, &err);
    return api_result(ok, &err, error);
}

static void upload_gradient(const braid_model *handle, const Tensor *destination, const float *values) {
    const Pass *pass = handle->forward;
    const Row *row = handle->row;
    const float scale = (float)handle->optimiser->state.loss_scale;
    for (int64_t t = 0; t < width(destination); t++) {
        pass->weights[t] = values && t < row->length && row->loss_mask[t] ? scale * values[t] : 0;
    }
    program_upload(pass->program, destination, pass->weights, tensor_bytes(destination));
}

bool braid_backward(braid_model *model, const float *d_logprobs, const float *d_entropies, braid_error *error) {
    Error err;
    const Pass *pass = model->forward;
    if (!pass) return api_result(user_error(&err, "braid_backward must follow braid_forward directly."), &err, error);
    upload_gradient(model, pass->predictions[0].d_logprob, d_logprobs);
    upload_gradient(model, pass->predictions[0].d_entropy, d_entropies);
    program_run(pass->program, BACKWARD);
    model->forward = NULL;
    return api_result(model->model->device->wait(model->model->device, &err), &err, error);
}

bool braid_step(braid_model *model, double learning_rate, double *grad_norm, braid_error *error) {
    Error err;
    double norm = 0;
    model->forward = NULL;
    const StepRates rates = {learning_rate, learning_rate, options_number(model->options, "weight-decay")};
    const bool ok = api_is_trainable(model, &err) &&
                    ((learning_rate >= 0 && isfinite(learning_rate)) ||
                     user_error(&err, "the learning rate is %g, but must be 0 or more.", learning_rate)) &&
                    optimiser_step(model->optimiser, rates, &norm, &err);
    if (grad_norm) *grad_norm = norm;
    return api_result(ok, &err, error);
}

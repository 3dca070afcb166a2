/* The CUDA Device itself: its memory, its queue, its recordings and its failures. */
#include <stdlib.h>

#include "kernels/kernels.h"
#include "support/check.h"

static Device *open_or_skip(void) {
    Error err;
    Device *device = cuda_device_open(&(DeviceRequest){0}, &err);
    assert_int_equal(device != NULL, cuda_device_present());
    if (device) return device;
    print_message("skipped: %s\n", err.message);
    skip();
    return NULL;
}

static void download_now(Device *device, void *host, const void *source, size_t bytes) {
    Error err;
    device->download(device, host, source, bytes);
    assert_ok(device->wait(device, &err), &err);
}

static void uploads_arrive_although_their_source_is_reused(void **state) {
    static const struct {
        const char *why;
        size_t piece, pieces;
    } cases[] = {
        {"small pieces that share a segment of the ring", 1001, 300},
        {"pieces that cross segments and lap the ring", 3000001, 30},
        {"one piece larger than the ring", 90000001, 1},
    };
    Device *device = open_or_skip();
    for (size_t i = 0; i < COUNT(cases); i++) {
        const size_t piece = cases[i].piece, bytes = piece * cases[i].pieces;
        unsigned char *memory = device->allocate(device, bytes);
        unsigned char *host = malloc(bytes);
        assert_true(memory && host);
        for (size_t first = 0; first < bytes; first += piece) {
            for (size_t j = 0; j < piece; j++) host[j] = (unsigned char)((first + j) % 251);
            device->upload(device, memory + first, host, piece);
        }
        memset(host, 0, bytes);
        download_now(device, host, memory, bytes);
        for (size_t j = 0; j < bytes; j++) {
            if (host[j] != j % 251) fail_msg("%s: byte %zu is %d", cases[i].why, j, host[j]);
        }
        free(host);
        device->release(device, memory);
    }
    device->close(device);
}

/* The product is the device's first, so cuBLASLt is opened in the middle of the recording. */
static void a_recording_runs_only_when_replayed_and_on_the_current_data(void **state) {
    Device *device = open_or_skip();
    float *memory = device->allocate(device, 12 * sizeof(float));
    const Matrix a = matrix_dense(memory, 2, 2, DTYPE_F32);
    const Matrix square = matrix_dense(memory + 4, 2, 2, DTYPE_F32);
    const Matrix total = matrix_dense(memory + 8, 2, 2, DTYPE_F32);
    const Matmul product = {.a = a, .b = a, .c = square, .accumulate = true};
    Launch measure = {.device = device, .measuring = true, .scratch = MEASURING_ADDRESS};
    device->kernels->matmul(&measure, &product);
    Launch launch = {.device = device, .scratch = device->allocate(device, measure.scratch_used)};
    device->upload(device, a.data, (float[]){9, 9, 9, 9}, 4 * sizeof(float));

    device->record(device);
    device->clear(device, square.data, 4 * sizeof(float));
    device->kernels->matmul(&launch, &product);
    device->kernels->combine(&launch, &(Combine){.a = total, .b = square, .y = total, .scale = 1});
    Recording *recording = device->finish_recording(device);
    assert_non_null(recording);

    device->upload(device, a.data, (float[]){1, 2, 3, 4}, 4 * sizeof(float));
    device->replay(device, recording);
    device->upload(device, a.data, (float[]){0, 1, 1, 0}, 4 * sizeof(float));
    device->replay(device, recording);
    float found[4];
    download_now(device, found, total.data, sizeof found);
    const float expected[4] = {7 + 1, 10, 15, 22 + 1};
    for (size_t i = 0; i < COUNT(found); i++) assert_near("the sum of two squares", found[i], expected[i], 0);

    device->release_recording(device, recording);
    device->release(device, launch.scratch);
    device->release(device, memory);
    device->close(device);
}

static void lack_of_room_is_no_failure_of_the_device(void **state) {
    Device *device = open_or_skip();
    assert_null(device->allocate(device, (size_t)1 << 46));
    Error err;
    assert_ok(device->wait(device, &err), &err);
    device->close(device);
}

static void the_first_failure_stays(void **state) {
    Device *device = open_or_skip();
    assert_null(device->finish_recording(device)); /* none was started */
    device->replay(device, NULL);
    for (int i = 0; i < 2; i++) {
        Error err;
        assert_false(device->wait(device, &err));
        assert_non_null(strstr(err.message, "could not finish a recording"));
    }
    device->close(device);
}

static void measuring_needs_no_gpu(void **state) {
    Error err;
    Device *device = cuda_device_open(&(DeviceRequest){.measure_only = true}, &err);
    if (!device) {
        assert_refused(false, &err, "built without CUDA");
        return;
    }
    assert_near("an H100's peak", device->peak_flops, 989e12, 0);
    Launch launch = {.device = device, .measuring = true, .scratch = MEASURING_ADDRESS};
    const ColumnSum sum = {matrix_dense(MEASURING_ADDRESS, 4096, 1024, DTYPE_BF16), (float *)MEASURING_ADDRESS};
    device->kernels->column_sum(&launch, &sum);
    assert_true(launch.scratch_used >= 1024 * sizeof(float));
    assert_ok(device->wait(device, &err), &err);
    device->close(device);
}

/* The harness counts every NaN as wrong, so this is here. Hiding one would give a broken model a plausible loss. */
static void a_logit_of_nan_reaches_the_loss(void **state) {
    typedef struct Memory {
        float logits[4], whole, sharded;
        int32_t label;
        LogitSummary summary;
    } Memory;
    Device *device = open_or_skip();
    Memory host = {.logits = {1, 2, NAN, 3}}, *memory = device->allocate(device, sizeof host);
    device->upload(device, memory, &host, sizeof host);
    const Matrix logits = matrix_dense(memory->logits, 1, COUNT(host.logits), DTYPE_F32);
    const TokenLoss whole = {logits, 1, &memory->label, &memory->whole};
    const ShardLoss shard = {{logits, 1, &memory->label, &memory->sharded}, .shards = 1, .summaries = &memory->summary};
    Launch launch = {.device = device};
    device->kernels->token_loss(&launch, &whole);
    device->kernels->shard_summary(&launch, &shard);
    device->kernels->shard_loss(&launch, &shard);
    download_now(device, &host, memory, sizeof host);
    assert_true(isnan(host.whole));
    assert_true(isnan(host.sharded));
    device->release(device, memory);
    device->close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uploads_arrive_although_their_source_is_reused),
        cmocka_unit_test(a_recording_runs_only_when_replayed_and_on_the_current_data),
        cmocka_unit_test(lack_of_room_is_no_failure_of_the_device),
        cmocka_unit_test(the_first_failure_stays),
        cmocka_unit_test(measuring_needs_no_gpu),
        cmocka_unit_test(a_logit_of_nan_reaches_the_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* What the CPU back end promises beyond its kernels' values. */
#include <dirent.h>
#include <float.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/kernels.h"
#include "support/check.h"

enum { SIDE = 512, SCRATCH_BYTES = 16 << 20 };

typedef struct Fixture {
    Device *device;
    Launch launch;
    Matrix a, b, c;
} Fixture;

static Fixture fixture_open(int threads) {
    Error err = {0};
    Device *device = cpu_device_open(&(DeviceRequest){.threads = threads}, &err);
    assert_ok(device, &err);
    REQUIRE(device);
    float *memory = device->allocate(device, 3L * SIDE * SIDE * sizeof(float));
    const Matrix all = matrix_dense(memory, 3L * SIDE, SIDE, DTYPE_F32);
    return (Fixture){device,
                     {device, .scratch = device->allocate(device, SCRATCH_BYTES)},
                     matrix_rows(all, 0, SIDE),
                     matrix_rows(all, SIDE, SIDE),
                     matrix_rows(all, 2L * SIDE, SIDE)};
}

static void fixture_close(Fixture *f) {
    f->device->release(f->device, f->launch.scratch);
    f->device->release(f->device, f->a.data);
    f->device->close(f->device);
}

static int threads_of_process(void) {
    DIR *directory = opendir("/proc/self/task");
    REQUIRE(directory);
    int count = 0;
    for (const struct dirent *entry = readdir(directory); entry; entry = readdir(directory)) {
        count += entry->d_name[0] != '.';
    }
    closedir(directory);
    return count;
}

/* It must run before any test that starts threads, since OpenMP keeps them. */
static void a_product_on_one_thread_starts_no_others(void **state) {
    omp_set_num_threads(4);
    Fixture f = fixture_open(1);
    const int before = threads_of_process();
    f.device->kernels->matmul(&f.launch, &(Matmul){f.a, f.b, f.c, .transpose_b = true});
    assert_int_equal(threads_of_process(), before);
    assert_int_equal(omp_get_max_threads(), 4);
    fixture_close(&f);
}

static void denormals_are_flushed_inside_kernels_only(void **state) {
    Fixture f = fixture_open(3);
    float *a = f.a.data;
    const float *c = f.c.data;
    for (int i = 0; i < SIDE * SIDE; i++) a[i] = FLT_MIN;
    f.device->kernels->combine(&f.launch, &(Combine){.a = f.a, .y = f.c, .scale = 0.5F});
    const volatile float smallest = FLT_MIN;
    assert_true(smallest / 2 > 0);
    for (int i = 0; i < SIDE * SIDE; i++) assert_true(c[i] == 0);
    fixture_close(&f);
}

static void an_instruction_set_is_honoured_or_refused(void **state) {
    setenv("BRAID_CPU_ISA", "baseline", 1);
    Fixture f = fixture_open(1);
    assert_non_null(strstr(f.device->description, "baseline"));
    fixture_close(&f);

    Error err = {0};
    setenv("BRAID_CPU_ISA", "mmx", 1);
    assert_refused(cpu_device_open(&(DeviceRequest){0}, &err), &err, "BRAID_CPU_ISA is \"mmx\"");
    unsetenv("BRAID_CPU_ISA");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_product_on_one_thread_starts_no_others),
        cmocka_unit_test(denormals_are_flushed_inside_kernels_only),
        cmocka_unit_test(an_instruction_set_is_honoured_or_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

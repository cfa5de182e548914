/* What only the CPU back end has: its number conversions, its memory, its threads and its order of summing. */
#include <omp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "kernels/cpu/loops.h"
#include "kernels/numbers.h"
#include "tests/kernels/values.h"

static int open_cpu(void **state) {
    kt_seed("cpu");
    return lt_cpu_open(&(lt_backend_options){0}, (lt_backend **)state, NULL);
}

static int close_cpu(void **state) {
    lt_backend *backend = *state;
    backend->device->close(backend);
    return 0;
}

static void every_fp8_code_is_read(void **state) {
    (void)state;
    uint8_t codes[256];
    float wide[256];
    for (int32_t i = 0; i < 256; i++)
        codes[i] = i;
    lt_cpu_dequantize(codes, LT_FP8, 2, 256, wide);
    for (int32_t i = 0; i < 256; i++) {
        double want = kt_load(codes, LT_FP8, i);
        assert_true(isnan(want) ? isnan(lt_from_fp8(i)) : lt_from_fp8(i) == want);
        assert_true(isnan(want) ? isnan(wide[i]) : wide[i] == 2 * want);
    }
}

/* Every tie of either format, with the floats on both sides of it. */
static void rounding_is_to_nearest_even(void **state) {
    (void)state;
    for (uint32_t high = 0; high < 1 << 17; high++) {
        for (int32_t step = -1; step <= 1; step++) {
            float value = lt_bits_float((high << 15) + step);
            float fp8 = lt_from_fp8(lt_to_fp8(value));
            float bf16 = lt_from_bf16(lt_to_bf16(value));
            assert_true(isnan(value) ? isnan(fp8) : fp8 == kt_round(value, LT_FP8));
            if (fpclassify(value) != FP_SUBNORMAL)
                assert_true(isnan(value) ? isnan(bf16) : bf16 == (float)kt_round(value, LT_BF16));
        }
    }
}

static void memory_is_zeroed_and_touched_lazily(void **state) {
    lt_backend *backend = *state;
    size_t bytes = 256 << 20;
    assert_true(backend->device->free_bytes(backend) > 0);
    assert_true(backend->device->free_bytes(backend) <= (size_t)sysconf(_SC_PHYS_PAGES) * getpagesize());
    uint8_t *memory = backend->device->allocate(backend, bytes);
    assert_non_null(memory);
    assert_int_equal((uintptr_t)memory % 256, 0);
    unsigned char resident = 1;
    assert_int_equal(mincore(memory + bytes / 2, 1, &resident), 0);
    assert_int_equal(resident & 1, 0);
    assert_int_equal(memory[0] | memory[bytes - 1], 0);
    backend->device->release(backend, memory);
    assert_null(backend->device->allocate(backend, SIZE_MAX));
    assert_null(backend->device->allocate(backend, SIZE_MAX / 2));
}

/* The kernel refuses to write into it, which shows the protection without a crash. */
static void sealed_memory_is_read_only(void **state) {
    lt_backend *backend = *state;
    char *memory = backend->device->allocate(backend, 10000);
    assert_non_null(memory);
    assert_int_equal(backend->device->upload(backend, memory + 9998, "ab", 2, NULL), 0);
    assert_int_equal(backend->device->seal(backend, memory, NULL), 0);
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], "x", 1), 1);
    assert_int_equal(read(ends[0], memory + 9999, 1), -1);
    assert_memory_equal(memory + 9998, "ab", 2);
    close(ends[0]);
    close(ends[1]);
    backend->device->release(backend, memory);
}

static void a_row_is_the_same_in_any_batch(void **state) {
    lt_backend *backend = *state;
    enum { ROWS = 53, OUTPUTS = 70, COLS = 1168 };
    static uint16_t weights[OUTPUTS * COLS];
    static float x[ROWS][COLS];
    static float together[ROWS][OUTPUTS];
    float scales[12];
    for (size_t i = 0; i < LT_COUNT(scales); i++)
        scales[i] = kt_between(1, 2);
    for (int32_t row = 0; row < ROWS; row++)
        kt_fill_stored(x[row], LT_F32, COLS);
    for (lt_dtype dtype = LT_BF16; dtype <= LT_FP8; dtype++) {
        kt_fill_stored(weights, dtype, LT_COUNT(weights));
        lt_linear_params p = {.rows = ROWS, .x = x, .x_stride = COLS, .out = together, .out_stride = OUTPUTS};
        p.weight = (lt_matrix){.data = weights, .dtype = dtype, .count = 1, .rows = OUTPUTS, .cols = COLS};
        p.weight.scales = dtype == LT_FP8 ? scales : NULL;
        p.out_f32 = true;
        backend->ops->linear(backend, &p);
        for (int32_t row = 0; row < ROWS; row++) {
            float alone[OUTPUTS];
            p.rows = 1;
            p.x = x[row];
            p.out = alone;
            backend->ops->linear(backend, &p);
            assert_memory_equal(alone, together[row], sizeof alone);
        }
    }
}

static double processor_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Processor time is counted, and the best of several tries taken, so that a busy machine cannot fail it. */
static void idle_threads_stop_spinning(void **state) {
    lt_backend *backend = *state;
    if (getenv("OMP_WAIT_POLICY"))
        skip();
    static uint16_t weights[256 * 256];
    lt_randomise_params p = {.matrix = {.data = weights, .dtype = LT_BF16, .count = 1, .rows = 256, .cols = 256},
                             .deviation = 1};
    omp_set_num_threads(2);
    double least = INFINITY;
    for (int32_t i = 0; i < 5; i++) {
        backend->ops->randomise(backend, &p);
        double before = processor_seconds();
        usleep(30000);
        least = fmin(least, processor_seconds() - before);
    }
    assert_true(least < 1e-3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_fp8_code_is_read),
        cmocka_unit_test(rounding_is_to_nearest_even),
        cmocka_unit_test(memory_is_zeroed_and_touched_lazily),
        cmocka_unit_test(sealed_memory_is_read_only),
        cmocka_unit_test(a_row_is_the_same_in_any_batch),
        cmocka_unit_test(idle_threads_stop_spinning),
    };
    return cmocka_run_group_tests(tests, open_cpu, close_cpu);
}

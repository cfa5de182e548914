/* NVFP4: its rounding and layout, making weights, and the dense and grouped GEMMs with and without rounded inputs. */
#include <math.h>
#include <string.h>

#include "kernels/nvfp4.h"
#include "tests/kernels/experts_case.h"
#include "tests/kernels/linear_case.h"

enum { MAX_ROWS = 2200, MAX_EXPERTS = 257, MAX_TOP_K = 9 };

/* ---- The format ---- */

static void ties_go_to_the_even_code(void **state) {
    (void)state;
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    for (uint32_t code = 0; code < 8; code++) {
        assert_true(lt_from_e2m1(code) == sizes[code] && lt_from_e2m1(code + 8) == -sizes[code]);
        assert_int_equal(lt_to_e2m1(sizes[code]), code);
    }
    for (uint32_t code = 0; code < 7; code++) {
        float tie = (sizes[code] + sizes[code + 1]) / 2;
        assert_int_equal(lt_to_e2m1(nextafterf(tie, 0)), code);
        assert_int_equal(lt_to_e2m1(tie), code + code % 2);
        assert_int_equal(lt_to_e2m1(-tie), 8 + code + code % 2);
        assert_int_equal(lt_to_e2m1(nextafterf(tie, 6)), code + 1);
    }
    assert_int_equal(lt_to_e2m1(INFINITY), 7);
    assert_int_equal(lt_to_e2m1(-1000), 15);
}

/* The cuBLAS manual, "1D Block Scaling Factors Layout", says where each tile starts and which row ("outer") and group
 * ("inner") each of its bytes belongs to. The back end goes the other way. */
static void scales_lie_as_cublas_reads_them(void **state) {
    (void)state;
    enum { BLOCK_ROWS = 3, GROUPS = 20 };
    for (int32_t block_row = 0; block_row < BLOCK_ROWS; block_row++) {
        for (int32_t first_group = 0; first_group < GROUPS; first_group += 4) {
            int32_t tile = (first_group + block_row * GROUPS) * 128;
            for (int32_t byte = 0; byte < 512; byte++) {
                int32_t outer = byte % 16 / 4 * 32 + byte / 16;
                int32_t inner = byte % 4;
                assert_int_equal(lt_tiled_scale_offset(block_row * 128 + outer, first_group + inner, GROUPS),
                                 tile + byte);
            }
        }
    }
}

/* ---- Making weights. Their order is private, so they are read back through a GEMM with the identity. ---- */

typedef struct weights_case {
    kt_matrix matrix;
    kt_matrix bf16;     /* to quantise */
    kt_buffer *x, *out; /* [cols][cols], and [count][cols][rows] */
} weights_case;

static const float deviation = 0.02F;

static weights_case new_weights_case(int32_t count, int32_t rows, int32_t cols) {
    weights_case c = {.matrix = kt_random_matrix(LT_NVFP4, count, rows, cols)};
    c.matrix.data = kt_output(c.matrix.data->count, 1); /* so that its guard zones are checked */
    c.x = kt_input((size_t)cols * cols, KT_ACT);
    for (size_t i = 0; i < c.x->count; i++)
        ((float *)c.x->initial)[i] = i % (cols + 1) == 0 ? 1 : 0;
    c.out = kt_output((size_t)count * cols * rows, sizeof(float));
    return c;
}

static void read_back(const weights_case *c, lt_backend *backend) {
    lt_matrix all = kt_device_matrix(&c->matrix);
    for (size_t i = 0; i < (size_t)all.count; i++) {
        lt_linear_params p = {.rows = all.cols, .weight = all, .x = kt_at(c->x, 0), .x_stride = all.cols};
        p.weight.data = (char *)all.data + i * lt_fp4_bytes(all.rows, all.cols);
        p.weight.scales += i * lt_scale_rows(all.rows);
        p.weight.count = 1;
        p.out = kt_at(c->out, i * all.cols * all.rows);
        p.out_stride = all.rows;
        p.out_f32 = true;
        backend->ops->linear(backend, &p);
    }
}

static double weight_read(const weights_case *c, size_t index, int32_t row, int32_t col) {
    return ((float *)c->out->got)[(index * c->matrix.shape.cols + col) * c->matrix.shape.rows + row];
}

static void check_weights(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    (void)backend;
    lt_matrix m = c->matrix.shape;
    for (size_t line = 0; line < (size_t)m.count * m.rows; line++) {
        size_t index = line / m.rows;
        int32_t row = (int32_t)(line % m.rows);
        float global_scale = ((float *)c->matrix.scales->initial)[index * lt_scale_rows(m.rows) + row / 128];
        for (int32_t col = 0; col < m.cols; col += 16) {
            double want[16];
            for (int32_t i = 0; i < 16; i++)
                want[i] = c->bf16.data ? kt_load(c->bf16.data->initial, LT_BF16, line * m.cols + col + i)
                                       : kt_fp4_weight(&c->matrix, index, row, col + i);
            if (c->bf16.data)
                kt_round_fp4(want, global_scale);
            for (int32_t i = 0; i < 16; i++) {
                double got = weight_read(c, index, row, col + i);
                kt_expect(fabs(got - want[i]) <= 1e-6 * fabs(want[i]), "weight [%zu][%d][%d] is %g for %g", index, row,
                          col + i, got, want[i]);
            }
        }
    }
}

static const int32_t sizes[][3] = {{1, 128, 128}, {1, 576, 96}, {3, 131, 272}};

static void queue_pack(const void *context, lt_backend *backend) {
    const weights_case *c = context;
    kt_pack(backend, &c->matrix);
    read_back(c, backend);
}

/* Every scale but NaN: zero, subnormal, largest and negative ones too. */
static void pack(void) {
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        if (!kt_begin(0, "pack %dx%dx%d", sizes[i][0], sizes[i][1], sizes[i][2]))
            continue;
        weights_case c = new_weights_case(sizes[i][0], sizes[i][1], sizes[i][2]);
        for (size_t group = 0; group < c.matrix.group_scales->count; group++)
            ((uint8_t *)c.matrix.group_scales->initial)[group] = group % 127 + group / 127 % 2 * 128;
        kt_run(queue_pack, check_weights, &c);
    }
}

enum { PART_ROWS = 70, PART_COLS = 48 };

/* A corner of the rows that the case holds, as a loader passes it when it pads a matrix. */
static void queue_part(const void *context, lt_backend *backend) {
    const weights_case *c = context;
    lt_matrix m = kt_device_matrix(&c->matrix);
    backend->ops->pack_fp4(backend,
                           &(lt_pack_fp4_params){PART_ROWS, PART_COLS, kt_at(c->matrix.codes, 0),
                                                 kt_at(c->matrix.group_scales, 0), m.cols / 2, m.cols / 16, m, 0, 0});
    read_back(c, backend);
}

static void check_part(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    (void)backend;
    for (int32_t row = 0; row < c->matrix.shape.rows; row++) {
        for (int32_t col = 0; col < c->matrix.shape.cols; col++) {
            double want = row < PART_ROWS && col < PART_COLS ? kt_fp4_weight(&c->matrix, 0, row, col) : 0;
            kt_expect(fabs(weight_read(c, 0, row, col) - want) <= 1e-6 * fabs(want), "weight [%d][%d] is %g for %g",
                      row, col, weight_read(c, 0, row, col), want);
        }
    }
}

static void pack_zeroes_the_rest(void) {
    if (!kt_begin(0, "pack a part"))
        return;
    weights_case c = new_weights_case(1, 128, 256);
    kt_run(queue_part, check_part, &c);
}

static void queue_quantise(const void *context, lt_backend *backend) {
    const weights_case *c = context;
    backend->ops->quantise(backend, &(lt_quantise_params){kt_device_matrix(&c->bf16), kt_device_matrix(&c->matrix)});
    read_back(c, backend);
}

/* Global scales that are powers of two give many ties; their range makes groups' scales saturate and underflow. */
static void quantise(void) {
    static const float global_scales[] = {0x1p-13F, 1e-5F, 3, 0.0007F, 20, 0x1p-3F};
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        if (!kt_begin(0, "quantise %dx%dx%d", sizes[i][0], sizes[i][1], sizes[i][2]))
            continue;
        weights_case c = new_weights_case(sizes[i][0], sizes[i][1], sizes[i][2]);
        c.bf16 = kt_random_matrix(LT_BF16, sizes[i][0], sizes[i][1], sizes[i][2]);
        memset(c.bf16.data->initial, 0, sizeof(uint16_t) * 40);
        memcpy(c.matrix.scales->initial, global_scales, sizeof(float) * c.matrix.scales->count);
        kt_run(queue_quantise, check_weights, &c);
    }
}

static void queue_random(const void *context, lt_backend *backend) {
    const weights_case *c = context;
    backend->ops->randomise(backend, &(lt_randomise_params){kt_device_matrix(&c->matrix), 7, deviation});
    read_back(c, backend);
}

static void check_random(const void *context, const lt_backend *backend) {
    const weights_case *c = context;
    (void)backend;
    const float *weights = c->out->got;
    size_t count = c->out->count;
    double noise = 5 / sqrt((double)count);
    double mean = 0;
    for (size_t i = 0; i < count; i++)
        mean += weights[i] / deviation / (double)count;
    kt_expect(fabs(mean) < noise, "the mean is %g deviations", mean);
    const size_t lags[] = {0, 1, c->matrix.shape.rows, (size_t)c->matrix.shape.rows * 8, count / 3};
    for (size_t i = 0; i < LT_COUNT(lags); i++) {
        double correlation = 0;
        for (size_t j = 0; j < count; j++)
            correlation += weights[j] * weights[(j + lags[i]) % count] / (deviation * deviation) / (double)count;
        kt_expect(lags[i] ? fabs(correlation) < noise : fabs(correlation - 1) < 0.06,
                  "values %zu apart have a correlation of %g", lags[i], correlation);
    }
    for (int32_t i = 0; i < c->matrix.shape.count; i++)
        kt_expect(((float *)c->matrix.input_scales->got)[i] == LT_NVFP4_RANDOM_INPUT_SCALE, "input scale %d is unset",
                  i);
}

static void randomise(void) {
    for (size_t i = 0; i < LT_COUNT(sizes); i++) {
        if (!kt_begin(0, "randomise %dx%dx%d", sizes[i][0], sizes[i][1], sizes[i][2]))
            continue;
        weights_case c = new_weights_case(sizes[i][0], sizes[i][1], sizes[i][2]);
        c.matrix.scales = kt_output(c.matrix.scales->count, sizeof(float));
        c.matrix.input_scales = kt_output(sizes[i][0], sizeof(float));
        kt_run(queue_random, check_random, &c);
    }
}

/* ---- Dense GEMMs ---- */

typedef kt_linear_shape dense;

/* The row counts end with 0. */
static void run_dense(dense s, const int32_t *rows) {
    for (; *rows; rows++)
        kt_linear_case(s, LT_NVFP4, *rows, 0, 0);
}

static const int32_t every_count[] = {1, 2, 8, 15, 16, 17, 33, 64, 65, 128, 129, 300, 1500, 0};
static const int32_t some_counts[] = {1, 17, 40, 131, 0};

static void dense_shapes(void) {
    run_dense((dense){.outputs = 256, .cols = 384}, every_count);
    run_dense((dense){.outputs = 384, .cols = 1408, .gap = 8}, some_counts);
    run_dense((dense){.outputs = 200, .cols = 592, .gap = 24}, some_counts);
    run_dense((dense){.outputs = 3072, .cols = 1104}, (const int32_t[]){20, 100, 0});
    run_dense((dense){.outputs = 48, .cols = 16}, (const int32_t[]){1, 33, MAX_ROWS, 0});
    run_dense((dense){.outputs = 128, .cols = 96, .heads = 3, .gap = 8}, some_counts);
}

static void dense_variants(void) {
    run_dense((dense){.outputs = 256, .cols = 256, .gated = true}, every_count);
    run_dense((dense){.outputs = 768, .cols = 96, .gated = true, .gap = 8}, some_counts);
    run_dense((dense){.outputs = 320, .cols = 256, .bias = true, .gap = 16}, some_counts);
    run_dense((dense){.outputs = 77, .cols = 96, .bias = true, .out_f32 = true}, some_counts);
    run_dense((dense){.outputs = 259, .cols = 576, .out_f32 = true, .gap = 8}, some_counts);
}

/* Hopper splits these along K. */
static void few_rows_of_many_columns(void) {
    static const int32_t rows[] = {1, 5, 33, 0};
    run_dense((dense){.outputs = 136, .cols = 4112}, rows);
    run_dense((dense){.outputs = 512, .cols = 2304, .gated = true}, rows);
    run_dense((dense){.outputs = 300, .cols = 1408, .bias = true, .out_f32 = true}, rows);
}

/* ---- Experts ---- */

static const kt_experts_shape tiny = {LT_NVFP4, 256, 128, .routed = 16, .chosen = 3, .shared = 1};

static void run_experts(kt_experts_shape s, const int32_t *rows) {
    for (; *rows; rows++)
        kt_experts_case(s, *rows, *rows, -1);
}

static void experts(void) {
    run_experts(tiny, (const int32_t[]){1, 3, 16, 17, 33, 64, 65, 129, 1500, 0});
    run_experts((kt_experts_shape){LT_NVFP4, 128, 128, .routed = 256, .chosen = 8, .shared = 1},
                (const int32_t[]){4, 70, 0});
    run_experts((kt_experts_shape){LT_NVFP4, 208, 384, .routed = 4, .chosen = 2}, some_counts);
    kt_experts_shape skewed = tiny;
    skewed.skewed = true;
    run_experts(skewed, (const int32_t[]){33, 300, 0});
}

/* Five rows padded to eight, and one bad row among many. */
static void rows_stay_apart(void) {
    for (int32_t gated = 0; gated < 2; gated++) {
        kt_linear_case((dense){.outputs = 256, .cols = 592, .gated = gated}, LT_NVFP4, 8, 5, 3);
        kt_linear_case((dense){.outputs = 256, .cols = 592, .gated = gated}, LT_NVFP4, 130, 70, 1);
    }
    kt_experts_case(tiny, 5, 8, 7);
    kt_experts_case(tiny, 6, 6, 2);
    kt_experts_case(tiny, 150, 160, 70);
}

static void published_shapes(void) {
    run_dense((dense){.outputs = 7168, .cols = KT_MAX_COLS}, (const int32_t[]){1, 40, 0});
    run_dense((dense){.outputs = 22016, .cols = 2048, .gated = true}, (const int32_t[]){3, 130, 0});
    run_dense((dense){.outputs = 2048, .cols = 11008}, (const int32_t[]){16, 300, 0});
    run_experts((kt_experts_shape){LT_NVFP4, 2048, 1408, .routed = 10, .chosen = 6, .shared = 2},
                (const int32_t[]){1, 16, 64, 200, 0});
    run_experts((kt_experts_shape){LT_NVFP4, KT_MAX_HIDDEN, 2048, .routed = 3, .chosen = 2, .shared = 1},
                (const int32_t[]){5, 0});
}

int main(int argc, char **argv) {
    kt_start(argc, argv,
             (lt_op_limits){.rows = MAX_ROWS,
                            .matrix_cols = KT_MAX_COLS,
                            .experts = MAX_EXPERTS,
                            .top_k = MAX_TOP_K,
                            .hidden_dim = KT_MAX_HIDDEN,
                            .expert_dim = KT_MAX_WIDTH});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ties_go_to_the_even_code),
        cmocka_unit_test(scales_lie_as_cublas_reads_them),
        KT_TESTS(pack),
        KT_TESTS(pack_zeroes_the_rest),
        KT_TESTS(quantise),
        KT_TESTS(randomise),
        KT_TESTS(dense_shapes),
        KT_TESTS(dense_variants),
        KT_TESTS(few_rows_of_many_columns),
        KT_TESTS(experts),
        KT_TESTS(rows_stay_apart),
        KT_TESTS(published_shapes),
    };
    return cmocka_run_group_tests(tests, NULL, kt_finish);
}

/* `make run`: one attention layer on random input, its error against the f64 reference, and its
 * speed. */
#include <multihead.h>
#include <reference.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { TOKENS = 512, MODEL = 512, HEADS = 8 };

static float x[TOKENS * MODEL], y[TOKENS * MODEL], weights[4][MODEL * MODEL];
static double exact[TOKENS * MODEL];

static void randomize(float *values, int count, float limit) {
    for (int n = 0; n < count; n++)
        values[n] = limit * (float)(2 * drand48() - 1);
}

static double seconds() {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main() {
    /* Tensors describe memory that you own. */
    randomize(x, TOKENS * MODEL, 2);
    const mha_tensor input = MHA_TENSOR(x, MHA_F32, TOKENS, MODEL);
    const mha_tensor output = MHA_TENSOR(y, MHA_F32, TOKENS, MODEL);
    mha_tensor w[4];
    for (int n = 0; n < 4; n++) {
        randomize(weights[n], MODEL * MODEL, 2 / sqrtf(MODEL));
        w[n] = MHA_TENSOR(weights[n], MHA_F32, MODEL, MODEL);
    }

    /* Whatever is left out keeps its default. */
    const mha_layer layer = {.heads = HEADS,
                             .query.weight = &w[0],
                             .key.weight = &w[1],
                             .value.weight = &w[2],
                             .output.weight = &w[3]};
    const mha_layer_io io = {.x = &input, .y = &output};
    const mha_options options = {.causal = true};

    double best = INFINITY;
    for (int run = 0; run < 20; run++) {
        const double start = seconds();
        if (mha_layer_forward(&layer, &io, &options) != MHA_OK) {
            fprintf(stderr, "%s\n", mha_last_error());
            return EXIT_FAILURE;
        }
        best = fmin(best, seconds() - start);
    }

    const mha_tensor reference = MHA_TENSOR(exact, MHA_F64, TOKENS, MODEL);
    ref_layer_forward(&layer, &(mha_layer_io){.x = &input, .y = &reference}, &options, nullptr);
    double squared_error = 0, squared_size = 0;
    for (int n = 0; n < TOKENS * MODEL; n++) {
        squared_error += (y[n] - exact[n]) * (y[n] - exact[n]);
        squared_size += exact[n] * exact[n];
    }
    const double error = sqrt(squared_error / squared_size);

    /* Four projections, and two products over the visible half of the pairs. */
    const double flops = 2.0 * TOKENS * MODEL * (4 * MODEL + TOKENS + 1);
    printf("Causal attention layer in f32: %d tokens, d_model %d, %d heads\n", TOKENS, MODEL,
           HEADS);
    printf("  y[0][0..3]  %.4f %.4f %.4f %.4f\n", y[0], y[1], y[2], y[3]);
    printf("  error       %.1e (relative RMS, against the f64 reference)\n", error);
    printf("  time        %.2f ms, %.0f GFLOP/s (%s kernels, %d threads)\n", 1e3 * best,
           1e-9 * flops / best, mha_get_isa(), mha_get_num_threads());
    return error < 1e-5 ? EXIT_SUCCESS : EXIT_FAILURE;
}

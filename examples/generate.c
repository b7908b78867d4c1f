/* A Llama-style layer (grouped heads, rotary positions) that reads a prompt into a KV cache and
 * then decodes one token at a time. The steps must equal one causal pass over all the tokens. */
#include <multihead.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PROMPT = 100, STEPS = 28, TOKENS = PROMPT + STEPS };
enum { HEADS = 8, KV_HEADS = 2, DIM = 32, MODEL = HEADS * DIM, KV_WIDTH = KV_HEADS * DIM };

static float x[TOKENS][MODEL], stepped[TOKENS][MODEL], at_once[TOKENS][MODEL];
static float w_q[MODEL * MODEL], w_k[KV_WIDTH * MODEL], w_v[KV_WIDTH * MODEL], w_o[MODEL * MODEL];

static void check(mha_status status) {
    if (status != MHA_OK) {
        fprintf(stderr, "%s\n", mha_last_error());
        exit(EXIT_FAILURE);
    }
}

static mha_tensor random_matrix(float *values, int rows, float limit) {
    for (int n = 0; n < rows * MODEL; n++)
        values[n] = limit * (float)(2 * drand48() - 1);
    return MHA_TENSOR(values, MHA_F32, rows, MODEL);
}

/* With a cache, the tokens join those that it holds and take the next positions. */
static void run(const mha_layer *layer, mha_cache *cache, float *in, float *out, int tokens) {
    const mha_tensor input = MHA_TENSOR(in, MHA_F32, 1, tokens, MODEL);
    const mha_tensor output = MHA_TENSOR(out, MHA_F32, 1, tokens, MODEL);
    const mha_layer_io io = {.x = &input, .y = &output, .cache = cache};
    check(mha_layer_forward(layer, &io, &(mha_options){.causal = true}));
}

int main() {
    const mha_tensor q = random_matrix(w_q, MODEL, 0.1F), k = random_matrix(w_k, KV_WIDTH, 0.1F);
    const mha_tensor v = random_matrix(w_v, KV_WIDTH, 0.1F), o = random_matrix(w_o, MODEL, 0.1F);
    float frequencies[DIM / 2];
    for (int i = 0; i < DIM / 2; i++)
        frequencies[i] = powf(10000, -2 * (float)i / DIM);
    const mha_tensor rotary = MHA_TENSOR(frequencies, MHA_F32, DIM / 2);
    const mha_layer layer = {.heads = HEADS,
                             .query.weight = &q,
                             .key.weight = &k,
                             .value.weight = &v,
                             .output.weight = &o,
                             .rotary_frequencies = &rotary};

    const mha_cache_config config = {
        .sequences = 1, .kv_heads = KV_HEADS, .dim = DIM, .capacity = TOKENS, .dtype = MHA_F32};
    mha_cache *cache = nullptr;
    check(mha_cache_create(&config, &cache));

    for (int t = 0; t < PROMPT; t++)
        random_matrix(x[t], 1, 2);
    run(&layer, cache, x[0], stepped[0], PROMPT);
    for (int t = PROMPT; t < TOKENS; t++) {
        random_matrix(x[t], 1, 2); /* a model would embed the token that it just chose */
        run(&layer, cache, x[t], stepped[t], 1);
    }
    mha_cache_destroy(cache);

    run(&layer, nullptr, x[0], at_once[0], TOKENS);
    double squared_difference = 0;
    for (int t = 0; t < TOKENS; t++)
        for (int c = 0; c < MODEL; c++)
            squared_difference += pow(stepped[t][c] - at_once[t][c], 2);
    const double difference = sqrt(squared_difference / (TOKENS * MODEL));
    printf("A prompt of %d tokens and %d steps differ from one causal pass by %.1e (RMS)\n", PROMPT,
           STEPS, difference);
    return difference < 1e-5 ? EXIT_SUCCESS : EXIT_FAILURE;
}

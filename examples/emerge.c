/* `make emerge`: trains a two-layer, attention-only model and watches its heads specialise.
 *
 * Each sequence repeats a few random tokens: A B C D A B C D A B ... The period varies, so position
 * is no help. To predict what follows A, the model must find the earlier A and copy the token
 * after it. That takes two heads:
 *
 *     layer 0, a previous-token head, notes at B that A came before;
 *     layer 1, an induction head, at the next A looks for that note, and so finds B.
 *
 * Usage: emerge [SEED] */
#include <multihead.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 2, HEADS = 2, DIM = 32, MODEL = HEADS * DIM, VOCABULARY = 32 };
enum { BATCH = 16, LENGTH = 32, TOKENS = BATCH * LENGTH, SHORTEST = 6, LONGEST = 20 };
enum { STEPS = 400, STEPS_PER_REPORT = 20 };
enum { QUERY, KEY, VALUE, OUTPUT, PROJECTIONS };

static const float learning_rate = 3e-3F, weight_decay = 0.1F;

/* Rotary positions turn half of each head, and leave the rest to match tokens at any distance. */
static const float frequencies[DIM / 4] = {1.5F, 1, 0.7F, 0.5F, 0.35F, 0.25F, 0.17F, 0.12F};

/* The optimizer sees the parameters as one flat list. */
typedef union parameters {
    struct {
        float embedding[VOCABULARY][MODEL], unembedding[VOCABULARY][MODEL];
        float weight[LAYERS][PROJECTIONS][MODEL * MODEL], bias[LAYERS][PROJECTIONS][MODEL];
    };
    float flat[(2 * VOCABULARY + LAYERS * PROJECTIONS * (MODEL + 1)) * MODEL];
} parameters;

static parameters model, gradient, momentum, variance;
constexpr int PARAMETERS = sizeof model.flat / sizeof(float);

static int32_t tokens[TOKENS], targets[TOKENS]; /* a target of -1 cannot be known yet */
static float stream[LAYERS + 1][TOKENS][MODEL], d_stream[TOKENS][MODEL];
static float saved[LAYERS][4][TOKENS * MODEL], normalizer[LAYERS][TOKENS * HEADS * 2];
static float gates[LAYERS][HEADS];
static double scores[LAYERS][BATCH][HEADS][MHA_STAT_COUNT];

typedef enum pass { TRAIN, MEASURE, BACKWARD } pass;

static void check(mha_status status) {
    if (status != MHA_OK) {
        fprintf(stderr, "%s\n", mha_last_error());
        exit(EXIT_FAILURE);
    }
}

static void add_scaled(float *restrict sum, float factor, const float *restrict row) {
    for (int c = 0; c < MODEL; c++)
        sum[c] += factor * row[c];
}

static mha_tensor per_token(const void *data) {
    return MHA_TENSOR(data, MHA_F32, BATCH, LENGTH, MODEL);
}

/* Describes one projection of `p`, in two tensors that the caller keeps. */
static mha_projection projection(parameters *p, int layer, int which, mha_tensor storage[][2]) {
    storage[which][0] = MHA_TENSOR(p->weight[layer][which], MHA_F32, MODEL, MODEL);
    storage[which][1] = MHA_TENSOR(p->bias[layer][which], MHA_F32, MODEL);
    return (mha_projection){&storage[which][0], &storage[which][1]};
}

/* Forward: stream[n + 1] = stream[n] + attention(stream[n]). Backward: the same for d_stream. */
static void run_layer(int n, pass what) {
    mha_tensor w[PROJECTIONS][2], d_w[PROJECTIONS][2];
    const mha_tensor rotary = MHA_TENSOR(frequencies, MHA_F32, DIM / 4);
    const mha_layer layer = {.heads = HEADS,
                             .query = projection(&model, n, QUERY, w),
                             .key = projection(&model, n, KEY, w),
                             .value = projection(&model, n, VALUE, w),
                             .output = projection(&model, n, OUTPUT, w),
                             .rotary_frequencies = &rotary};

    const mha_tensor x = per_token(stream[n]), y = per_token(stream[n + 1]);
    const mha_tensor q = per_token(saved[n][0]), k = per_token(saved[n][1]);
    const mha_tensor v = per_token(saved[n][2]), heads = per_token(saved[n][3]);
    const mha_layer_io io = {
        .x = &x, .y = &y, .saved_q = &q, .saved_k = &k, .saved_v = &v, .saved_heads = &heads};

    const mha_tensor sums = MHA_TENSOR(normalizer[n], MHA_F32, BATCH, HEADS, LENGTH, 2);
    const mha_tensor gate = MHA_TENSOR(gates[n], MHA_F32, HEADS);
    const mha_tensor ids = MHA_TENSOR(tokens, MHA_I32, BATCH, LENGTH);
    const mha_tensor means = MHA_TENSOR(scores[n], MHA_F64, BATCH, HEADS, MHA_STAT_COUNT);
    const mha_statistics statistics = {.tokens = &ids, .means = &means};
    const mha_options options = {.causal = true,
                                 .normalizer = &sums,
                                 .gates = &gate,
                                 .statistics = what == MEASURE ? &statistics : nullptr};

    if (what != BACKWARD) {
        check(mha_layer_forward(&layer, &io, &options));
        for (int t = 0; t < TOKENS; t++)
            add_scaled(stream[n + 1][t], 1, stream[n][t]);
        return;
    }
    static float d_input[TOKENS][MODEL];
    const mha_tensor d_y = per_token(d_stream), d_x = per_token(d_input);
    const mha_layer_gradients gradients = {.y = &d_y,
                                           .x = &d_x,
                                           .query = projection(&gradient, n, QUERY, d_w),
                                           .key = projection(&gradient, n, KEY, d_w),
                                           .value = projection(&gradient, n, VALUE, d_w),
                                           .output = projection(&gradient, n, OUTPUT, d_w)};
    check(mha_layer_backward(&layer, &io, &options, &gradients));
    for (int t = 0; t < TOKENS; t++)
        add_scaled(d_stream[t], 1, d_input[t]);
}

static void draw_batch() {
    for (int start = 0; start < TOKENS; start += LENGTH) {
        int32_t shuffled[VOCABULARY] = {};
        for (int32_t n = 0; n < VOCABULARY; n++) {
            const long other = lrand48() % (n + 1);
            shuffled[n] = shuffled[other];
            shuffled[other] = n;
        }
        const long period = SHORTEST + lrand48() % (LONGEST - SHORTEST + 1);
        for (int i = 0; i < LENGTH; i++) {
            tokens[start + i] = shuffled[i % period];
            targets[start + i] = i < period ? -1 : shuffled[(i + 1) % period];
        }
    }
}

/* One token's cross-entropy. Adds its gradient to those of the unembedding and the stream. */
static double predict(int t) {
    const float *last = stream[LAYERS][t];
    double odds[VOCABULARY], total = 0;
    for (int word = 0; word < VOCABULARY; word++) {
        float logit = 0;
        for (int c = 0; c < MODEL; c++)
            logit += last[c] * model.unembedding[word][c];
        total += odds[word] = exp((double)logit);
    }
    for (int word = 0; word < VOCABULARY; word++) {
        const float d_logit = (float)(odds[word] / total - (word == targets[t]));
        add_scaled(gradient.unembedding[word], d_logit, last);
        add_scaled(d_stream[t], d_logit, model.unembedding[word]);
    }
    return log(total / odds[targets[t]]);
}

/* Returns the mean loss on the repeated part of a new batch. */
static double forward(pass what) {
    draw_batch();
    for (int t = 0; t < TOKENS; t++)
        memcpy(stream[0][t], model.embedding[tokens[t]], sizeof stream[0][t]);
    for (int n = 0; n < LAYERS; n++)
        run_layer(n, what);

    memset(&gradient, 0, sizeof gradient);
    memset(d_stream, 0, sizeof d_stream);
    double loss = 0, count = 0;
    for (int t = 0; t < TOKENS; t++)
        if (targets[t] >= 0) {
            loss += predict(t);
            count++;
        }
    return loss / count;
}

static void backward() {
    for (int n = LAYERS - 1; n >= 0; n--)
        run_layer(n, BACKWARD);
    for (int t = 0; t < TOKENS; t++)
        add_scaled(gradient.embedding[tokens[t]], 1, d_stream[t]);
}

static void adamw(int step) {
    const float first = 1 - powf(0.9F, (float)step), second = 1 - powf(0.99F, (float)step);
    for (int n = 0; n < PARAMETERS; n++) {
        const float g = gradient.flat[n];
        momentum.flat[n] += 0.1F * (g - momentum.flat[n]);
        variance.flat[n] += 0.01F * (g * g - variance.flat[n]);
        const float update = momentum.flat[n] / first / (sqrtf(variance.flat[n] / second) + 1e-4F);
        model.flat[n] -= learning_rate * (update + weight_decay * model.flat[n]);
    }
}

static double score(int layer, int head, mha_statistic which) {
    double sum = 0;
    for (int b = 0; b < BATCH; b++)
        sum += scores[layer][b][head][which];
    return sum / BATCH;
}

static int best_head(int layer, mha_statistic which) {
    int best = 0;
    for (int head = 1; head < HEADS; head++)
        if (score(layer, head, which) > score(layer, best, which))
            best = head;
    return best;
}

static void print_scores(int layer, mha_statistic which) {
    printf("  ");
    for (int head = 0; head < HEADS; head++) {
        const double value = score(layer, head, which);
        printf("  %d.%d %.2f %-10.*s", layer, head, value, (int)lround(10 * value), "##########");
    }
}

/* Opens every gate, or only those of the heads that do not look at the previous token. */
static void set_gates(bool without_previous) {
    for (int n = 0; n < LAYERS; n++)
        for (int head = 0; head < HEADS; head++)
            gates[n][head] =
                without_previous && score(n, head, MHA_STAT_PREVIOUS) > 0.5 ? 0.0F : 1.0F;
}

int main(int argc, char **argv) {
    srand48(argc > 1 ? strtol(argv[1], nullptr, 10) : 1);
    for (int n = 0; n < PARAMETERS; n++) /* the embedding comes first, and starts larger */
        model.flat[n] = (float)(2 * drand48() - 1) * (n < VOCABULARY * MODEL ? 1 : 0.1F);
    set_gates(false);

    printf("step   loss    %-44s%s\n", "weight on the previous token", "induction");
    double loss = 0;
    for (int step = 0; step <= STEPS; step++) {
        const bool report = step % STEPS_PER_REPORT == 0;
        loss = forward(report ? MEASURE : TRAIN);
        if (report) {
            printf("%4d  %5.2f", step, loss);
            print_scores(0, MHA_STAT_PREVIOUS);
            print_scores(1, MHA_STAT_INDUCTION);
            printf("\n");
        }
        backward();
        adamw(step + 1);
    }

    const int previous = best_head(0, MHA_STAT_PREVIOUS);
    const int induction = best_head(1, MHA_STAT_INDUCTION);
    if (score(0, previous, MHA_STAT_PREVIOUS) <= 0.5 ||
        score(1, induction, MHA_STAT_INDUCTION) <= 0.5) {
        printf("\nNo induction circuit formed. Try another seed.\n");
        return EXIT_FAILURE;
    }
    printf("\nHead 0.%d is a previous-token head, and head 1.%d an induction head.\n", previous,
           induction);
    set_gates(true);
    const double ablated = forward(MEASURE);
    printf("With the previous-token heads off, its score falls to %.2f and the loss goes from %.2f "
           "to %.2f.\n",
           score(1, induction, MHA_STAT_INDUCTION), loss, ablated);
    return ablated > loss + 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}

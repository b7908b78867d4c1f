/* Head statistics, read off the whole map. */
#include "head.h"

#include <math.h>
#include <stdlib.h>

/* The weight on some of a query's visible keys, and their number. */
typedef struct share {
    double weight, keys;
} share;

typedef struct mean {
    double sum, count;
} mean;

static void include(share *total, bool condition, double weight) {
    if (condition) {
        total->weight += weight;
        total->keys++;
    }
}

static void record(mean *total, bool condition, double value) {
    if (condition) {
        total->sum += value;
        total->count++;
    }
}

static bool same_token(const ref_sequence *s, const mha_tensor *tokens, int64_t a, int64_t b) {
    return tokens && a >= 0 && a < s->keys && b >= 0 && b < s->keys &&
           ref_get(tokens, REF_AT(s->batch, a)) == ref_get(tokens, REF_AT(s->batch, b));
}

static void measure_row(const ref_head *head, int64_t i, const mha_statistics *statistics,
                        mean *means) {
    const ref_sequence *s = &head->s;
    const mha_tensor *tokens = statistics->tokens, *sink_keys = statistics->sink_keys;
    const int64_t p = i + s->offset;
    share previous = {}, next = {}, duplicate = {}, induction = {}, sink = {};
    double visible = 0, entropy = 0, distance = 0;
    for (int64_t j = 0; j < s->keys; j++) {
        if (!head->rows[i].pairs[j].visible)
            continue;
        const double a = head->rows[i].pairs[j].weight;
        include(&previous, j == p - 1, a);
        include(&next, j == p + 1, a);
        include(&duplicate, j < p && same_token(s, tokens, j, p), a);
        include(&induction, j <= p && same_token(s, tokens, j - 1, p), a);
        include(&sink, sink_keys ? ref_get(sink_keys, REF_AT(s->batch, j)) != 0 : j == 0, a);
        visible++;
        entropy -= a == 0 ? 0 : a * log(a);
        distance += a * fabs((double)(p - j));
    }
    const bool sink_competes = sink.keys > 0 && sink.keys < visible;
    record(&means[MHA_STAT_PREVIOUS], previous.keys > 0, previous.weight);
    record(&means[MHA_STAT_NEXT], next.keys > 0, next.weight);
    record(&means[MHA_STAT_DUPLICATE], duplicate.keys > 0, duplicate.weight);
    record(&means[MHA_STAT_INDUCTION], induction.keys > 0, induction.weight);
    record(&means[MHA_STAT_UNIFORMITY], visible > 1, entropy / log(visible));
    record(&means[MHA_STAT_SINK], sink_competes, sink.weight);
    record(&means[MHA_STAT_SINK_CHANCE], sink_competes, sink.keys / visible);
    record(&means[MHA_STAT_DISTANCE], visible > 0, distance);
}

static void write_pairs(const ref_head *head, int64_t i, const mha_statistics *statistics) {
    const ref_sequence *s = &head->s;
    for (int64_t n = 0; n < ref_extent(statistics->pair_weights, -1); n++) {
        const int64_t j = (int64_t)ref_get(statistics->pair_keys, REF_AT(s->batch, i, n));
        const double weight = j >= 0 && j < s->keys ? head->rows[i].pairs[j].weight : 0;
        ref_set(statistics->pair_weights, REF_AT(s->batch, head->h, i, n), weight);
    }
}

static void write_strongest(const ref_head *head, int64_t i, const mha_statistics *statistics) {
    const ref_pair *pairs = head->rows[i].pairs;
    bool *taken = ref_allocate(head->s.keys, sizeof(bool));
    for (int64_t n = 0; n < ref_extent(statistics->top_keys, -1); n++) {
        int64_t best = -1;
        for (int64_t j = 0; j < head->s.keys; j++)
            if (pairs[j].visible && !taken[j] && (best < 0 || pairs[j].score > pairs[best].score))
                best = j;
        if (best >= 0)
            taken[best] = true;
        const ref_index place = REF_AT(head->s.batch, head->h, i, n);
        ref_set(statistics->top_keys, place, (double)best);
        ref_set(statistics->top_weights, place, best < 0 ? 0 : pairs[best].weight);
    }
    free(taken);
}

void ref_measure(const ref_head *head, const mha_statistics *statistics) {
    mean means[MHA_STAT_COUNT] = {};
    for (int64_t i = 0; i < head->s.queries; i++) {
        if (!statistics->counted || ref_get(statistics->counted, REF_AT(head->s.batch, i)) != 0)
            measure_row(head, i, statistics, means);
        if (statistics->pair_weights)
            write_pairs(head, i, statistics);
        if (statistics->top_keys)
            write_strongest(head, i, statistics);
    }
    for (int n = 0; n < MHA_STAT_COUNT; n++) {
        const ref_index place = REF_AT(head->s.batch, head->h, n);
        ref_set(statistics->means, place, means[n].sum / means[n].count);
        ref_set(statistics->counts, place, means[n].count);
    }
}

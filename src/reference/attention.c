/* out = A v, where head.c computes A = softmax(q k^T * scale + mask). */
#include "head.h"
#include "reference.h"

#include <math.h>
#include <stdlib.h>

static void write_row(const ref_head *head, int64_t i, const mha_tensor *out,
                      const mha_options *options) {
    const ref_row *row = &head->rows[i];
    const ref_index query = ref_query_index(&head->s, head->h, i);
    double *sum = ref_allocate(head->value_dim, sizeof(double));
    for (int64_t j = 0; j < head->s.keys; j++) {
        if (!row->pairs[j].visible)
            continue;
        const double weight = row->pairs[j].weight * row->pairs[j].kept;
        for (int64_t c = 0; c < head->value_dim; c++)
            sum[c] += weight * head->v[j * head->value_dim + c];
        if (options->weights)
            ref_set(options->weights, ref_pair_index(&head->s, head->h, i, j), weight);
    }
    for (int64_t c = 0; c < head->value_dim; c++)
        ref_set(out, REF_AT(query, c), head->gate * sum[c]);
    ref_set(options->lse, query, row->top + log(row->sum));
    ref_set(options->normalizer, REF_AT(query, 0), row->top);
    ref_set(options->normalizer, REF_AT(query, 1), row->sum);
    free(sum);
}

void ref_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                   const mha_tensor *out, const mha_options *options, const mha_tensor *keep) {
    const mha_options defaults = {};
    if (!options)
        options = &defaults;
    ref_fill(options->weights, 0);
    REF_EACH (batch, ref_batch_shape(q, options)) {
        for (int64_t h = 0; h < ref_extent(q, -3); h++) {
            ref_head head = ref_head_map(q, k, v, options, keep, batch, h);
            for (int64_t i = 0; i < head.s.queries; i++)
                write_row(&head, i, out, options);
            if (options->statistics)
                ref_measure(&head, options->statistics);
            ref_head_free(&head);
        }
    }
}

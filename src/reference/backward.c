/* The chain rule, one query at a time. With A the weights and S the scores:
 *
 *     dA = kept * (dOut v^T + dWeights)      dv = (kept * A)^T dOut
 *     dS = A * (dA - sum(A * dA) + dLse)     dq = dS k * scale,  dk = dS^T q * scale
 */
#include "head.h"
#include "reference.h"

#include <stdlib.h>

static void add_scaled(double *sum, double factor, const double *row, int64_t n) {
    for (int64_t c = 0; c < n; c++)
        sum[c] += factor * row[c];
}

static void add_row(const mha_tensor *tensor, ref_index row, const double *values, int64_t n) {
    for (int64_t c = 0; c < n; c++)
        ref_add(tensor, REF_AT(row, c), values[c]);
}

static void backward_row(const ref_head *head, int64_t i, const mha_options *options,
                         const mha_gradients *gradients, double *dk, double *dv) {
    const int64_t dim = head->dim, value_dim = head->value_dim, keys = head->s.keys;
    const ref_row *row = &head->rows[i];
    const ref_index query = ref_query_index(&head->s, head->h, i);
    double *d_out = ref_allocate(value_dim, sizeof(double));
    double *d_weight = ref_allocate(keys, sizeof(double));
    double *dq = ref_allocate(dim, sizeof(double));

    for (int64_t c = 0; c < value_dim; c++)
        d_out[c] = head->gate * ref_get(gradients->out, REF_AT(query, c));

    double shift = gradients->lse ? ref_get(gradients->lse, query) : 0;
    for (int64_t j = 0; j < keys; j++) {
        const ref_pair *pair = &row->pairs[j];
        if (!pair->visible)
            continue;
        d_weight[j] = ref_dot(d_out, &head->v[j * value_dim], value_dim);
        if (gradients->weights)
            d_weight[j] += ref_get(gradients->weights, ref_pair_index(&head->s, head->h, i, j));
        d_weight[j] *= pair->kept;
        shift -= pair->weight * d_weight[j];
        add_scaled(&dv[j * value_dim], pair->weight * pair->kept, d_out, value_dim);
    }

    for (int64_t j = 0; j < keys; j++) {
        const ref_pair *pair = &row->pairs[j];
        if (!pair->visible)
            continue;
        const double d_score = pair->weight * (d_weight[j] + shift);
        const double capped = options->softcap > 0 ? pair->logit / options->softcap : 0;
        const double d_product = d_score * (1 - capped * capped) * head->scale;
        add_scaled(dq, d_product, &head->k[j * dim], dim);
        add_scaled(&dk[j * dim], d_product, row->q, dim);
        if (gradients->mask)
            ref_add(gradients->mask, ref_pair_index(&head->s, head->h, i, j), d_score);
    }

    add_row(gradients->q, query, dq, dim);
    ref_add(gradients->sinks, REF_AT(head->s.batch, head->h), row->sink_weight * shift);
    free(d_out);
    free(d_weight);
    free(dq);
}

static void backward_head(const ref_head *head, const mha_options *options,
                          const mha_gradients *gradients) {
    double *dk = ref_allocate(head->s.keys * head->dim, sizeof(double));
    double *dv = ref_allocate(head->s.keys * head->value_dim, sizeof(double));
    for (int64_t i = 0; i < head->s.queries; i++)
        backward_row(head, i, options, gradients, dk, dv);
    for (int64_t j = 0; j < head->s.keys; j++) {
        const ref_index key = REF_AT(head->s.batch, head->kv_head, head->s.first_key + j);
        add_row(gradients->k, key, &dk[j * head->dim], head->dim);
        add_row(gradients->v, key, &dv[j * head->value_dim], head->value_dim);
    }
    free(dk);
    free(dv);
}

void ref_attention_backward(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                            const mha_options *options, const mha_tensor *keep,
                            const mha_gradients *gradients) {
    ref_fill(gradients->q, 0);
    ref_fill(gradients->k, 0);
    ref_fill(gradients->v, 0);
    ref_fill(gradients->mask, 0);
    ref_fill(gradients->sinks, 0);
    REF_EACH (batch, ref_batch_shape(q, options)) {
        for (int64_t h = 0; h < ref_extent(q, -3); h++) {
            ref_head head = ref_head_map(q, k, v, options, keep, batch, h);
            backward_head(&head, options, gradients);
            ref_head_free(&head);
        }
    }
}

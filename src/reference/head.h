/* One head of one sequence: where it lies in the call's tensors, and its whole attention map. */
#ifndef MHA_REFERENCE_HEAD_H
#define MHA_REFERENCE_HEAD_H

#include "tensor.h"

typedef struct ref_sequence {
    ref_index batch; /* the "..." of the API's shapes */
    int64_t queries, keys;
    int64_t first_query, first_key; /* on the length axes; 0 unless packed */
    int64_t offset;                 /* query i has the key position i + offset */
} ref_sequence;

/* The shape to iterate over: the batch axes, or the number of packed sequences. */
ref_index ref_batch_shape(const mha_tensor *q, const mha_options *options);

ref_sequence ref_locate(const mha_tensor *q, const mha_tensor *k, const mha_options *options,
                        ref_index batch);

/* Whether query i of head h sees key j. */
bool ref_sees(const mha_options *options, const ref_sequence *s, int64_t h, int64_t i, int64_t j);

/* The index, less the last axis, of key j in k or v. */
ref_index ref_key_row(const mha_tensor *k, const mha_options *options, const ref_sequence *s,
                      int64_t kv_head, int64_t j);

/* What the map holds for one query and one key. */
typedef struct ref_pair {
    bool visible;
    double logit;  /* scaled and capped */
    double score;  /* with bias and ALiBi */
    double weight; /* before dropout */
    double kept;   /* dropout's factor: 0, or 1 / (1 - dropout) */
} ref_pair;

typedef struct ref_row {
    double *q;       /* (dim) */
    ref_pair *pairs; /* (keys) */
    double top, sum; /* the normalizer */
    double sink_weight;
} ref_row;

typedef struct ref_head {
    ref_sequence s;
    int64_t h, kv_head, dim, value_dim;
    double scale, gate;
    double *k, *v; /* (keys, dim) and (keys, value_dim) */
    ref_row *rows; /* (queries) */
} ref_head;

/* Computes softmax(q k^T * scale + mask). `v` may be null. */
ref_head ref_head_map(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                      const mha_options *options, const mha_tensor *keep, ref_index batch,
                      int64_t h);
void ref_head_free(ref_head *head);

/* The index of query i in a tensor (..., heads, queries), and of a pair in one with keys too. */
ref_index ref_query_index(const ref_sequence *s, int64_t h, int64_t i);
ref_index ref_pair_index(const ref_sequence *s, int64_t h, int64_t i, int64_t j);

double ref_dot(const double *a, const double *b, int64_t n);

/* Writes this head's share of the statistics. */
void ref_measure(const ref_head *head, const mha_statistics *statistics);

#endif

/* multihead: multi-head attention for CPUs. This header is the API and its reference manual.
 *
 *     MultiHead(x) = Concat(head_1 ... head_h) W_o^T
 *     head_i       = softmax(q_i k_i^T / sqrt(dim) + mask) v_i
 *
 * Rules that hold for every call:
 *
 * - It returns a status. After a failure, mha_last_error() names the argument and the values at
 *   fault, and nothing has been written. No call aborts or prints.
 * - A zero-initialised struct means the defaults, and a NULL pointer in one means "not given".
 *   Leave `reserved` zero: later versions take new fields from it, so the ABI holds.
 * - Calls may come from many threads at once, except calls that change one mha_cache.
 * - Results have the same bits on every run and for any number of threads.
 * - Outputs must not overlap inputs or each other.
 * - Working memory is linear in the lengths. Each calling thread keeps its own for the next call,
 *   so a warm call allocates nothing.
 *
 * Shapes are written (..., heads, length, dim), where "..." is any number of batch axes.
 */
#ifndef MULTIHEAD_H
#define MULTIHEAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MHA_VERSION "0.1.0"

#ifndef MHA_API
#if defined(__GNUC__)
#define MHA_API __attribute__((visibility("default")))
#else
#define MHA_API
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef enum mha_status {
    MHA_OK = 0,
    MHA_INVALID,      /* the arguments make no sense */
    MHA_UNSUPPORTED,  /* they do, but this build or machine cannot compute them */
    MHA_NO_MEMORY,    /* an allocation failed */
    MHA_CACHE_FULL,   /* an append does not fit in the cache */
    MHA_DEVICE_ERROR, /* the GPU runtime reported an error */
} mha_status;

/* The message of this thread's latest failure, valid until its next one. */
MHA_API const char *mha_last_error(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

/* f32, bf16 and f16 accumulate in f32, and f64 in f64: that is their "accumulator type". */
typedef enum mha_dtype {
    MHA_F32 = 0,
    MHA_BF16,
    MHA_F16,
    MHA_F64,
    MHA_BOOL, /* one byte; any value but 0 is true */
    MHA_I8,
    MHA_I32,
    MHA_I64,
} mha_dtype;

#define MHA_MAX_RANK 8

/* The largest length, dim, or number of heads. Element counts and offsets are 64-bit. */
#define MHA_MAX_EXTENT (INT64_C(1) << 30)

/* A view of the caller's memory. Strides count elements, and may be negative or, in an input,
 * zero. `data` needs no alignment. */
typedef struct mha_tensor {
    void *data;
    mha_dtype dtype;
    int32_t rank;
    int64_t shape[MHA_MAX_RANK];
    int64_t strides[MHA_MAX_RANK];
} mha_tensor;

/* Describes a dense row-major array. The call that receives it reports a bad rank or shape. */
MHA_API mha_tensor mha_contiguous(const void *data, mha_dtype dtype, int rank,
                                  const int64_t *shape);

/* The same in one expression, for C: MHA_TENSOR(data, MHA_F32, batch, heads, length, dim). */
#define MHA_TENSOR(data, dtype, ...)                                                               \
    mha_contiguous(data, dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),         \
                   (int64_t[]){__VA_ARGS__})

/* Bytes per element, or 0 for a value that is no dtype. */
MHA_API size_t mha_dtype_size(mha_dtype dtype);

/* ---- Head statistics ------------------------------------------------------------------------- */

/* A[i, j] is the weight of query i on key j, before dropout, and p is the query's position. Each
 * statistic is a mean over the queries that see a key and meet the condition in brackets. */
typedef enum mha_statistic {
    MHA_STAT_PREVIOUS,    /* A[i, p - 1] [that key is visible] */
    MHA_STAT_NEXT,        /* A[i, p + 1] [that key is visible] */
    MHA_STAT_DUPLICATE,   /* weight on keys j < p with token[j] == token[p] [one is visible] */
    MHA_STAT_INDUCTION,   /* weight on keys j <= p with token[j - 1] == token[p] [one is visible] */
    MHA_STAT_UNIFORMITY,  /* -sum(A log A) / log(visible keys) [more than one is visible] */
    MHA_STAT_SINK,        /* weight on the sink keys [one is visible, and so is another key] */
    MHA_STAT_SINK_CHANCE, /* what a uniform head would score for MHA_STAT_SINK [the same] */
    MHA_STAT_DISTANCE,    /* sum of A[i, j] |p - j| */
    MHA_STAT_COUNT,
} mha_statistic;

/* What to measure while attention runs. Every field is optional. Not for packed batches. */
typedef struct mha_statistics {
    const mha_tensor *tokens;    /* i32 or i64 (..., keys): ids, for duplicate and induction */
    const mha_tensor *sink_keys; /* bool (..., keys); default: key 0 */
    const mha_tensor *counted;   /* bool (..., queries): false leaves a query out of the means */
    const mha_tensor *means;     /* out, f64 (..., heads, MHA_STAT_COUNT); NaN if none counted */
    const mha_tensor *counts;    /* out, f64, as `means`: the queries behind each mean */

    /* The weight on chosen pairs: n keys for each query, where a negative entry gives 0. */
    const mha_tensor *pair_keys;    /* i32 or i64 (..., queries, n) */
    const mha_tensor *pair_weights; /* out, accumulator type (..., heads, queries, n) */

    /* Each query's n strongest visible keys, strongest first; the lower key wins a tie. Places
     * left over hold key -1 and weight 0. Give both tensors or neither. */
    const mha_tensor *top_keys;    /* out, i32 (..., heads, queries, n) */
    const mha_tensor *top_weights; /* out, accumulator type, as `top_keys` */

    uint64_t reserved[8];
} mha_statistics;

/* ---- The attention core ---------------------------------------------------------------------- */

/* Keys seen on each side of the query's own position. A negative side has no limit. */
typedef struct mha_window {
    int64_t left, right;
} mha_window;

/* A score goes through: scale, softcap, bias and ALiBi and masks, softmax with sinks, dropout.
 *
 * All kinds of mask combine. NaN or Inf in a hidden key or value reaches no output and no
 * gradient; in visible data it propagates. A query that sees nothing gets zeros, and a log-sum-exp
 * of -inf. Input tensors here broadcast from the right and are never expanded in memory. */
typedef struct mha_options {
    /* (..., heads, queries, keys). bool: true attends. Any float dtype: added, and -inf hides. */
    const mha_tensor *mask;
    bool causal;              /* hide the keys after the query's position */
    const mha_window *window; /* hide the keys outside it */

    /* Query i has the key position i + offset, for `causal`, `window`, `alibi` and statistics.
     * By default the last query meets the last valid key; PyTorch's is_causal is offset 0. */
    const int64_t *q_offset;     /* one offset for the whole batch, or */
    const mha_tensor *q_offsets; /* i32 or i64 (...): one for each sequence */
    const mha_tensor *kv_lens;   /* i32 or i64 (...): keys from this index on are never read */

    const double *scale;     /* default: 1 / sqrt(dim of q) */
    double softcap;          /* if positive, score = softcap * tanh(score / softcap) */
    const mha_tensor *alibi; /* float (..., heads): slopes; adds -slope * |position - key| */
    const mha_tensor *sinks; /* float (..., heads): a logit that joins each softmax and its
                                log-sum-exp, and has no value */
    const mha_tensor *gates; /* float (..., heads): multiplies a head's output; 0 turns it off */

    double dropout; /* in [0, 1]: the share of weights set to zero; the rest are scaled up */
    uint64_t seed;  /* with sequence, head, query and key, decides which; vary it between calls */

    /* Packed batches: n sequences end to end along the length axis, with no batch axis other than
     * of size 1. Each list has n + 1 rising entries, from 0 to the length. In the tensors above
     * "..." is then (n), except that `mask` and `weights` span the packed lengths. */
    const mha_tensor *q_starts;  /* i32 or i64 (n + 1) */
    const mha_tensor *kv_starts; /* the same for k and v; leave it out with `block_table` */

    /* Paged storage, forward only: k and v are (pages, kv_heads, page_size, dim), and key j lies
     * in page block_table[..., j / page_size]. Needs `kv_lens`. The key axis of the other
     * tensors need only cover the longest sequence. */
    const mha_tensor *block_table; /* i32 or i64 (..., pages per sequence) */

    /* i8 keys and values, forward only: each row is multiplied by its scale. */
    const mha_tensor *k_scales, *v_scales; /* f32, shaped as k and v less the last axis */

    /* Further outputs. */
    const mha_tensor *lse;        /* accumulator type (..., heads, queries): log-sum-exp */
    const mha_tensor *normalizer; /* accumulator type (..., heads, queries, 2), for backward: a
                                     row's top score m, and the sum of exp(score - m). One
                                     log-sum-exp would lose the sum under a mask of -1e38 */
    const mha_tensor *weights;    /* float (..., heads, queries, keys): after dropout */
    const mha_statistics *statistics;

    int32_t threads; /* for this call; default: mha_get_num_threads() */

    uint64_t reserved[16];
} mha_options;

/* out = softmax(q k^T * scale + mask) v, tile by tile.
 *
 *     q    (..., heads,    queries, dim)        f32, bf16, f16 or f64
 *     k    (..., kv_heads, keys,    dim)        the dtype of q, or i8; if paged, bf16 or f16 too
 *     v    (..., kv_heads, keys,    value_dim)  the dtype of k
 *     out  (..., heads,    queries, value_dim)  the dtype of q, or its accumulator type
 *
 * Query head h reads KV head h / (heads / kv_heads). The batch axes of k and v broadcast to those
 * of q, and a tensor of rank 2 is one head. `options` may be NULL. `v` and `out` may both be NULL
 * when only further outputs are wanted. A sequence's bits do not depend on the rest of the batch.
 */
MHA_API mha_status mha_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                                 const mha_tensor *out, const mha_options *options);

/* The weights of chosen heads and queries only: what `options->weights` would hold for them.
 *
 *     heads, queries  i32 or i64 lists of indices; NULL means all
 *     weights         out, float (..., chosen heads, chosen queries, keys)
 *
 * The further outputs in `options` are not written. Not for packed batches. */
MHA_API mha_status mha_attention_weights(const mha_tensor *q, const mha_tensor *k,
                                         const mha_tensor *heads, const mha_tensor *queries,
                                         const mha_tensor *weights, const mha_options *options);

/* Gradients of a loss, named after the tensor that each belongs to and shaped like it. Any float
 * dtype will do unless one is named. Results are overwritten; leave out those you do not need. */
typedef struct mha_gradients {
    /* Given. */
    const mha_tensor *out;     /* required */
    const mha_tensor *lse;     /* optional */
    const mha_tensor *weights; /* optional; needs the forward's `options->weights` */

    /* Computed. */
    const mha_tensor *q;
    const mha_tensor *k, *v; /* with the batch axes of q, even where k and v broadcast */
    const mha_tensor *mask;  /* accumulator type; summed over the axes on which it broadcasts */
    const mha_tensor *sinks; /* accumulator type; summed likewise */

    uint64_t reserved[8];
} mha_gradients;

/* Takes the arguments of a finished mha_attention() call that wrote `options->normalizer`. */
MHA_API mha_status mha_attention_backward(const mha_tensor *q, const mha_tensor *k,
                                          const mha_tensor *v, const mha_tensor *out,
                                          const mha_options *options,
                                          const mha_gradients *gradients);

/* Folds attention over one part of the keys into attention over another, in place: `out` and
 * `normalizer` become those of both parts together. Give sinks to one part only.
 *
 *     out, part_out                (..., heads, queries, value_dim)  float
 *     normalizer, part_normalizer  (..., heads, queries, 2)          accumulator type */
MHA_API mha_status mha_merge(const mha_tensor *out, const mha_tensor *normalizer,
                             const mha_tensor *part_out, const mha_tensor *part_normalizer);

/* ---- KV cache -------------------------------------------------------------------------------- */

/* Keys and values of a batch of growing sequences, in pages. Sequences share pages after
 * mha_cache_reorder(), and a shared page is copied only when one of them appends to it. */
typedef struct mha_cache mha_cache;

typedef struct mha_cache_config {
    int64_t sequences;
    int64_t kv_heads;
    int64_t dim;
    int64_t value_dim; /* default: dim */
    int64_t capacity;  /* the most tokens in one sequence */
    int64_t page_size; /* tokens in a page; default: capacity, so that a sequence is contiguous */
    int64_t pages;     /* pages in the pool; default: enough to fill every sequence */
    mha_dtype dtype;   /* a float dtype, or MHA_I8: 8 bits and one scale for each row of a head */
    uint64_t reserved[8];
} mha_cache_config;

MHA_API mha_status mha_cache_create(const mha_cache_config *config, mha_cache **cache);
MHA_API void mha_cache_destroy(mha_cache *cache);

/* Appends k and v, float (sequences, kv_heads, tokens, dim). With `counts`, i32 or i64
 * (sequences), each sequence takes only that many of its first tokens. */
MHA_API mha_status mha_cache_append(mha_cache *cache, const mha_tensor *k, const mha_tensor *v,
                                    const mha_tensor *counts);

/* Shortens the sequences to `lengths`, i32 or i64, broadcast to (sequences). */
MHA_API mha_status mha_cache_truncate(mha_cache *cache, const mha_tensor *lengths);

/* Makes sequence i what sequence sources[i] was, i32 or i64 (sequences). It copies no token, so
 * it serves both beam search and sharing a prefix. */
MHA_API mha_status mha_cache_reorder(mha_cache *cache, const mha_tensor *sources);

/* The cache's own memory, to read. The views stay valid, and current, until it is destroyed. */
typedef struct mha_cache_contents {
    mha_tensor k, v;               /* (pages, kv_heads, page_size, dim) */
    mha_tensor k_scales, v_scales; /* f32 (pages, kv_heads, page_size); NULL data unless i8 */
    mha_tensor block_table;        /* i32 (sequences, pages per sequence); -1 where unused */
    mha_tensor lengths;            /* i64 (sequences) */
} mha_cache_contents;

MHA_API const mha_cache_contents *mha_cache_view(const mha_cache *cache);

/* mha_attention() over the cache. q is (sequences, heads, queries, dim), or packed. The cache
 * supplies `kv_lens`, `block_table` and the scales, so `options` must leave them out. */
MHA_API mha_status mha_cache_attention(const mha_cache *cache, const mha_tensor *q,
                                       const mha_tensor *out, const mha_options *options);

/* ---- The layer ------------------------------------------------------------------------------- */

/* y = x weight^T + bias. Weights are read where they lie, so a change counts at the next call. */
typedef struct mha_projection {
    const mha_tensor *weight; /* float (out, in); a transposed view serves an (in, out) matrix */
    const mha_tensor *bias;   /* float (out), optional */
} mha_projection;

typedef struct mha_layer {
    int64_t heads;         /* dim and kv_heads follow from the shapes of the weights */
    mha_projection query;  /* (heads * dim, in) */
    mha_projection key;    /* (kv_heads * dim, in) */
    mha_projection value;  /* (kv_heads * value_dim, in) */
    mha_projection output; /* (out, heads * value_dim) */

    /* Rotary positions: pair i of each query and key head turns by position * frequencies[i].
     * With n frequencies, pair i is the elements (i, i + n), or (2i, 2i + 1) if interleaved;
     * elements from 2n on stay as they are. */
    const mha_tensor *rotary_frequencies; /* float (n) */
    bool rotary_interleaved;

    /* Lets an f32 layer round the operands of its projections to bf16 where the CPU multiplies
     * those faster (AVX-512 BF16). Sums stay in f32. */
    bool allow_bf16_arithmetic;

    uint64_t reserved[8];
} mha_layer;

/* The tensors of one call. Inputs, y and the saved tensors all have one float dtype. */
typedef struct mha_layer_io {
    const mha_tensor *x;           /* (..., queries, in) */
    const mha_tensor *key_input;   /* (..., keys, in); default: x */
    const mha_tensor *value_input; /* (..., keys, in); default: the key input */
    const mha_tensor *y;           /* out, (..., queries, out) */

    /* Rotary positions of the tokens, i32 or i64 (..., queries), for self-attention. By default
     * a key's is its index in its sequence, and a query's is its key position. */
    const mha_tensor *positions;

    /* Stepping, for self-attention on (sequences, tokens, in): the new keys and values join the
     * cache and the queries attend to all of it. A failed call leaves the cache as it was. */
    mha_cache *cache;
    const mha_tensor *counts; /* as in mha_cache_append(), for right-padded prompts */

    /* Training: forward writes these and `options->normalizer`, and backward reads them. */
    const mha_tensor *saved_q;     /* (..., queries, heads * dim) */
    const mha_tensor *saved_k;     /* (..., keys, kv_heads * dim) */
    const mha_tensor *saved_v;     /* (..., keys, kv_heads * value_dim) */
    const mha_tensor *saved_heads; /* (..., queries, heads * value_dim) */

    uint64_t reserved[8];
} mha_layer_io;

/* Projects, attends and projects back. `options`, which may be NULL, are those of the core. In
 * self-attention (no `key_input`) a query's default position is that of its own key. */
MHA_API mha_status mha_layer_forward(const mha_layer *layer, const mha_layer_io *io,
                                     const mha_options *options);

/* As mha_gradients. An input left to its default adds its gradient to that of the default. */
typedef struct mha_layer_gradients {
    /* Given. */
    const mha_tensor *y;             /* required */
    const mha_tensor *lse, *weights; /* optional */

    /* Computed. */
    const mha_tensor *x, *key_input, *value_input;
    mha_projection query, key, value, output;
    const mha_tensor *mask, *sinks;

    uint64_t reserved[8];
} mha_layer_gradients;

/* Takes the arguments of a finished mha_layer_forward() call that saved its tensors and used no
 * cache. `io->y` is not read. */
MHA_API mha_status mha_layer_backward(const mha_layer *layer, const mha_layer_io *io,
                                      const mha_options *options,
                                      const mha_layer_gradients *gradients);

/* ---- Kernels, threads and memory ------------------------------------------------------------- */

/* The kernel set in use: "avx512bf16", "avx512", "avx2", "neon" or "portable". It is the best one
 * that the CPU runs, unless the environment variable MHA_ISA names another. If that one cannot
 * run here, this returns NULL, and calls fail, with a message that lists those that can. */
MHA_API const char *mha_get_isa(void);

/* Switches kernel set for the whole process; NULL restores the default. */
MHA_API mha_status mha_set_isa(const char *name);

/* The kernel sets that this CPU runs, best first; NULL past the last. */
MHA_API const char *mha_available_isa(int index);

/* Measures, in about 20 ms, the FLOP/s of the multiply-add instruction that `dtype` runs on,
 * over mha_get_num_threads() threads: the ceiling for a benchmark. */
MHA_API mha_status mha_measure_peak(mha_dtype dtype, double *flops);

#define MHA_MAX_THREADS 1024

/* 0 restores the default: MHA_NUM_THREADS or OMP_NUM_THREADS if set, or else the cores that the
 * affinity mask and the container's CPU quota allow. Small calls use fewer. */
MHA_API mha_status mha_set_num_threads(int threads);
MHA_API int mha_get_num_threads(void);

/* Runs the library's loops on your thread pool instead of OpenMP; NULL restores OpenMP. The
 * function must call body(argument, task, worker) once for each task in [0, tasks), in any order,
 * with a worker in [0, workers) that no other running task has, and return when all are done.
 * Set it while no other call is running. */
typedef void mha_task_body(void *argument, int64_t task, int worker);
typedef void mha_parallel_for(void *context, int64_t tasks, int workers, mha_task_body *body,
                              void *argument);
MHA_API void mha_set_parallel_for(mha_parallel_for *function, void *context);

/* Replaces malloc and free for later allocations; NULL restores them. Memory goes back to the
 * allocator that gave it. Set it while no other call is running. */
typedef struct mha_allocator {
    void *(*allocate)(void *context, size_t bytes); /* returns NULL on failure */
    void (*release)(void *context, void *memory);
    void *context;
} mha_allocator;
MHA_API void mha_set_allocator(const mha_allocator *allocator);

/* Frees the working memory that the calling thread keeps. Its exit does so too. */
MHA_API void mha_release_memory(void);

#ifdef __cplusplus
}
#endif

#endif /* MULTIHEAD_H */

/* The benchmark driver: one workload, run through the C API. */
#ifndef MHA_BENCH_H
#define MHA_BENCH_H

#include <multihead.h>

/* ---- shape.c: what a workload is. python/multihead/bench/cases.py describes the names. --------
 */

enum op { FORWARD, BACKWARD, LAYER, LAYER_BACKWARD, STEP };
enum mask { NONE, CAUSAL, LOCAL, LENGTHS, PADDING, DENSE_CAUSAL, WINDOW, DOCUMENTS, RANDOM, BIAS };
enum layout { HEADS_FIRST, TOKENS_FIRST };
enum option { PLAIN, SOFTCAP, ALIBI, SINKS };

struct shape {
    enum op op;
    int64_t batch, heads, kv_heads, q_len, kv_len, dim;
    enum mask mask;
    int64_t mask_size; /* the N of local-N, window-N and documents-N */
    double dropout;
    enum layout layout;
    enum option option;
    mha_dtype dtype;
};

struct key_range {
    int64_t begin, end;
};

/* `text` is a name from workloads.csv, or such a row from `op` on. */
struct shape parse_shape(const char *text, const char *dtype);
struct key_range visible_keys(const struct shape *shape, int64_t sequence, int64_t query);
double useful_flops(const struct shape *shape);
double bytes_to_read(const struct shape *shape);

/* ---- problem.c: its tensors, and the calls that are timed ------------------------------------ */

struct problem;

/* Inputs are random, or with `from_files` the raw files NAME.in of the working directory. */
struct problem *create_problem(const struct shape *shape, bool from_files);
void run_problem(struct problem *problem);
void save_outputs(const struct problem *problem); /* to NAME.out */
void destroy_problem(struct problem *problem);

/* ---- Reports other than time ----------------------------------------------------------------- */

void report_memory(struct problem *problem);
void report_balance(struct problem *problem);

/* ---- driver.c -------------------------------------------------------------------------------- */

[[noreturn]] void fail(const char *what, const char *detail);
void require(mha_status status);
double now(); /* in seconds */
void *allocate(size_t bytes);

#endif

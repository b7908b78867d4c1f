/* Divides a forward call into tasks. */
#ifndef MHA_CPU_FORWARD_H
#define MHA_CPU_FORWARD_H

#include "cpu/panel.h"

/* A KV head with no more rows than this cannot occupy many cores, so its keys are split instead.
 * The choice rests on the sequence alone, never on threads or batch, which keeps the bits fixed. */
#define MHA_SPLIT_ROWS 64

/* Writes `out`, `lse` and `normalizer`. It fails only before it writes. */
mha_status mha_cpu_forward(const mha_pass *pass);

/* An estimate of a sequence's multiply-adds, for choosing a team. */
double mha_sequence_work(const mha_problem *problem, const mha_sequence *sequence);

/* The rows that a task should take, in whole panels of `width`, if the longest of `units` KV heads
 * has `rows`: many, so that they share each tile of keys, yet leaving each worker several tasks. */
int64_t mha_rows_a_task(int64_t rows, int64_t width, int64_t most, int64_t units, int workers);

#endif

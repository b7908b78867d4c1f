/* Vector types, on the compiler's own vector arithmetic. The includer defines VECTOR_BYTES; the
 * build defines REAL_BYTES (4 or 8) and, for cells of two bf16, PAIRED.
 *
 * An ISA header adds what the compiler would not find by itself:
 *
 *     PANEL_VECTORS, MICRO_ROWS  the micro-kernel's block of accumulators
 *     vec_fma(a, b, c)           a * b + c
 *     vec_max(a, b)              NaN if b is NaN
 *     vec_any(mask)
 *     vec_evens, vec_odds        one of log2(LANES) stages that transpose: see vector.h
 *     load_short, store_short    the first bytes of a vector, touching no others
 *   and for f32:
 *     load_bf16, store_u16, load_i8, load_f16, store_f16
 *   and, for a shorter exp:
 *     vec_round, vec_scale_by_power(x, n): x 2^n, which is 0 at n = -inf even if x is NaN
 *   and, to use quads.h with 16 lanes:
 *     vec_broadcast_quad, vec_permute(x, lanes)
 *   and if PAIRED:
 *     vec_dot_pairs, vec_pair_neighbours, vec_pair_lanes, vec_pair_halves, load_half */
#ifndef MHA_SIMD_TYPES_H
#define MHA_SIMD_TYPES_H

#include "cpu/kernels.h"

#ifndef PAIRED
#define PAIRED 0
#endif

#if REAL_BYTES == 8
typedef double real;
typedef int64_t real_int;
typedef uint64_t real_uint;
#define REAL_DTYPE MHA_F64
#else
typedef float real;
typedef int32_t real_int;
typedef uint32_t real_uint;
#define REAL_DTYPE MHA_F32
#endif

extern const mha_kernels UNPAIRED_KERNELS;

#define LANES (VECTOR_BYTES / REAL_BYTES)

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_int ivec __attribute__((vector_size(VECTOR_BYTES))); /* also: a comparison's mask */
typedef real_uint uvec __attribute__((vector_size(VECTOR_BYTES)));

/* For loops over registers, whose bounds are constants once inlined. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 24")
#endif

#endif

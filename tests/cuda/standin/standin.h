/* What tests can ask of the stand-in, and not of a GPU. */
#ifndef MHA_TESTS_STANDIN_H
#define MHA_TESTS_STANDIN_H

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The mma instructions that warps have run so far. */
int64_t standin_products();

/* Lets `calls` more launches, allocations and the like succeed, and fails the next one. Returns
 * whether the previous such failure has happened; a negative count asks for none. */
int standin_fail_after(int calls, cudaError_t error);

/* Allocations that have not been freed. */
int64_t standin_allocations();

#ifdef __cplusplus
}
#endif

#endif

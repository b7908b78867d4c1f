/* The largest magnitude in a tensor. */
#ifndef MHA_CPU_MAGNITUDE_H
#define MHA_CPU_MAGNITUDE_H

#include "cpu/kernels.h"

/* For a float view over the call's batch. NaN counts as infinite. */
double mha_largest_magnitude(const mha_problem *problem, const mha_kernels *kernels,
                             const mha_view *view, mha_extents extents);

#endif

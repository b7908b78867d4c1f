#include "cpu/kernels/simd/neon.h"

#include "cpu/kernels/table.h"

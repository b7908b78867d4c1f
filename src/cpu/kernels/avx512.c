#include "cpu/kernels/simd/avx512.h"

#include "cpu/kernels/table.h"

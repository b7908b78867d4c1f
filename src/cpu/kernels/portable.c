#include "cpu/kernels/simd/portable.h"

#include "cpu/kernels/table.h"

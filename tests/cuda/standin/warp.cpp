/* The warp's instructions, after the PTX ISA manual: "Warp-level matrix load instruction:
 * ldmatrix", and "Matrix Fragments for mma.m16n8k16 with floating point type". */
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "machine.h"
#include "standin.h"

namespace standin {

namespace {

int64_t products;

template <class Operands> Operands &of_lane(void *const *operands, int lane) {
    return *static_cast<Operands *>(operands[lane]);
}

/* Lanes 8m to 8m + 7 give the addresses of the rows of matrix m, which goes to register m. Four
 * neighbouring lanes receive one row, or with .trans one column, the lower element in the low
 * half. */
void load_matrices(void *const *operands, bool transposed, Site site) {
    for (int m = 0; m < 4; m++) {
        uint16_t matrix[8][8];
        unsigned banks = 0;
        for (int row = 0; row < 8; row++) {
            const int offset = of_lane<MatrixLoad>(operands, 8 * m + row).offset;
            read_shared_as_warp(matrix[row], offset, site);
            banks |= 1U << (offset / 16 % 8);
        }
        if (banks != 0xff)
            fault(site, "ldmatrix with a bank conflict");
        for (int lane = 0; lane < warp_size; lane++) {
            const int i = lane / 4, j = lane % 4 * 2;
            const uint32_t low = transposed ? matrix[j][i] : matrix[i][j];
            const uint32_t high = transposed ? matrix[j + 1][i] : matrix[i][j + 1];
            of_lane<MatrixLoad>(operands, lane).r[m] = low | high << 16;
        }
    }
}

template <class Widen> void multiply(void *const *operands, Widen widen) {
    const auto element = [&](const uint32_t *registers, int i) {
        return widen(static_cast<uint16_t>(registers[i / 2] >> (i % 2 * 16)));
    };
    float a[16][16], b[16][8], d[16][8];
    for (int lane = 0; lane < warp_size; lane++) {
        const Product &own = of_lane<Product>(operands, lane);
        const int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(own.a, i);
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(own.b, i);
            d[i < 2 ? group : group + 8][in_group * 2 + (i & 1)] = own.c[i];
        }
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 8; column++)
                d[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < warp_size; lane++) {
        const int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 4; i++)
            of_lane<Product>(operands, lane).c[i] =
                d[i < 2 ? group : group + 8][in_group * 2 + (i & 1)];
    }
    products++;
}

} // namespace

void shuffle(void *const *operands, Site site) {
    uint64_t values[warp_size];
    for (int lane = 0; lane < warp_size; lane++)
        values[lane] = of_lane<Exchange>(operands, lane).value;
    for (int lane = 0; lane < warp_size; lane++) {
        auto &own = of_lane<Exchange>(operands, lane);
        if (own.lane < 0 || own.lane >= warp_size)
            fault(site, "shuffle from outside the warp");
        own.value = values[own.lane];
    }
}

void ballot(void *const *operands, Site) {
    uint64_t bits = 0;
    for (int lane = 0; lane < warp_size; lane++)
        bits |= of_lane<Exchange>(operands, lane).value << lane;
    for (int lane = 0; lane < warp_size; lane++)
        of_lane<Exchange>(operands, lane).value = bits;
}

void warp_barrier(void *const *, Site) {
    order_warp();
}

void ldmatrix(void *const *operands, Site site) {
    load_matrices(operands, false, site);
}

void ldmatrix_trans(void *const *operands, Site site) {
    load_matrices(operands, true, site);
}

void mma_bf16(void *const *operands, Site) {
    multiply(operands, [](uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); });
}

void mma_f16(void *const *operands, Site) {
    static const std::vector<float> values = [] {
        std::vector<float> all(1 << 16);
        uint16_t bits = 0;
        std::ranges::generate(all, [&bits] { return __half2float(__ushort_as_half(bits++)); });
        return all;
    }();
    multiply(operands, [table = values.data()](uint16_t bits) { return table[bits]; });
}

} // namespace standin

int64_t standin_products(void) {
    return standin::products;
}

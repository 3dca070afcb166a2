/* The instructions in which the lanes of a warp exchange data. In the layouts, g = lane / 4 and t = lane % 4. */
#include "kernels/cuda/ptx.cuh"

namespace emulator {
namespace {

constexpr uint32_t WHOLE_WARP = ~0U;

template <typename Operands>
Operands &of_lane(void *const lanes[LANES], int lane) {
    if (!lanes[lane]) fail("a matrix instruction in a warp that is not whole");
    return *static_cast<Operands *>(lanes[lane]);
}

struct Exchange {
    uint64_t sent;
    int source;
    uint64_t received;
};

template <typename Visit>
void for_each_exchange(void *const lanes[LANES], Visit visit) {
    for (int lane = 0; lane < LANES; lane++) {
        if (lanes[lane]) visit(lane, *static_cast<Exchange *>(lanes[lane]));
    }
}

uint64_t exchange(uint32_t mask, WarpOperation operation, uint64_t sent, int source = 0) {
    Exchange operands = {sent, source, 0};
    warp_collective(mask, operation, &operands);
    return operands.received;
}

/* What comes from a lane that takes no part is undefined on a GPU, and NaN here. */
void do_shuffle(void *const lanes[LANES]) {
    for_each_exchange(lanes, [&](int, Exchange &own) {
        own.received = lanes[own.source] ? static_cast<Exchange *>(lanes[own.source])->sent : ~0ULL;
    });
}

void do_ballot(void *const lanes[LANES]) {
    uint64_t votes = 0;
    for_each_exchange(lanes, [&](int lane, Exchange &own) { votes |= own.sent << lane; });
    for_each_exchange(lanes, [&](int, Exchange &own) { own.received = votes; });
}

void do_match(void *const lanes[LANES]) {
    for_each_exchange(lanes, [&](int, Exchange &own) {
        for_each_exchange(
            lanes, [&](int lane, Exchange &other) { own.received |= (uint64_t)(other.sent == own.sent) << lane; });
    });
}

struct Product {
    DType type;
    float *c;
    const uint32_t *a;
    uint32_t b[2];
};

/* A register holds two consecutive elements of the inner dimension, or one tf32 and here a zero. */
float2 register_values(DType type, uint32_t bits) {
    if (type == DTYPE_F32) return {__uint_as_float(bits & 0xffffe000U), 0.0F};
    if (type == DTYPE_BF16) return {bf16_to_float(bits), bf16_to_float(bits >> 16)};
    return {f16_to_float(bits), f16_to_float(bits >> 16)};
}

void do_mma(void *const lanes[LANES]) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < LANES; lane++) {
        const Product &own = of_lane<Product>(lanes, lane);
        const int g = lane / 4, t = lane % 4;
        for (int i = 0; i < 4; i++) {
            const float2 pair = register_values(own.type, own.a[i]);
            a[g + i % 2 * 8][2 * t + i / 2 * 8] = pair.x;
            a[g + i % 2 * 8][2 * t + i / 2 * 8 + 1] = pair.y;
        }
        for (int i = 0; i < 2; i++) {
            const float2 pair = register_values(own.type, own.b[i]);
            b[2 * t + i * 8][g] = pair.x;
            b[2 * t + i * 8 + 1][g] = pair.y;
        }
    }
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
            for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        float *c = of_lane<Product>(lanes, lane).c;
        for (int i = 0; i < 4; i++) c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

using Tile = uint16_t[8][8];

uint32_t fragment(const Tile tile, int lane, bool transposed) {
    const int g = lane / 4, t = lane % 4;
    if (transposed) return tile[2 * t][g] | (uint32_t)tile[2 * t + 1][g] << 16;
    return tile[g][2 * t] | (uint32_t)tile[g][2 * t + 1] << 16;
}

struct MatrixLoad {
    uint32_t *registers;
    bool transposed;
    const void *row;
};

void do_load_matrices(void *const lanes[LANES]) {
    const MatrixLoad &first = of_lane<MatrixLoad>(lanes, 0);
    for (int i = 0; i < 4; i++) {
        Tile tile;
        for (int j = 0; j < 8; j++) {
            const void *row = of_lane<MatrixLoad>(lanes, 8 * i + j).row;
            if ((uintptr_t)row % sizeof tile[j] != 0) fail("ldmatrix of a misaligned row");
            if (!is_shared(row, sizeof tile[j])) fail("ldmatrix of a row outside shared memory");
            memcpy(tile[j], row, sizeof tile[j]);
        }
        for (int lane = 0; lane < LANES; lane++) {
            of_lane<MatrixLoad>(lanes, lane).registers[i] = fragment(tile, lane, first.transposed);
        }
    }
}

void do_transpose(void *const lanes[LANES]) {
    Tile tile;
    for (int lane = 0; lane < LANES; lane++) {
        const uint64_t pair = of_lane<Exchange>(lanes, lane).sent;
        tile[lane / 4][lane % 4 * 2] = (uint16_t)pair;
        tile[lane / 4][lane % 4 * 2 + 1] = (uint16_t)(pair >> 16);
    }
    for_each_exchange(lanes, [&](int lane, Exchange &own) { own.received = fragment(tile, lane, true); });
}

} // namespace

void sync_lanes(uint32_t mask) {
    exchange(
        mask, [](void *const *) {}, 0);
}
uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source_lane) {
    return exchange(mask, do_shuffle, bits, source_lane);
}
uint32_t ballot(uint32_t mask, bool vote) {
    return exchange(mask, do_ballot, vote);
}
uint32_t match(uint32_t mask, uint64_t bits) {
    return exchange(mask, do_match, bits);
}
uint32_t transpose_matrix(uint32_t pair) {
    return exchange(WHOLE_WARP, do_transpose, pair);
}

void mma(DType operands, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    Product own = {operands, c, a, {b0, b1}};
    warp_collective(WHOLE_WARP, do_mma, &own);
}

void load_matrices(uint32_t (&registers)[4], bool transposed, const void *row) {
    MatrixLoad own = {registers, transposed, row};
    warp_collective(WHOLE_WARP, do_load_matrices, &own);
}

} // namespace emulator

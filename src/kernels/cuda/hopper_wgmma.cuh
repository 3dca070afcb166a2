/* The text of wgmma for each width of the result. Use it through hopper.cuh. Inline assembly must spell out and number
 * every register, hence the macros. */
#pragma once

#include "kernels/cuda/tile.cuh"

template <int COLUMNS>
struct Wgmma;

/* clang-format off */
#define SUMS_AT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3]), \
                   "+f"(c[n][4]), "+f"(c[n][5]), "+f"(c[n][6]), "+f"(c[n][7])
#define SUMS_64 SUMS_AT(0), SUMS_AT(1), SUMS_AT(2), SUMS_AT(3)
#define SUMS_80 SUMS_64, SUMS_AT(4)
#define SUMS_96 SUMS_80, SUMS_AT(5)
#define SUMS_128 SUMS_96, SUMS_AT(6), SUMS_AT(7)
#define SUMS_192 SUMS_128, SUMS_AT(8), SUMS_AT(9), SUMS_AT(10), SUMS_AT(11)
#define SUMS_256 SUMS_192, SUMS_AT(12), SUMS_AT(13), SUMS_AT(14), SUMS_AT(15)

#define PLACES_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15" \
                  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PLACES_80 PLACES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define PLACES_96 PLACES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define PLACES_128 PLACES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PLACES_192 PLACES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                              ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define PLACES_256 PLACES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                              ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_TEXT(COLUMNS, TYPE, PLACES, ADDS, OPERANDS, TRANSPOSES)                                                  \
    "{\n.reg .pred adds;\nsetp.ne.b32 adds, " ADDS ", 0;\n"                                                            \
    "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" PLACES "}, " OPERANDS ", adds, 1, 1, "  \
    TRANSPOSES ";\n}"

/* P0 to P6 are the places that follow the sums'. */
#define DEFINE_WGMMA(COLUMNS, SUMS, PLACES, P0, P1, P2, P3, P4, P5, P6)                                                \
    template <>                                                                                                        \
    struct Wgmma<COLUMNS> {                                                                                            \
        template <typename T, int A_TRANSPOSED, int B_TRANSPOSED>                                                      \
        static __device__ __forceinline__ void from_shared(Sums *c, uint64_t a, uint64_t b, int adds) {                \
            if constexpr (std::is_same_v<T, __half>) {                                                                 \
                asm volatile(WGMMA_TEXT(COLUMNS, "f16", PLACES, P0, P1 "," P2, P3 "," P4)                              \
                             : SUMS : "r"(adds), "l"(a), "l"(b), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));                \
            } else {                                                                                                   \
                asm volatile(WGMMA_TEXT(COLUMNS, "bf16", PLACES, P0, P1 "," P2, P3 "," P4)                             \
                             : SUMS : "r"(adds), "l"(a), "l"(b), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));                \
            }                                                                                                          \
        }                                                                                                              \
        template <typename T, int B_TRANSPOSED>                                                                        \
        static __device__ __forceinline__ void from_registers(Sums *c, const uint32_t *a, uint64_t b, int adds) {      \
            if constexpr (std::is_same_v<T, __half>) {                                                                 \
                asm volatile(WGMMA_TEXT(COLUMNS, "f16", PLACES, P0, "{" P1 "," P2 "," P3 "," P4 "}," P5, P6)           \
                             : SUMS : "r"(adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                   \
                               "n"(B_TRANSPOSED));                                                                     \
            } else {                                                                                                   \
                asm volatile(WGMMA_TEXT(COLUMNS, "bf16", PLACES, P0, "{" P1 "," P2 "," P3 "," P4 "}," P5, P6)          \
                             : SUMS : "r"(adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                   \
                               "n"(B_TRANSPOSED));                                                                     \
            }                                                                                                          \
        }                                                                                                              \
    }

DEFINE_WGMMA(64, SUMS_64, PLACES_64, "%32", "%33", "%34", "%35", "%36", "%37", "%38");
DEFINE_WGMMA(80, SUMS_80, PLACES_80, "%40", "%41", "%42", "%43", "%44", "%45", "%46");
DEFINE_WGMMA(96, SUMS_96, PLACES_96, "%48", "%49", "%50", "%51", "%52", "%53", "%54");
DEFINE_WGMMA(128, SUMS_128, PLACES_128, "%64", "%65", "%66", "%67", "%68", "%69", "%70");
DEFINE_WGMMA(192, SUMS_192, PLACES_192, "%96", "%97", "%98", "%99", "%100", "%101", "%102");
DEFINE_WGMMA(256, SUMS_256, PLACES_256, "%128", "%129", "%130", "%131", "%132", "%133", "%134");
/* clang-format on */

/* The constants of Engram's hash, which no checkpoint stores. A column's modulus is the next unused prime. A layer's
 * multipliers are what NumPy's default_rng(10007 * layer) draws first, so this follows its SeedSequence, its PCG64 and
 * its bounded integers (Lemire's method). */
#include "model/arch/deepseek_v41/deepseek_v41.h"

__extension__ typedef unsigned __int128 uint128;

enum { POOL = 4, SEED_FOR_EACH_LAYER = 10007 };

typedef struct generator {
    uint128 state, increment;
} generator;

static uint32_t scramble(uint32_t value, uint32_t *constant, uint32_t step) {
    value ^= *constant;
    *constant *= step;
    value *= *constant;
    return value ^ value >> 16;
}

static uint64_t draw(generator *g) {
    g->state = g->state * ((uint128)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645) + g->increment;
    uint64_t folded = (uint64_t)(g->state >> 64) ^ (uint64_t)g->state;
    unsigned turn = (unsigned)(g->state >> 122);
    return folded >> turn | folded << (-turn & 63);
}

static generator seeded(uint32_t seed) {
    uint32_t pool[POOL] = {seed}, constant = 0x43B0D7E5;
    for (int i = 0; i < POOL; i++)
        pool[i] = scramble(pool[i], &constant, 0x931E8875);
    for (int i = 0; i < POOL * POOL; i++) {
        if (i / POOL == i % POOL)
            continue;
        uint32_t mixed = 0xCA01F9DD * pool[i % POOL] - 0x4973F715 * scramble(pool[i / POOL], &constant, 0x931E8875);
        pool[i % POOL] = mixed ^ mixed >> 16;
    }
    uint64_t words[4] = {0};
    constant = 0x8B51F9DD;
    for (int i = 0; i < 8; i++)
        words[i / 2] |= (uint64_t)scramble(pool[i % POOL], &constant, 0x58F38DED) << i % 2 * 32;
    generator g = {0, ((uint128)words[2] << 64 | words[3]) << 1 | 1};
    draw(&g);
    g.state += (uint128)words[0] << 64 | words[1];
    draw(&g);
    return g;
}

/* For a bound above 2^32. */
static uint64_t draw_below(generator *g, uint64_t bound) {
    uint128 product = (uint128)draw(g) * bound;
    while ((uint64_t)product < -bound % bound)
        product = (uint128)draw(g) * bound;
    return (uint64_t)(product >> 64);
}

static int32_t prime_from(int32_t least) {
    for (int32_t divisor = 2; divisor <= least / divisor; divisor++) {
        if (least % divisor == 0) {
            least++;
            divisor = 1;
        }
    }
    return least;
}

int64_t lt_engram_hash_of(const lt_v41_config *c, int32_t index, lt_engram_hash *hash) {
    *hash = (lt_engram_hash){.columns = c->engram_columns, .heads = c->engram_heads};
    generator g = seeded(SEED_FOR_EACH_LAYER * (uint32_t)c->engram_layer_ids[index]);
    for (int32_t i = 0; i < LT_ENGRAM_TOKENS; i++)
        hash->multiplier[i] = 2 * draw_below(&g, (uint64_t)(INT64_MAX / c->engram_classes / 2)) + 1;
    int64_t rows = 0;
    for (int32_t i = -index * hash->columns, prime = c->engram_first_prime - 1; i < hash->columns; i++) {
        prime = prime_from(prime + 1);
        if (i < 0)
            continue;
        hash->prime[i] = prime;
        hash->first_row[i] = (int32_t)rows;
        rows += prime;
    }
    return rows;
}

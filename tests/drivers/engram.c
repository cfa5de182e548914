/* Prints, as JSON, the hash of each of a V4.1 folder's Engram layers and the class of each token. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/arch/deepseek_v41/deepseek_v41.h"
#include "model/arch/registry.h"

static void print_hash(const lt_v41_config *c, int32_t index) {
    lt_engram_hash hash;
    lt_engram_hash_of(c, index, &hash);
    printf("%s{\"multipliers\": [", index ? ", " : "");
    for (int32_t i = 0; i < LT_ENGRAM_TOKENS; i++)
        printf("%s%" PRIu64, i ? ", " : "", hash.multiplier[i]);
    printf("], \"primes\": [%d, %d]}", hash.prime[0], hash.prime[hash.columns - 1]);
}

int main(int argc, char **argv) {
    lt_model_config config = {0};
    lt_error error = {"Usage: engram DIR"};
    bool has_config = argc == 2 && lt_model_config_read(argv[1], &config, &error) == 0;
    int32_t *class_of = has_config ? calloc((size_t)config.vocab_size, sizeof *class_of) : NULL;
    bool has_classes = class_of && lt_classify_tokens(argv[1], config.vocab_size, class_of, &error) >= 0;
    if (has_classes) {
        printf("{\"hashes\": [");
        for (int32_t i = 0; i < lt_v41_config_of(&config)->engram_layers; i++)
            print_hash(lt_v41_config_of(&config), i);
        printf("], \"classes\": [");
        for (int32_t id = 0; id < config.vocab_size; id++)
            printf("%s%d", id ? ", " : "", class_of[id]);
        puts("]}");
    } else {
        fprintf(stderr, "engram: %s\n", error.message);
    }
    free(class_of);
    return !has_classes;
}

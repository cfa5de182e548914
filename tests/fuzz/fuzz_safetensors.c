/* Safetensors headers and their index. Every tensor of a checkpoint that opens must be readable to its last byte. */
#include "model/checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return fuzz_mutate_json(data, size, max_size, seed);
}

static void check_tensor(const lt_checkpoint *checkpoint, const lt_stored *tensor) {
    REQUIRE(lt_checkpoint_find(checkpoint, tensor->name) == tensor);
    const char *width = strpbrk(tensor->type_name, "123456789"); /* in bits, as in BF16 and F8_E4M3 */
    uint64_t bytes = width ? strtoull(width, NULL, 10) / 8 : 0;
    for (int32_t i = 0; i < tensor->rank; i++) {
        REQUIRE(tensor->shape[i] >= 0);
        bytes *= (uint64_t)tensor->shape[i];
    }
    REQUIRE(tensor->type == LT_STORED_OTHER || bytes == tensor->bytes);
    char last;
    REQUIRE(tensor->bytes == 0 || lt_stored_read(tensor, tensor->bytes - 1, 1, &last, NULL) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {"model.safetensors", "model.safetensors.index.json", "a.safetensors",
                                        "b.safetensors", NULL};
    fuzz_write_folder(data, size, names);
    lt_checkpoint checkpoint = {0};
    lt_error error = {0};
    if (lt_checkpoint_open(fuzz_folder(), &checkpoint, &error) < 0)
        REQUIRE(*error.message);
    else
        for (size_t i = 0; i < checkpoint.count; i++)
            check_tensor(&checkpoint, &checkpoint.tensors[i]);
    lt_checkpoint_close(&checkpoint);
    return 0;
}

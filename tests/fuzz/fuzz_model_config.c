/* config.json, the tensors that it implies, and their match with a checkpoint. */
#include <math.h>

#include "model/arch/registry.h"
#include "model/checkpoint/source.h"
#include "model/weights/declare.h"
#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    return fuzz_mutate_json(data, size, max_size, seed);
}

static void check_config(const lt_model_config *config) {
    REQUIRE(isfinite(lt_model_softmax_scale(config)) && isfinite(lt_rope_amplitude(&config->rope)));
    for (int32_t pair = 0; pair < config->rope.dim / 2; pair++)
        REQUIRE(isfinite(lt_rope_frequency(&config->rope, pair)));
    lt_inventory inventory = {0};
    if (lt_inventory_make(config, &inventory, NULL) < 0)
        return;
    for (size_t i = 0; i < inventory.count; i++)
        REQUIRE(inventory.tensors[i].rows > 0 && inventory.tensors[i].cols > 0);
    REQUIRE(lt_inventory_totals(&inventory, config).tensors > 0);
    lt_inventory_free(&inventory);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {"config.json", "hf_quant_config.json", "model.safetensors", NULL};
    fuzz_write_folder(data, size, names);
    lt_model_source source = {0};
    lt_error error = {0};
    int status = lt_model_config_read(fuzz_folder(), &source.config, &error);
    if (status == 0) {
        check_config(&source.config);
        status = lt_source_match(&source, fuzz_folder(), &(lt_reporter){0}, &error);
    }
    REQUIRE(status == 0 || *error.message);
    lt_source_close(&source);
    return 0;
}

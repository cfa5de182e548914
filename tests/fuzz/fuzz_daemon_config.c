/* latentd.conf. It is only read: nothing that it names is opened. */
#include "daemon/config.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_write_file("latentd.conf", data, size);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/latentd.conf", fuzz_folder());
    char *argv[] = {"latentd", "--config", path, NULL};
    lt_config config;
    lt_error error = {0};
    if (lt_config_read(3, argv, &config, &error) < 0) {
        REQUIRE(*error.message);
        return 0;
    }
    REQUIRE(*config.model && *config.socket && *lt_config_kv_dtype_name(&config) && *lt_config_quantize_name(&config));
    REQUIRE(config.kv_tokens >= 0 && config.max_batch >= 0 && config.stall_timeout_s > 0);
    REQUIRE(config.ranks >= 1 && config.ranks <= LT_MAX_RANKS && config.host_index < config.hosts);
    for (int32_t rank = 0; rank < config.ranks; rank++)
        REQUIRE(lt_gpu_of_rank(&config, rank) >= 0);
    return 0;
}

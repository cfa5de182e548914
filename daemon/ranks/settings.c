/* Checks the flags for several ranks against each other. Whether a layout suits the model is checked in
 * model/parallel/strategy.h. */
#include "daemon/ranks/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/ranks/network.h"

static int check_layout(const lt_config *config, lt_error *error) {
    if (config->ep > 1 && config->ep != config->ranks)
        return lt_fail(error, -EINVAL, "--ep %d must be 1 or the same as --tp, which is %d", config->ep, config->ranks);
    if (config->dp_attention && config->ranks == 1)
        return lt_fail(error, -EINVAL, "--dp-attention needs --tp 2 or more");
    if (config->one_rank && (config->tp < 2 || config->hosts > 1))
        return lt_fail(error, -EINVAL, "--one-rank needs --tp 2 or more, and one host");
    if (config->one_rank && !config->synthetic_weights)
        return lt_fail(error, -EINVAL, "--one-rank needs --synthetic-weights, since its replies are wrong");
    if (config->collectives == LT_COLLECTIVES_SIMULATED && (!config->one_rank || config->device == LT_DEVICE_CPU))
        return lt_fail(error, -EINVAL, "--collectives simulated needs --one-rank and a GPU");
    if (config->ranks % config->hosts)
        return lt_fail(error, -EINVAL, "--tp %d cannot be divided evenly among --hosts %d", config->ranks,
                       config->hosts);
    if (config->gpu_count && config->gpu_count != lt_ranks_per_host(config))
        return lt_fail(error, -EINVAL, "--device must name one GPU for each rank of this host: %d, not %d",
                       lt_ranks_per_host(config), config->gpu_count);
    return 0;
}

static int check_hosts(lt_config *config, lt_error *error) {
    char host[NI_MAXHOST], port[NI_MAXSERV];
    if (config->host_index >= config->hosts)
        return lt_fail(error, -EINVAL, "--host-index %d must be less than --hosts, which is %d", config->host_index,
                       config->hosts);
    if (config->hosts == 1)
        return *config->coordinator ? lt_fail(error, -EINVAL, "--coordinator needs --hosts 2 or more") : 0;
    if (!*config->coordinator)
        return lt_fail(error, -EINVAL, "--hosts %d needs --coordinator HOST:PORT", config->hosts);
    if (!lt_split_address(config->coordinator, host, port))
        return lt_fail(error, -EINVAL, "--coordinator: '%s' is not HOST:PORT", config->coordinator);
    if (strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0)
        return lt_fail(error, -EINVAL, "--coordinator must be an address at which the other hosts reach host 0, not %s",
                       host);
    const char *credentials = getenv("CREDENTIALS_DIRECTORY");
    if (!*config->secret_file && credentials)
        snprintf(config->secret_file, sizeof config->secret_file, "%s/secret", credentials);
    if (!*config->secret_file)
        return lt_fail(error, -EINVAL, "--hosts %d needs --secret-file, or a systemd credential named 'secret'",
                       config->hosts);
    return 0;
}

int lt_resolve_rank_settings(lt_config *config, lt_error *error) {
    int64_t ranks = config->tp ? config->tp : (int64_t)config->hosts * LT_MAX(config->gpu_count, 1);
    if (ranks > LT_MAX_RANKS)
        return lt_fail(error, -EINVAL, "--tp can be at most %d", LT_MAX_RANKS);
    config->ranks = (int)ranks;
    config->chooses_layout = ranks > 1 && !config->tp && !config->ep && !config->dp_attention;
    int status = check_layout(config, error);
    return status < 0 ? status : check_hosts(config, error);
}

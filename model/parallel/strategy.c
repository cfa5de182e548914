/* The name of a layout of ranks. */
#include "model/parallel/strategy.h"

#include <stdio.h>

lt_layout_name lt_name_of_layout(lt_layout layout) {
    char experts[20] = "";
    if (layout.expert_parallel)
        snprintf(experts, sizeof experts, " --ep %d", layout.ranks);
    lt_layout_name name;
    snprintf(name.text, sizeof name.text, "--tp %d%s%s", layout.ranks ? layout.ranks : 1, experts,
             layout.dp_attention ? " --dp-attention" : "");
    return name;
}

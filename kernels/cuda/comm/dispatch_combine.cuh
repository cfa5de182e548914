// The operations on either side of a collective.
#pragma once

#include "kernels/comm/exchange.h"

namespace lt {

extern const lt_exchange_ops kExchangeOps;

void combine(lt_backend *, const lt_combine_params *);

} // namespace lt

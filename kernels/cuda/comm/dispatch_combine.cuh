// The operations on either side of a collective.
#pragma once

#include "kernels/comm/exchange.h"

namespace lt {

extern const lt_exchange_ops kExchangeOps;

} // namespace lt

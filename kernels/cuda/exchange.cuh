// The operations on either side of a collective.
#pragma once

#include "kernels/exchange.h"

namespace lt {

extern const lt_exchange_ops kExchangeOps;

} // namespace lt

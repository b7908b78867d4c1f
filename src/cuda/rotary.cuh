/* Rotary positions, applied in place to the layer's queries or keys. */
#pragma once

#include "cuda/call.cuh"
#include "layer/shape.h"

namespace mha::cuda {

/* `which` is MHA_QUERY or MHA_KEY, and `inner` that projection or, to `reverse`, its gradient. */
mha_status rotate(Queue &queue, const Call &call, const mha_layer_shape &shape, int which,
                  const mha_view &inner, bool reverse);

} // namespace mha::cuda

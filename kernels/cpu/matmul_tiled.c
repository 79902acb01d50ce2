#include "matmul_tiled.h"

void run(const TiledPlan* plan, const MatmulTensors* tensors) { multiply_in_tiles(plan, tensors); }

#include "matmul_dots.h"

void run(const DotsPlan* plan, const MatmulTensors* tensors) { multiply_by_dots(plan, tensors); }

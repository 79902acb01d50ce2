#include "matmul_tiled.h"

#define PART_PLAN TiledPlan
#define PART_WORK multiply_tiles
#include "matmul_fused.h"

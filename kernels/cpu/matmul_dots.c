#include "matmul_dots.h"

#define PART_PLAN DotsPlan
#define PART_WORK dot_parts
#include "matmul_fused.h"

#include "attention_decode.h"

void run(const AttentionPlan* plan, const Tensors* tensors) { attend_to_keys(plan, tensors); }

#include "conv2d_direct.h"

void run(const DirectPlan* plan, const ConvTensors* t) {
  const Epilogue epilogue = epilogue_of(&plan->epilogue, t);
  multiply((Matmul){&plan->blocking, {(const char*)t->input}, {t->weights}, epilogue, t->scratch});
}

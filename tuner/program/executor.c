// The executor as a shared library, for Python.
#define TUNER_API
#include "executor.h"

void tuner_close(TunerProgram* program) { free(program); }

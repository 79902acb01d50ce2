// The extension module through which Inductor's generated code runs a chain of sites, with no Python in between.
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <time.h>
#include <unistd.h>

#include "chain.h"

static void* (*data_of)(PyObject* tensor);
static const int64_t* generation;
static uint64_t switches;
static int64_t is_timed, timed_ns;  // for benchmarks

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

// Changes with any variable of ours. Python's `os.environ` writes through to `environ`.
static uint64_t hash_of_switches(void) {
  uint64_t hash = 0;
  for (char** variable = environ; *variable; variable++)
    if (**variable == 'T' && !strncmp(*variable, "TUNER_", 6))
      for (const char* letter = *variable; *letter; letter++) hash = (hash ^ *letter) * 0x100000001b3;
  return hash;
}

// `values` are tensors, or else one bytes object that holds their addresses. Returns whether the stage ran, or -1.
static int run_stage(PyObject* words, PyObject* const* values) {
  const TunerStage* stage = (const TunerStage*)PyBytes_AsString(words);
  void* tensors[stage->tensor_count];
  if (PyBytes_CheckExact(values[0])) memcpy(tensors, PyBytes_AsString(values[0]), sizeof tensors);
  else for (int64_t i = 0; i < stage->tensor_count; i++) tensors[i] = data_of(values[i]);
  if (PyErr_Occurred()) return -1;
  int status;
  const int64_t start = is_timed ? nanoseconds() : 0;
  Py_BEGIN_ALLOW_THREADS
  status = tuner_run_stage(stage, (TunerProgram* const*)tuner_program_words(stage), tensors, stage->gpu);
  Py_END_ALLOW_THREADS
  if (start) timed_ns += nanoseconds() - start;
  if (status && status != TUNER_MISALIGNED) return PyErr_SetString(PyExc_RuntimeError, tuner_error(status)), -1;
  return !status;
}

// run(words, *tensors)
static PyObject* run(PyObject* module, PyObject* const* values, Py_ssize_t count) {
  const int ran = run_stage(values[0], values + 1);
  return ran < 0 ? NULL : PyBool_FromLong(ran);
}

// call(table, is_first, size_count, otherwise, *sizes, *tensors)
// Returns None if the table has a stage for these sizes, and it ran. If not, returns otherwise(key, tensors).
static PyObject* call(PyObject* module, PyObject* const* values, Py_ssize_t count) {
  PyObject *table = values[0], *otherwise = values[3];
  const Py_ssize_t size_count = PyLong_AsSsize_t(values[2]), tensor_count = count - 4 - size_count;
  PyObject* const* tensors = values + 4 + size_count;
  if (values[1] == Py_True) switches = hash_of_switches();
  PyObject* key = PyTuple_New(1 + size_count);
  if (!key) return NULL;
  PyTuple_SetItem(key, 0, PyLong_FromUnsignedLongLong(switches + *generation));
  for (Py_ssize_t i = 0; i < size_count; i++) PyTuple_SetItem(key, 1 + i, Py_NewRef(values[4 + i]));

  // An entry holds the words and then what they point to. Another thread may empty the table while the stage runs.
  PyObject* entry = Py_XNewRef(PyDict_GetItem(table, key));
  const int ran = entry ? run_stage(PyTuple_GetItem(entry, 0), tensors) : 0;
  Py_XDECREF(entry);
  PyObject* result = ran > 0 ? Py_NewRef(Py_None) : NULL;
  if (!ran) {
    PyObject* list = PyList_New(tensor_count);
    for (Py_ssize_t i = 0; list && i < tensor_count; i++) PyList_SetItem(list, i, Py_NewRef(tensors[i]));
    result = list ? PyObject_CallFunction(otherwise, "ON", key, list) : NULL;
  }
  Py_DECREF(key);
  return result;
}

// connect(address of torch's function for a tensor's data, address of site.generation)
static PyObject* connect(PyObject* module, PyObject* const* values, Py_ssize_t count) {
  data_of = PyLong_AsVoidPtr(values[0]);
  generation = PyLong_AsVoidPtr(values[1]);
  Py_RETURN_NONE;
}

// Returns the nanoseconds that stages have taken since it was first called.
static PyObject* time_in_stages(PyObject* module, PyObject* unused) {
  is_timed = 1;
  return PyLong_FromLongLong(timed_ns);
}

static PyMethodDef functions[] = {
    {"run", (PyCFunction)run, METH_FASTCALL},
    {"call", (PyCFunction)call, METH_FASTCALL},
    {"connect", (PyCFunction)connect, METH_FASTCALL},
    {"time_in_stages", time_in_stages, METH_NOARGS},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tuner_chain", NULL, -1, functions};

PyMODINIT_FUNC PyInit_tuner_chain(void) { return PyModule_Create(&definition); }

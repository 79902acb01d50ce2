// The extension module that tells whether some objects, or their dictionaries, have been written.
// A model's weights push these objects out of the cache, and a loop in Python would wait for each in turn.
#include <Python.h>

#if PY_VERSION_HEX >= 0x030c0000
static int watcher;
static uint64_t writes;  // to any dictionary that is watched

static int count_write(PyDict_WatchEvent event, PyObject* dict, PyObject* key, PyObject* value) {
  writes += event != PyDict_EVENT_DEALLOCATED;
  return 0;
}

static int start(void) { return watcher = PyDict_AddWatcher(count_write); }
static int follow(PyObject* dict) { return PyDict_Watch(watcher, dict); }
static uint64_t version_of_all(PyObject* dicts) { return writes; }
#else
static int start(void) { return 0; }
static int follow(PyObject* dict) { return 0; }

// Each write gives a dictionary a higher version.
static uint64_t version_of_all(PyObject* dicts) {
  uint64_t total = 0;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(dicts); i++)
    total += ((PyDictObject*)PyList_GET_ITEM(dicts, i))->ma_version_tag;
  return total;
}
#endif

static PyObject* watch(PyObject* module, PyObject* dict) { return follow(dict) < 0 ? NULL : Py_NewRef(Py_None); }

// version(objects, classes, dicts), of lists. The dictionaries are watched, and the first of them are the objects' own.
// Returns a number that changes with each write to one of them, or None if an object has another class or dictionary.
static PyObject* version(PyObject* module, PyObject* const* lists, Py_ssize_t count) {
  PyObject *objects = lists[0], *classes = lists[1], *dicts = lists[2];
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(objects); i++) __builtin_prefetch(PyList_GET_ITEM(dicts, i));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(objects); i++) {
    PyObject *object = PyList_GET_ITEM(objects, i), *dict = PyObject_GenericGetDict(object, NULL);
    if (!dict) return NULL;
    const int is_same = dict == PyList_GET_ITEM(dicts, i) && (PyObject*)Py_TYPE(object) == PyList_GET_ITEM(classes, i);
    Py_DECREF(dict);
    if (!is_same) Py_RETURN_NONE;
  }
  return PyLong_FromUnsignedLongLong(version_of_all(dicts));
}

static PyMethodDef functions[] = {{"watch", watch, METH_O}, {"version", (PyCFunction)version, METH_FASTCALL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tuner_versions", NULL, -1, functions};

PyMODINIT_FUNC PyInit_tuner_versions(void) { return start() < 0 ? NULL : PyModule_Create(&definition); }

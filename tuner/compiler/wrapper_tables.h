// How Inductor's C++ wrapper reaches the tables of tuner/runtime/direct.c.
#include <Python.h>

#include <atomic>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace tuner {
namespace {

// The first members of the structure in direct.c.
struct Table {
  const char* (*call)(Table* table, void* const* tensors, const long* sizes);
  const char* (*follow_switches)();
};

class Site {
 public:
  constexpr Site(const char* text, const char* geometry) : text_(text), geometry_(geometry) {}

  void follow_switches() { check(table()->follow_switches()); }

  void call(std::initializer_list<void*> tensors, std::initializer_list<long> sizes) {
    Table* found = table();
    check(found->call(found, tensors.begin(), sizes.begin()));
  }

 private:
  static void check(const char* error) {
    if (error) throw std::runtime_error(error);
  }

  // Python makes the table at the first call, and keeps it for the life of the process.
  Table* table() {
    if (Table* known = table_.load()) return known;
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* module = PyImport_ImportModule("tuner.runtime.direct");
    PyObject* address = module ? PyObject_CallMethod(module, "table_address", "ss", text_, geometry_) : nullptr;
    if (address) table_ = static_cast<Table*>(PyLong_AsVoidPtr(address));
    else PyErr_WriteUnraisable(nullptr);
    Py_XDECREF(address);
    Py_XDECREF(module);
    PyGILState_Release(state);
    check(table_ ? nullptr : "tuner could not load a site of this graph; the cause is printed above");
    return table_;
  }

  const char *text_, *geometry_;
  std::atomic<Table*> table_{nullptr};
};

}  // namespace
}  // namespace tuner

// How Inductor's C++ wrapper calls a chain of tuner/runtime/chain.py. A warm call holds the GIL only for its look-up.
#include <Python.h>

#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace tuner {
namespace {

using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

// Takes a new reference, and throws the error that a null one stands for.
Object checked(PyObject* object) {
  if (object) return Object(object, Py_DecRef);
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  const Object parts[] = {{type, Py_DecRef}, {error, Py_DecRef}, {traceback, Py_DecRef}, {PyObject_Repr(error), Py_DecRef}};
  throw std::runtime_error(parts[3] ? PyUnicode_AsUTF8(parts[3].get()) : "a tuned site failed");
}

class Chain {
 public:
  constexpr Chain(const char* source) : source_(source) {}

  void call(std::initializer_list<int64_t> sizes, std::initializer_list<AtenTensorHandle> tensors) {
    struct Gil {
      PyGILState_STATE state = PyGILState_Ensure();
      ~Gil() { PyGILState_Release(state); }
    } gil;
    if (!call_) {
      const Object module = checked(PyImport_ImportModule("tuner.runtime.chain"));
      const Object chain = checked(PyObject_CallMethod(module.get(), "evaluated", "s", source_));
      run_handles_ = checked(PyObject_GetAttrString(chain.get(), "run_handles")).release();
      call_ = checked(PyObject_GetAttrString(chain.get(), "call_on_addresses")).release();
    }
    const Object arguments = checked(PyTuple_New(sizes.size() + 1));
    Object bytes = checked(PyBytes_FromStringAndSize(nullptr, tensors.size() * sizeof(void*)));
    void** address = reinterpret_cast<void**>(PyBytes_AS_STRING(bytes.get()));
    for (AtenTensorHandle tensor : tensors) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, address++));
    Py_ssize_t at = 0;
    for (int64_t size : sizes) PyTuple_SET_ITEM(arguments.get(), at++, PyLong_FromLongLong(size));
    PyTuple_SET_ITEM(arguments.get(), at, bytes.release());
    const Object key = checked(PyObject_Call(call_, arguments.get(), nullptr));
    if (key.get() == Py_None) return;

    const Object capsules = checked(PyList_New(0));
    for (AtenTensorHandle tensor : tensors) {
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &tensor));
      PyList_Append(capsules.get(), checked(PyCapsule_New(tensor, nullptr, nullptr)).get());
    }
    checked(PyObject_CallFunctionObjArgs(run_handles_, key.get(), capsules.get(), nullptr));
  }

 private:
  const char* source_;
  PyObject *call_ = nullptr, *run_handles_ = nullptr;  // kept for the life of the process
};

}  // namespace
}  // namespace tuner

// Calls a kernel from Inductor's generated code, with no Python in between. direct.py fills in the tables.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// These are declared by hand, so that one binary serves every release of Python, and needs no headers of it.
typedef struct PyObject PyObject;
extern PyObject _Py_NoneStruct;
long PyLong_AsLong(PyObject* number);
void* PyLong_AsVoidPtr(PyObject* number);
void* PyEval_SaveThread(void);
void PyEval_RestoreThread(void* state);
PyObject* PyObject_Vectorcall(PyObject* callable, PyObject* const* values, size_t count, PyObject* names);
void Py_IncRef(PyObject* object);
void Py_DecRef(PyObject* object);

typedef struct {
  long tensor;  // its index among the site's tensors, or -1 for a null pointer
  long offset_bytes;
} Address;

// What a site runs at one set of sizes.
typedef struct {
  const long* sizes;
  void (*run)(const void* plan, void* const* addresses);
  const void* plan;
  const Address* addresses;
  long address_count;
  long scratch_bytes;
  long misalignment;  // the bits that must be clear in every address
  long* calls;
} Entry;

typedef struct Table {
  // Inductor's C++ wrapper calls these two. Each returns null, or the text of an error.
  const char* (*call)(struct Table* table, char* const* tensors, const long* sizes);
  const char* (*follow_switches)(void);
  // Python is called back where there is no entry. It runs torch, or adds an entry and asks for another look.
  PyObject* fall_back;
  const char* (*fall_back_on_addresses)(char* const* tensors, const long* sizes, long* look_again);
  long tensor_count, size_count;
  long capacity;  // a power of two; at most half of the slots are in use
  const Entry** slots;
  long readers;  // while there are any, Python keeps the entries that it has cleared
} Table;

void* (*data_of)(PyObject* tensor);
long timing, kernel_nanoseconds;  // for benchmarks

// Each calling thread keeps one scratch buffer, which stays in the cache and is never page-faulted afresh.
static __thread void* scratch;
static __thread long scratch_bytes;
static pthread_key_t scratch_key;

__attribute__((constructor)) static void free_scratch_with_its_thread(void) { pthread_key_create(&scratch_key, free); }

static int reserve_scratch(long bytes) {
  if (bytes <= scratch_bytes) return 1;
  free(scratch);
  scratch = aligned_alloc(64, (bytes + 63) / 64 * 64);
  scratch_bytes = scratch ? bytes : 0;
  pthread_setspecific(scratch_key, scratch);
  return scratch != NULL;
}

// The entry for these sizes, or null. `*slot` is where it is, or where it belongs.
static const Entry* find(const Table* table, const long* sizes, long* slot) {
  unsigned long hash = 0;
  for (long i = 0; i < table->size_count; i++) hash = (hash + sizes[i]) * 0x9e3779b97f4a7c15;
  for (hash >>= 32;; hash++) {
    *slot = hash & (table->capacity - 1);
    const Entry* entry = __atomic_load_n(&table->slots[*slot], __ATOMIC_SEQ_CST);
    if (!entry || !memcmp(entry->sizes, sizes, table->size_count * sizeof(long))) return entry;
  }
}

void insert(Table* table, const Entry* entry) {
  long slot;
  find(table, entry->sizes, &slot);
  __atomic_store_n(&table->slots[slot], entry, __ATOMIC_SEQ_CST);
}

// Returns the number of calls that may still be using an entry.
long clear(Table* table) {
  for (long slot = 0; slot < table->capacity; slot++) __atomic_store_n(&table->slots[slot], NULL, __ATOMIC_SEQ_CST);
  return __atomic_load_n(&table->readers, __ATOMIC_SEQ_CST);
}

static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

static int run_entry(const Entry* entry, char* const* tensors) {
  void* addresses[entry->address_count + 1];
  for (long i = 0; i < entry->address_count; i++) {
    const Address address = entry->addresses[i];
    addresses[i] = address.tensor < 0 ? NULL : tensors[address.tensor] + address.offset_bytes;
    if ((long)addresses[i] & entry->misalignment) return 0;
  }
  if (!reserve_scratch(entry->scratch_bytes)) return 0;
  addresses[entry->address_count] = scratch;
  const long start = timing ? nanoseconds() : 0;
  entry->run(entry->plan, addresses);
  if (start) kernel_nanoseconds += nanoseconds() - start;
  __atomic_fetch_add(entry->calls, 1, __ATOMIC_RELAXED);
  return 1;
}

// Returns whether a kernel ran.
static int run(Table* table, char* const* tensors, const long* sizes) {
  long slot;
  __atomic_fetch_add(&table->readers, 1, __ATOMIC_SEQ_CST);
  const Entry* entry = find(table, sizes, &slot);
  const int ran = entry && run_entry(entry, tensors);
  __atomic_fetch_sub(&table->readers, 1, __ATOMIC_SEQ_CST);
  return ran;
}

const char* call_from_cpp(Table* table, char* const* tensors, const long* sizes) {
  for (long look_again = 1; look_again && !run(table, tensors, sizes);) {
    const char* error = table->fall_back_on_addresses(tensors, sizes, &look_again);
    if (error) return error;
  }
  return NULL;
}

// A METH_FASTCALL function. It takes the tensors and then the sizes, and `address` holds the table's address.
PyObject* call_from_python(PyObject* address, PyObject* const* values, long count) {
  Table* table = PyLong_AsVoidPtr(address);
  char* tensors[table->tensor_count];
  long sizes[table->size_count + 1];
  for (long i = 0; i < table->tensor_count; i++) tensors[i] = data_of(values[i]);
  for (long i = 0; i < table->size_count; i++) sizes[i] = PyLong_AsLong(values[table->tensor_count + i]);
  for (;;) {
    void* state = PyEval_SaveThread();
    const int ran = run(table, tensors, sizes);
    PyEval_RestoreThread(state);
    if (ran) return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct;
    PyObject* look_again = PyObject_Vectorcall(table->fall_back, values, count, NULL);
    if (!look_again || look_again == &_Py_NoneStruct) return look_again;
    Py_DecRef(look_again);
  }
}

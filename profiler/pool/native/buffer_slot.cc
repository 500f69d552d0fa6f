// Python 3.11 doesn't call `__buffer__`, so the buffer protocol takes a native base class.
//
// This alone calls Python, through its stable ABI, and only on a thread that holds the GIL. The
// symbols are weak so that programs without Python can link the library.
#include "export.h"

struct Slot {
  int id;
  void* function;
};
struct TypeSpec {
  const char* name;
  int object_size, item_size;
  unsigned flags;
  Slot* slots;
};

EXPORT __attribute__((weak)) void* PyType_FromSpec(TypeSpec*);
EXPORT __attribute__((weak)) void* PyObject_CallMethod(void*, const char*, const char*, ...);
EXPORT __attribute__((weak)) int PyObject_GetBuffer(void*, void*, int);
EXPORT __attribute__((weak)) void Py_DecRef(void*);

static int GetBuffer(void* self, void* buffer, int flags) {
  void* view = PyObject_CallMethod(self, "__buffer__", "i", flags);
  if (!view) return -1;
  int result = PyObject_GetBuffer(view, buffer, flags);
  Py_DecRef(view);
  return result;
}

// Unless a type has this, NumPy keeps the object in place of its view, and so not its bytes.
static void ReleaseBuffer(void*, void*) {}

EXPORT void* shoehorn_buffer_type() {
  constexpr int kGetBuffer = 1, kReleaseBuffer = 2;
  constexpr unsigned kBaseType = 1 << 10;
  static Slot slots[] = {{kGetBuffer, reinterpret_cast<void*>(GetBuffer)},
                         {kReleaseBuffer, reinterpret_cast<void*>(ReleaseBuffer)},
                         {}};
  static TypeSpec spec{"shoehorn.Buffer", 0, 0, kBaseType, slots};
  return PyType_FromSpec(&spec);
}

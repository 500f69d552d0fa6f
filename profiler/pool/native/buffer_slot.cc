// Python 3.11 doesn't call `__buffer__`, so the buffer protocol takes a native base class.
//
// This alone calls Python, through its stable ABI, and only on a thread that holds the GIL. Python
// hands its functions over, so that the library is tied to no version, and links without any.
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

// As `_PYTHON_FUNCTIONS` in `_block.py`.
struct Python {
  void* (*type_from_spec)(TypeSpec*);
  void* (*call_method)(void*, const char*, const char*, ...);
  int (*get_buffer)(void*, void*, int);
  void (*release)(void*);
};
static Python python;

static int GetBuffer(void* self, void* buffer, int flags) {
  void* view = python.call_method(self, "__buffer__", "i", flags);
  if (!view) return -1;
  int result = python.get_buffer(view, buffer, flags);
  python.release(view);
  return result;
}

// Unless a type has this, NumPy keeps the object in place of its view, and so not its bytes.
static void ReleaseBuffer(void*, void*) {}

EXPORT void* shoehorn_buffer_type(const Python* functions) {
  python = *functions;
  constexpr int kGetBuffer = 1, kReleaseBuffer = 2;
  constexpr unsigned kBaseType = 1 << 10;
  static Slot slots[] = {{kGetBuffer, reinterpret_cast<void*>(GetBuffer)},
                         {kReleaseBuffer, reinterpret_cast<void*>(ReleaseBuffer)},
                         {}};
  static TypeSpec spec{"shoehorn.Buffer", 0, 0, kBaseType, slots};
  return python.type_from_spec(&spec);
}

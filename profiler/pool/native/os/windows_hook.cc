// Rebinds the imports of a DLL, through its import address table. It comes after `windows.cc`.
#include <malloc.h>

#include <cstring>

#include "../os.h"

namespace shoehorn::os {
namespace {

template <class T>
T* Within(HMODULE image, size_t offset) {
  return reinterpret_cast<T*>(size_t(image) + offset);
}

// Null unless the library is loaded, and imports that name.
void** ImportSlot(const char* library, const char* symbol) {
  HMODULE image;
  if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN, Widened(library).c_str(), &image)) {
    return nullptr;
  }
  auto* headers = Within<IMAGE_NT_HEADERS>(image, Within<IMAGE_DOS_HEADER>(image, 0)->e_lfanew);
  DWORD table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  if (!table) return nullptr;
  for (auto* from = Within<IMAGE_IMPORT_DESCRIPTOR>(image, table); from->Name; ++from) {
    if (!from->OriginalFirstThunk) continue;
    auto* names = Within<IMAGE_THUNK_DATA>(image, from->OriginalFirstThunk);
    for (size_t i = 0; names[i].u1.AddressOfData; ++i) {
      if (IMAGE_SNAP_BY_ORDINAL(names[i].u1.Ordinal)) continue;
      const char* name = Within<char>(image, names[i].u1.AddressOfData + sizeof(WORD));
      if (strcmp(name, symbol) == 0) return Within<void*>(image, from->FirstThunk) + i;
    }
  }
  return nullptr;
}

AlignedAllocator replaced_by;

// Here jaxlib's wrapper jumps to this function, so one return address tells who calls. The next
// would tell XLA's own callers apart.
__attribute__((noinline)) void* AlignedMalloc(size_t size, size_t alignment) {
  return replaced_by.allocate(size, alignment, {__builtin_return_address(0), nullptr});
}

void* OriginalMalloc(size_t size, size_t alignment, CallSite) {
  return _aligned_malloc(size, alignment);
}

}  // namespace

bool Rebind(const char* library, const char* symbol, void* target) {
  void** slot = ImportSlot(library, symbol);
  DWORD protection;
  if (!slot || !VirtualProtect(slot, sizeof *slot, PAGE_READWRITE, &protection)) return false;
  InterlockedExchangePointer(slot, target);
  VirtualProtect(slot, sizeof *slot, protection, &protection);
  return true;
}

bool ReplaceAllocator(const char* library, AlignedAllocator replacement,
                      AlignedAllocator* original) {
  *original = {OriginalMalloc, _aligned_free};
  replaced_by = replacement;
  return Rebind(library, "_aligned_free", reinterpret_cast<void*>(replacement.free)) &&
         Rebind(library, "_aligned_malloc", reinterpret_cast<void*>(AlignedMalloc));
}

}  // namespace shoehorn::os

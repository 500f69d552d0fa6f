// Rebinds the imports of a 64-bit ELF library, as glibc has loaded it.
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "../os.h"

namespace shoehorn::os {
namespace {

size_t DynamicEntry(const link_map& image, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = image.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

template <class T>
const T* Table(const link_map& image, ElfW(Sxword) tag) {
  return reinterpret_cast<const T*>(DynamicEntry(image, tag));
}

// Whether the loader made this address read-only after it relocated the library.
bool IsSealed(size_t address) {
  auto visit = [](dl_phdr_info* image, size_t, void* wanted) -> int {
    for (int i = 0; i < image->dlpi_phnum; ++i) {
      const ElfW(Phdr) & segment = image->dlpi_phdr[i];
      size_t start = image->dlpi_addr + segment.p_vaddr;
      size_t end = RoundDown(start + segment.p_memsz, getpagesize());
      if (segment.p_type == PT_GNU_RELRO && start <= size_t(wanted) && size_t(wanted) < end) {
        return 1;
      }
    }
    return 0;
  };
  return dl_iterate_phdr(visit, reinterpret_cast<void*>(address));
}

bool Overwrite(size_t slot, void* target) {
  void* page = reinterpret_cast<void*>(RoundDown(slot, getpagesize()));
  bool sealed = IsSealed(slot);
  if (sealed && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(reinterpret_cast<void**>(slot), target, __ATOMIC_RELEASE);
  if (sealed) mprotect(page, getpagesize(), PROT_READ);
  return true;
}

bool RebindIn(const link_map& image, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag,
              const char* symbol, void* target) {
  auto* relocations = Table<ElfW(Rela)>(image, table_tag);
  auto* symbols = Table<ElfW(Sym)>(image, DT_SYMTAB);
  auto* names = Table<char>(image, DT_STRTAB);
  size_t count = DynamicEntry(image, size_tag) / sizeof *relocations;
  bool rebound = false;
  for (size_t i = 0; i < count; ++i) {
    const char* name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
    if (strcmp(name, symbol) == 0) {
      rebound |= Overwrite(image.l_addr + relocations[i].r_offset, target);
    }
  }
  return rebound;
}

AlignedAllocator replaced_by;

// All of jaxlib shares one wrapper around this, so it takes two return addresses to tell who calls.
__attribute__((noinline)) int Memalign(void** out, size_t alignment, size_t size) {
  // Sanitizers and tail calls change how many frames lie below the caller's.
  void* frames[5] = {};
  int depth = backtrace(frames, 4);
  void** caller = std::find(frames, frames + std::max(depth - 1, 0), __builtin_return_address(0));
  *out = replaced_by.allocate(size, alignment, {caller[0], caller[1]});
  return *out ? 0 : ENOMEM;
}

void* OriginalMemalign(size_t size, size_t alignment, CallSite) {
  void* pointer;
  return posix_memalign(&pointer, alignment, size) ? nullptr : pointer;
}

}  // namespace

bool Rebind(const char* library, const char* symbol, void* target) {
  link_map* image;
  void* handle = dlopen(library, RTLD_LAZY);
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &image)) return false;
  bool calls = RebindIn(*image, DT_JMPREL, DT_PLTRELSZ, symbol, target);
  bool pointers = RebindIn(*image, DT_RELA, DT_RELASZ, symbol, target);
  return calls || pointers;
}

bool ReplaceAllocator(const char* library, AlignedAllocator replacement,
                      AlignedAllocator* original) {
  *original = {OriginalMemalign, free};
  replaced_by = replacement;
  return Rebind(library, "free", reinterpret_cast<void*>(replacement.free)) &&
         Rebind(library, "posix_memalign", reinterpret_cast<void*>(Memalign));
}

}  // namespace shoehorn::os

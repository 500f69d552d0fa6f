// What Linux, Android and macOS have in common.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "../os.h"

namespace shoehorn::os {
namespace {

void* MapInaccessible(Range range, int flags) {
  return mmap(reinterpret_cast<void*>(range.start), range.size, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

}  // namespace

size_t PageBytes() { return getpagesize(); }
size_t HostBytes() { return size_t(sysconf(_SC_PHYS_PAGES)) * PageBytes(); }

bool HasAddressLimit() {
  rlimit limit;
  return !getrlimit(RLIMIT_AS, &limit) && limit.rlim_cur != RLIM_INFINITY;
}

size_t Reserve(size_t size) {
  void* start = MapInaccessible({0, size}, 0);
  return start == MAP_FAILED ? 0 : size_t(start);
}

void Release(Range addresses) { munmap(reinterpret_cast<void*>(addresses.start), addresses.size); }

bool Commit(Range pages) {
  return !mprotect(reinterpret_cast<void*>(pages.start), pages.size, PROT_READ | PROT_WRITE);
}

// Maps the pages anew, since after mprotect strict overcommit would go on counting them.
void Decommit(Range pages) { MapInaccessible(pages, MAP_FIXED); }

File CreateNew(const std::string& path) {
  return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

File CreateTemporary(const std::string& folder) {
  std::string path = folder + "/shoehorn-XXXXXX";
  int file = mkostemp(path.data(), O_CLOEXEC);
  if (file < 0 || !unlink(path.c_str())) return file;
  close(file);
  return kNoFile;
}

void Close(File file) { close(file); }
void Delete(const std::string& path) { unlink(path.c_str()); }
int Truncate(File file, size_t size) { return ftruncate(file, size) ? errno : 0; }

ptrdiff_t Transfer(File file, bool to_file, void* memory, Range bytes) {
  return to_file ? pwrite(file, memory, bytes.size, bytes.start)
                 : pread(file, memory, bytes.size, bytes.start);
}

void* Map(File file, size_t size) {
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return mapping == MAP_FAILED ? nullptr : mapping;
}

void Unmap(void* mapping, size_t size) { munmap(mapping, size); }

// Writing past this length would raise a signal.
Allowance LongestFile() {
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) || limit.rlim_cur == RLIM_INFINITY) return {};
  return {limit.rlim_cur, "ulimit -f"};
}

uint64_t ProcessId() { return getpid(); }

void AtFork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  pthread_atfork(before, in_parent, in_child);
}

void* LoadCudaDriver() { return dlopen(kCudaDriver, RTLD_LAZY); }
void* FindSymbol(void* library, const char* name) { return dlsym(library, name); }

Thrower SystemThrower() {
  void* runtime = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  if (!runtime) return nullptr;
  return reinterpret_cast<Thrower>(dlsym(runtime, "_ZSt21__throw_runtime_errorPKc"));
}

}  // namespace shoehorn::os

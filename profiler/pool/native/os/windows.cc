// Windows 10 and later.
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// This comes after the types that it uses.
#include <psapi.h>

#include <cerrno>
#include <random>

#include "../os.h"

namespace shoehorn::os {
namespace {

// Sets errno to the nearest to Windows's latest error, and returns it.
int Failure() {
  switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_NAME:
      return errno = ENOENT;
    case ERROR_FILE_EXISTS:
      return errno = EEXIST;
    case ERROR_ACCESS_DENIED:
    case ERROR_WRITE_PROTECT:
      return errno = EACCES;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
      return errno = ENOSPC;
    default:
      return errno = EIO;
  }
}

std::wstring Widened(const std::string& text) {
  std::wstring wide(text.size(), 0);
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), text.size(), wide.data(), wide.size()));
  return wide;
}

HANDLE HandleOf(File file) { return reinterpret_cast<HANDLE>(file); }
void* StartOf(Range range) { return reinterpret_cast<void*>(range.start); }

File Create(const std::string& path, DWORD sharing, DWORD flags) {
  HANDLE file = CreateFileW(Widened(path).c_str(), GENERIC_READ | GENERIC_WRITE, sharing, nullptr,
                            CREATE_NEW, flags, nullptr);
  if (file == INVALID_HANDLE_VALUE) Failure();
  return reinterpret_cast<File>(file);
}

size_t SizeOf(File file) {
  LARGE_INTEGER size{};
  GetFileSizeEx(HandleOf(file), &size);
  return size.QuadPart;
}

MEMORYSTATUSEX MemoryStatus() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status;
}

}  // namespace

size_t PageBytes() {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

size_t HostBytes() { return MemoryStatus().ullTotalPhys; }
size_t UnusedHostBytes() { return MemoryStatus().ullAvailPhys; }
Allowance Committable() { return {MemoryStatus().ullAvailPageFile}; }
bool HasAddressLimit() { return false; }

size_t ResidentBytes() {
  PROCESS_MEMORY_COUNTERS counters{};
  K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
  return counters.WorkingSetSize;
}

size_t Reserve(size_t size) {
  return size_t(VirtualAlloc(nullptr, size, MEM_RESERVE, PAGE_NOACCESS));
}

void Release(Range addresses) { VirtualFree(StartOf(addresses), 0, MEM_RELEASE); }

bool Commit(Range pages) {
  return VirtualAlloc(StartOf(pages), pages.size, MEM_COMMIT, PAGE_READWRITE);
}

void Decommit(Range pages) { VirtualFree(StartOf(pages), pages.size, MEM_DECOMMIT); }

void Discard(Range pages) {
  VirtualAlloc(StartOf(pages), pages.size, MEM_RESET, PAGE_READWRITE);
  // For pages that aren't locked, this fails, and takes them out of the working set.
  VirtualUnlock(StartOf(pages), pages.size);
}

// A report may read a recording while it is written.
File CreateNew(const std::string& path) {
  return Create(path, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, 0);
}

File CreateTemporary(const std::string& folder) {
  for (std::random_device random;;) {
    File file = Create(folder + "\\shoehorn-" + std::to_string(random()), FILE_SHARE_DELETE,
                       FILE_ATTRIBUTE_HIDDEN | FILE_FLAG_DELETE_ON_CLOSE);
    if (file != kNoFile || errno != EEXIST) return file;
  }
}

void Close(File file) { CloseHandle(HandleOf(file)); }
void Delete(const std::string& path) { DeleteFileW(Widened(path).c_str()); }

// The file isn't sparse, since a sparse one can't reserve space. So only its end can be freed.
int TakeRoom(File file, Range bytes) {
  return bytes.end() > SizeOf(file) ? Truncate(file, bytes.end()) : 0;
}

void GiveRoomBack(File file, Range bytes) {
  size_t size = SizeOf(file);
  if (bytes.start < size && size <= bytes.end()) Truncate(file, bytes.start);
}

int Truncate(File file, size_t size) {
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = size;
  bool is_done = SetFileInformationByHandle(HandleOf(file), FileEndOfFileInfo, &end, sizeof end);
  return is_done ? 0 : Failure();
}

ptrdiff_t Transfer(File file, bool to_file, void* memory, Range bytes) {
  OVERLAPPED position{};
  position.Offset = DWORD(bytes.start);
  position.OffsetHigh = DWORD(bytes.start >> 32);
  DWORD moved;
  if (to_file ? WriteFile(HandleOf(file), memory, bytes.size, &moved, &position)
              : ReadFile(HandleOf(file), memory, bytes.size, &moved, &position)) {
    return moved;
  }
  Failure();
  return -1;
}

void* Map(File file, size_t size) {
  HANDLE section = CreateFileMappingW(HandleOf(file), nullptr, PAGE_READWRITE, 0, 0, nullptr);
  void* mapping = section ? MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, size) : nullptr;
  if (!mapping) Failure();
  if (section) CloseHandle(section);
  return mapping;
}

void Unmap(void* mapping, size_t) { UnmapViewOfFile(mapping); }

size_t FreeDiskBytes(File file) {
  std::wstring path(GetFinalPathNameByHandleW(HandleOf(file), nullptr, 0, 0), 0);
  GetFinalPathNameByHandleW(HandleOf(file), path.data(), path.size(), 0);
  std::wstring folder = path.substr(0, path.rfind(L'\\') + 1);
  ULARGE_INTEGER unused;
  return GetDiskFreeSpaceExW(folder.c_str(), &unused, nullptr, nullptr) ? unused.QuadPart : SIZE_MAX;
}

Allowance LongestFile() { return {}; }
bool IsInRam(File) { return false; }

uint64_t ProcessId() { return GetCurrentProcessId(); }
uint64_t ThreadId() { return GetCurrentThreadId(); }
void AtFork(void (*)(), void (*)(), void (*)()) {}

const char kCudaDriver[] = "nvcuda.dll";

// Not from the current folder, in which anyone may have left a file of that name.
void* LoadCudaDriver() {
  return LoadLibraryExA(kCudaDriver, nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

void* FindSymbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

Thrower SystemThrower() {
  HMODULE runtime = GetModuleHandleA("msvcp140.dll");
  if (!runtime) return nullptr;
  return reinterpret_cast<Thrower>(FindSymbol(runtime, "?_Xruntime_error@std@@YAXPEBD@Z"));
}

}  // namespace shoehorn::os

// All that the pool asks of an operating system. `os.cc` picks the files in `os/` that answer.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "range_index.h"

namespace shoehorn::os {

// What the process may still take of something.
struct Allowance {
  size_t bytes = SIZE_MAX;
  const char* ulimit = nullptr;  // the command that sets it, if there is one
};

size_t PageBytes();
size_t HostBytes();
// What the host could give without swapping, which includes its page cache, or 0 if it can't tell.
size_t UnusedHostBytes();
size_t ResidentBytes();
Allowance Committable();
bool HasAddressLimit();

// Reserves addresses without memory, or returns 0. `Release` takes them back whole.
size_t Reserve(size_t size);
void Release(Range addresses);
// Makes pages writable. From then on they count against `Committable`, even if they are untouched.
bool Commit(Range pages);
void Decommit(Range pages);
// Gives back the RAM of pages that stay committed.
void Discard(Range pages);

// Names are in UTF-8 on Windows. A function that returns an int returns 0 or an errno value, and
// the others set errno.
using File = intptr_t;
constexpr File kNoFile = -1;

File CreateNew(const std::string& path);
// The file is deleted when it is closed, or when the process ends.
File CreateTemporary(const std::string& folder);
void Close(File file);
void Delete(const std::string& path);
// Allocates disk space without raising a signal. The file grows if need be.
int TakeRoom(File file, Range bytes);
// Frees that disk space, as far as the file system can.
void GiveRoomBack(File file, Range bytes);
int Truncate(File file, size_t size);
// Returns how many bytes it moved, or -1.
ptrdiff_t Transfer(File file, bool to_file, void* memory, Range bytes);
// Writes to the mapping reach the file even if the process is killed. Null if it fails.
void* Map(File file, size_t size);
void Unmap(void* mapping, size_t size);
// SIZE_MAX if the file system has no size.
size_t FreeDiskBytes(File file);
Allowance LongestFile();
bool IsInRam(File file);

uint64_t ProcessId();
uint64_t ThreadId();
void AtFork(void (*before)(), void (*in_parent)(), void (*in_child)());

extern const char kCudaDriver[];
// Both return null if they find nothing.
void* LoadCudaDriver();
void* FindSymbol(void* library, const char* name);

// Throws a `std::runtime_error` that other libraries can catch. Our own would not do, since a wheel
// has a C++ runtime of its own. Null if the system's runtime isn't loaded.
using Thrower = void (*)(const char* text);
Thrower SystemThrower();

// Points one library's imports of `symbol` at `target`, and no other library's. The library stays
// loaded. Returns whether it imports the symbol, which it never does on a system without a hook.
bool Rebind(const char* library, const char* symbol, void* target);

// The return addresses that tell apart the callers of a library's wrapper around the allocator.
using CallSite = std::array<void*, 2>;

struct AlignedAllocator {
  void* (*allocate)(size_t size, size_t alignment, CallSite site);
  void (*free)(void* pointer);
};

// Rebinds a library's aligned allocation. `original` gets the C library's before any call comes.
bool ReplaceAllocator(const char* library, AlignedAllocator replacement,
                      AlignedAllocator* original);

}  // namespace shoehorn::os

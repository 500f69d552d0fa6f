// A stand-in for CUDA's driver, with two GPUs, so that the pool's use of it is tested without one.
//
// A stream does its work as late as CUDA allows: only when something waits for it. So a missing
// wait gives wrong bytes, and a page that is unmapped too soon gives a crash.
#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <set>

namespace {

// An integrated GPU shares the host's memory, and reports what the page cache holds as used.
const bool kIsIntegrated = getenv("FAKE_CUDA_IS_INTEGRATED");
const size_t kPage = size_t{2} << 20, kDeviceBytes = size_t{kIsIntegrated ? 1024u : 256u} << 20;
constexpr int kInvalid = 1, kOutOfMemory = 2, kNotReady = 600, kUnsupported = 801;

struct Stream {
  std::deque<std::function<void()>> work;
  size_t done = 0;
  bool destroyed = false;

  size_t queued() const { return done + work.size(); }
  void RunTo(size_t count) {
    for (; done < count; ++done, work.pop_front()) work.front()();
  }
};

struct Event {
  Stream* stream = nullptr;
  size_t count = 0;

  void Wait() const {
    if (stream) stream->RunTo(count);
  }
};

struct State {
  std::mutex mutex;
  std::list<Stream> streams{1};
  std::set<size_t> on_device, registered;
}& state = *new State;
thread_local int contexts = 0;

Stream& Live(Stream* stream) {
  if (size_t(stream) <= 2 && !contexts) abort();
  if (size_t(stream) <= 2) return state.streams.front();
  if (stream->destroyed) abort();
  return *stream;
}

size_t Unused() { return kDeviceBytes - kPage * state.on_device.size(); }

void* At(size_t address) { return reinterpret_cast<void*>(address); }

#ifdef _WIN32
size_t Reserve(size_t size) { return size_t(VirtualAlloc(0, size, MEM_RESERVE, PAGE_NOACCESS)); }
void Commit(size_t start, size_t size) { VirtualAlloc(At(start), size, MEM_COMMIT, PAGE_READWRITE); }
void Decommit(size_t start, size_t size) { VirtualFree(At(start), size, MEM_DECOMMIT); }
#else
size_t Reserve(size_t size) {
  void* mapping = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return mapping == MAP_FAILED ? 0 : size_t(mapping);
}
void Commit(size_t start, size_t size) { mprotect(At(start), size, PROT_READ | PROT_WRITE); }
void Decommit(size_t start, size_t size) {
  madvise(At(start), size, MADV_DONTNEED);
  mprotect(At(start), size, PROT_NONE);
}
#endif

bool SpansRegistrations(size_t address, size_t size) {
  auto next = state.registered.upper_bound(address);
  return next != state.registered.end() && *next < address + size;
}

}  // namespace

#define CALL(name, parameters, ...)     \
  extern "C" int name parameters {      \
    std::lock_guard lock(state.mutex);  \
    __VA_ARGS__;                        \
    return 0;                           \
  }

CALL(cuInit, (unsigned), )
CALL(cuGetErrorString, (int, const char** text), *text = "an error")
CALL(cuDeviceGetCount, (int* count), *count = 2)
CALL(cuDeviceGetAttribute, (int* value, int attribute, int),
     *value = attribute == 18 && kIsIntegrated)
CALL(cuDeviceTotalMem_v2, (size_t* bytes, int), *bytes = kDeviceBytes)
CALL(cuDevicePrimaryCtxRetain, (void** context, int), *context = &state)
CALL(cuCtxGetCurrent, (void** context), *context = contexts ? &state : nullptr)
CALL(cuCtxGetDevice, (int* ordinal), *ordinal = 0)
CALL(cuCtxPushCurrent_v2, (void*), ++contexts)
CALL(cuCtxPopCurrent_v2, (void**), --contexts)
CALL(cuMemGetInfo_v2, (size_t* free, size_t*), *free = Unused() / (kIsIntegrated ? 100 : 1))

CALL(cuMemGetAllocationGranularity, (size_t* page, const void*, int), *page = kPage)
CALL(cuMemAddressReserve, (size_t* start, size_t size, size_t, size_t, size_t),
     size_t mapping = Reserve(size + kPage);
     if (!mapping) return kOutOfMemory;
     *start = (mapping + kPage - 1) / kPage * kPage)
CALL(cuMemAddressFree, (size_t, size_t), )
CALL(cuMemCreate, (size_t* is_on_device, size_t size, const int* properties, size_t),
     *is_on_device = properties[2] == 1;
     if (!*is_on_device && getenv("FAKE_CUDA_PINS_BY_REGISTERING")) return kUnsupported;
     if (*is_on_device && size > Unused()) return kOutOfMemory)
CALL(cuMemRelease, (size_t), )
CALL(cuMemMap, (size_t start, size_t, size_t, size_t is_on_device, size_t),
     if (is_on_device && !state.on_device.insert(start).second) abort())
CALL(cuMemSetAccess, (size_t start, size_t size, const void*, size_t), Commit(start, size))
CALL(cuMemUnmap, (size_t start, size_t size), state.on_device.erase(start); Decommit(start, size))
CALL(cuMemHostRegister_v2, (size_t start, size_t, unsigned), state.registered.insert(start))
CALL(cuMemHostUnregister, (size_t start), state.registered.erase(start))

CALL(cuStreamCreate, (Stream** stream, unsigned), *stream = &state.streams.emplace_back())
CALL(cuStreamDestroy_v2, (Stream* stream), Live(stream).destroyed = true)
CALL(cuStreamGetId, (Stream* stream, size_t* id), *id = size_t(&Live(stream)))
CALL(cuStreamSynchronize, (Stream* stream), Live(stream).RunTo(Live(stream).queued()))
CALL(cuStreamWaitEvent, (Stream* stream, Event* event, unsigned),
     Live(stream).work.push_back([awaited = *event] { awaited.Wait(); }))
// Only a relaxed capture succeeds, as when a library sets itself up inside it.
CALL(cuStreamBeginCaptureToGraph, (Stream* stream, void*, void*, void*, size_t, int mode),
     Live(stream); if (mode != 2) return kUnsupported)
CALL(cuLaunchHostFunc, (Stream* stream, void*, void*), Live(stream).work.push_back([] {}))
CALL(cuMemcpyAsync, (size_t to, size_t from, size_t size, Stream* stream),
     if (SpansRegistrations(to, size) || SpansRegistrations(from, size)) return kInvalid;
     Live(stream).work.push_back([=] { memcpy(At(to), At(from), size); }))
CALL(cuMemsetD8Async, (size_t to, unsigned char value, size_t size, Stream* stream),
     Live(stream).work.push_back([=] { memset(At(to), value, size); }))

CALL(cuEventCreate, (Event** event, unsigned), *event = new Event)
CALL(cuEventDestroy_v2, (Event* event), delete event)
CALL(cuEventRecord, (Event* event, Stream* stream), *event = {&Live(stream), Live(stream).queued()})
CALL(cuEventSynchronize, (Event* event), event->Wait())
// A millisecond for each piece of work between the two.
CALL(cuEventElapsedTime, (float* milliseconds, Event* start, Event* end),
     *milliseconds = end->count - start->count)
CALL(cuEventQuery, (Event* event),
     if (event->stream && event->stream->done < event->count) return kNotReady)

#include "cuda_device.h"

#include <cerrno>

namespace shoehorn::cuda {
namespace {

// Never destroyed: libraries free blocks after the static destructors have run.
std::atomic<Device*> devices[Device::kMost];

Device* Refuse(int code, std::string text) {
  Fail(code, std::move(text));
  return nullptr;
}

}  // namespace

Device::Device(Handle context, std::unique_ptr<CudaBacking> on_device,
               std::unique_ptr<CudaBacking> on_host)
    : context_(context),
      on_device_(*on_device),
      on_host_(*on_host),
      memory(std::move(on_device)),
      pinned(std::move(on_host)) {
  memory.gpu = pinned.gpu = this;
  for (Handle* copy_stream : {&copy_streams_[0], &copy_streams_[1], &blocking_stream_}) {
    driver().StreamCreate(copy_stream, kNonBlocking);
  }
}

Device* Device::Find(int ordinal) {
  return 0 <= ordinal && ordinal < kMost ? devices[ordinal].load() : nullptr;
}

Device* Device::Owner(size_t address) {
  for (Device* device : devices) {
    if (device && device->memory.Owns(address)) return device;
  }
  return nullptr;
}

Device* Device::Open(int ordinal) {
  if (Device* device = Find(ordinal)) return device;
  static const uint64_t first_user = os::ProcessId();
  if (os::ProcessId() != first_user) {
    return Refuse(EPERM, "CUDA can't be used after a fork. Start this process by spawning it.");
  }
  static std::mutex opening;
  std::lock_guard lock(opening);
  if (Device* device = Find(ordinal)) return device;

  int count = 0;
  Result result = driver().Init(0);
  if (!result) result = driver().DeviceGetCount(&count);
  if (result) {
    return Refuse(ENODEV, "CUDA can't start: " + Describe(result) +
                              ".\nThe device and pinned tiers need an NVIDIA GPU, with a driver "
                              "for CUDA 12 or later.");
  }
  if (ordinal < 0 || ordinal >= std::min(count, kMost)) {
    return Refuse(ENODEV, "There is no GPU " + std::to_string(ordinal) + ": CUDA sees " +
                              std::to_string(count) + ", numbered from 0.");
  }
  Handle context;
  if ((result = driver().DevicePrimaryCtxRetain(&context, ordinal))) {
    return Refuse(ENODEV, "GPU " + std::to_string(ordinal) + " can't be used: " + Describe(result));
  }
  InContext in(context);
  auto on_device = CudaBacking::OnDevice(context, ordinal);
  auto on_host = CudaBacking::Pinned(context, ordinal);
  if (!on_device || !on_host) {
    return Refuse(ENOMEM, "The pool can't reserve its addresses for GPU " +
                              std::to_string(ordinal) +
                              ". It needs CUDA's virtual memory calls, and no `ulimit -v`.");
  }
  return devices[ordinal] = new Device(context, std::move(on_device), std::move(on_host));
}

Result Device::Copy(size_t to, size_t from, size_t size, Handle stream) {
  InContext in(context_);
  Result result = kSuccess;
  for (size_t done = 0, part; !result && done < size; done += part) {
    part = std::min(
        {size - done, on_host_.MostCopiedAt(to + done), on_host_.MostCopiedAt(from + done)});
    result = driver().MemcpyAsync(to + done, from + done, part, stream);
  }
  return result;
}

Result Device::CopyNow(size_t to, size_t from, size_t size) {
  Result started = Copy(to, from, size, blocking_stream_), ended = Synchronize(blocking_stream_);
  return started ? started : ended;
}

Result Device::Order(Handle earlier, Handle later) {
  InContext in(context_);
  Handle event;
  if (Result result = driver().EventCreate(&event, kUntimed)) return result;
  Result result = driver().EventRecord(event, earlier);
  if (!result) result = driver().StreamWaitEvent(later, event, 0);
  driver().EventDestroy(event);
  return result;
}

Result Device::Synchronize(Handle stream) {
  InContext in(context_);
  return driver().StreamSynchronize(stream);
}

void Device::SetLasts(Handle stream, bool lasts) {
  on_device_.order.SetLasts(stream, lasts);
  on_host_.order.SetLasts(stream, lasts);
}

Result Device::StartCopy(Handle stream, bool to_host, size_t device_address, Strided on_host,
                         Handle* ticket) {
  InContext in(context_);
  Handle copy_stream = copy_streams_[to_host];
  if (Result result = driver().EventCreate(ticket, kUntimed)) return result;
  Result result = driver().EventRecord(*ticket, stream);
  if (!result) result = driver().StreamWaitEvent(copy_stream, *ticket, 0);
  for (size_t run = 0; !result && run < on_host.count; ++run) {
    size_t host = on_host.address + run * on_host.stride;
    size_t device = device_address + run * on_host.size;
    result = Copy(to_host ? host : device, to_host ? device : host, on_host.size, copy_stream);
  }
  if (!result) result = driver().EventRecord(*ticket, copy_stream);
  if (result) {
    driver().StreamSynchronize(copy_stream);
    driver().EventDestroy(*ticket);
  }
  return result;
}

Result Device::Fence(Handle stream, Handle ticket, uint64_t row) {
  InContext in(context_);
  Result result = waits_.Wait(stream, ticket, row);
  driver().EventDestroy(ticket);
  return result;
}

void Device::FinishWaits() {
  InContext in(context_);
  waits_.Finish();
}

Result Device::Synchronize() {
  Result result = Synchronize(compute);
  for (Handle copy_stream : copy_streams_) {
    if (!result) result = Synchronize(copy_stream);
  }
  return result;
}

}  // namespace shoehorn::cuda

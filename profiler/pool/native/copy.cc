// The copies of `shoehorn.h`.
#include <cerrno>
#include <cstring>

#include "cuda_device.h"
#include "refusal.h"

using namespace shoehorn;

namespace {

constexpr size_t kStagingBytes = size_t{8} << 20;

struct End {
  Tier* tier;
  size_t address;
  std::vector<Stream> streams;

  cuda::Device* gpu() const { return tier ? tier->gpu : nullptr; }
  const FileBacking* file() const { return tier ? tier->file : nullptr; }
  bool is_on_device() const { return gpu() && tier == &gpu()->memory; }
};

int Locate(shoehorn_place place, size_t size, End* end) {
  *end = {place.tier, place.block + place.offset, {}};
  if (!place.tier) return 0;
  if (place.tier->IsParents()) return FailInChild(*place.tier);
  size_t block_size;
  if (!place.tier->Find(place.block, &block_size, &end->streams)) {
    return FailForAddress(*place.tier, place.block);
  }
  if (place.offset <= block_size && size <= block_size - place.offset) return 0;
  return Fail(EINVAL, "A copy of " + std::to_string(size) + " bytes at offset " +
                          std::to_string(place.offset) + " runs past the block at " +
                          FormatAddress(place.block) + ", which has " +
                          std::to_string(block_size) + ".");
}

int Locate(shoehorn_place to, shoehorn_place from, size_t size, End (&ends)[2]) {
  if (int error = Locate(to, size, &ends[0])) return error;
  if (int error = Locate(from, size, &ends[1])) return error;
  bool overlaps = (to.tier == from.tier || (!ends[0].file() && !ends[1].file())) &&
                  Intersection({ends[0].address, size}, {ends[1].address, size}).size;
  return overlaps ? Fail(EINVAL, "The two ends of a copy overlap.") : 0;
}

int Check(cuda::Result result) {
  return result ? Fail(EIO, "A copy failed in CUDA: " + cuda::Describe(result) + ".") : 0;
}

int Move(const End& to, const End& from, size_t size);

// Copies through the host, for ends that may not reach each other: files, and different GPUs.
int Stage(const End& to, const End& from, size_t size) {
  std::unique_ptr<char[]> staging(new char[std::min(size, kStagingBytes)]);
  End between{nullptr, size_t(staging.get()), {}};
  for (size_t done = 0; done < size; done += kStagingBytes) {
    size_t part = std::min(size - done, kStagingBytes);
    if (int error = Move(between, {from.tier, from.address + done, {}}, part)) return error;
    if (int error = Move({to.tier, to.address + done, {}}, between, part)) return error;
  }
  return 0;
}

int Move(const End& to, const End& from, size_t size) {
  if (to.file() || from.file()) {
    const End &disk = to.file() ? to : from, &other = to.file() ? from : to;
    if (other.file() || other.is_on_device()) return Stage(to, from, size);
    return MoveInFile(*disk.tier, &disk == &to, other.address, disk.address, size);
  }
  if (to.is_on_device() || from.is_on_device()) {
    const End &device = to.is_on_device() ? to : from, &other = to.is_on_device() ? from : to;
    if (other.gpu() && other.gpu() != device.gpu()) return Stage(to, from, size);
    return Check(device.gpu()->CopyNow(to.address, from.address, size));
  }
  memcpy(reinterpret_cast<void*>(to.address), reinterpret_cast<void*>(from.address), size);
  return 0;
}

}  // namespace

int shoehorn::MoveInFile(const Tier& tier, bool to_file, size_t host_address, size_t offset,
                         size_t size) {
  if (tier.IsParents()) return FailInChild(tier);
  int error = tier.file->Move(to_file, host_address, offset, size);
  return error ? Fail(error, "A copy failed in " + tier.name() + ": " + strerror(error) + ".") : 0;
}

int shoehorn_copy(shoehorn_place to, shoehorn_place from, size_t size) {
  End ends[2];
  if (int error = Locate(to, from, size, ends)) return error;
  for (const End& end : ends) {
    for (Stream stream : end.streams) {
      if (int error = end.gpu() ? Check(end.gpu()->Synchronize(stream)) : 0) return error;
    }
  }
  return size ? Move(ends[0], ends[1], size) : 0;
}

int shoehorn_copy_async(shoehorn_place to, shoehorn_place from, size_t size, void* stream) {
  End ends[2];
  if (int error = Locate(to, from, size, ends)) return error;
  cuda::Device* gpu = ends[0].gpu();
  if (!gpu || gpu != ends[1].gpu()) {
    return Fail(EINVAL,
                "A copy can go on a stream only between the device and pinned tiers of one "
                "GPU. Copy without a stream.");
  }
  for (const End& end : ends) {
    for (Stream earlier : end.streams) {
      if (int error = earlier == stream ? 0 : Check(gpu->Order(earlier, stream))) return error;
    }
  }
  for (shoehorn_place place : {to, from}) place.tier->UseOn(place.block, stream);
  return Check(gpu->Copy(ends[0].address, ends[1].address, size, stream));
}

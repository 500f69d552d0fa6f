// What a recording is made of. `docs/reference/runs.md` says what the fields of each kind hold.
#pragma once

#include <cstdint>

namespace shoehorn {

// As `Kind` in `_report/format.py`.
enum class Kind : uint32_t {
  kUnwritten,
  kSegment,
  kTier,
  kAllocate,
  kCarry,
  kFree,
  kRefuse,
  kCall,
  kArgument,
  kWait,
  kLimit,
  kReserved,
  kInUse,
  kScratch,
};

struct Event {
  uint64_t time = 0, block = 0, address = 0, size = 0;
  uint32_t site = 0, call = 0, tier = 0;
  Kind kind = Kind::kUnwritten;
};

}  // namespace shoehorn

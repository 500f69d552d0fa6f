// A tape: the events of one recording, as numbered segment files in a folder.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "event.h"
#include "os.h"

namespace shoehorn {

// Each segment starts with all that is live, so it can be read without the ones before it. It is a
// shared mapping, which the system writes out even if the process is killed.
class Tape {
 public:
  // Past this many, a segment is deleted for each new one.
  static constexpr size_t kMostSegments = 16;

  Tape(std::string folder, size_t segment_events);
  ~Tape();

  bool IsFull() const { return !error_ && used_ == capacity_; }
  void StartSegment(uint64_t time, const std::vector<Event>& live);
  void Write(const Event& event);
  // The segment in which a kind of memory peaks is never deleted.
  void NoteLive(uint32_t memory, size_t bytes);
  // The errno value that stopped it, such as that of a full disk.
  int error() const { return error_; }

 private:
  struct Peak {
    size_t bytes = 0, segment = 0;
  };

  std::string PathOf(size_t segment) const;
  void EndSegment();
  void DeleteOne();

  const std::string folder_;
  const size_t segment_events_;
  std::set<size_t> segments_;
  std::map<uint32_t, Peak> peaks_;
  Event* events_ = nullptr;
  size_t used_ = 0, capacity_ = 0;
  os::File file_ = os::kNoFile;
  int error_ = 0;
};

}  // namespace shoehorn

#include "fork.h"

#include <set>

#include "os.h"

namespace shoehorn {
namespace {

std::mutex listing;
std::once_flag once;
// Never destroyed: a process may fork after the static destructors have run.
std::set<ForkSafeMutex*>* mutexes;

void LockAll() {
  listing.lock();
  for (ForkSafeMutex* mutex : *mutexes) mutex->lock();
}

void UnlockAll() {
  for (ForkSafeMutex* mutex : *mutexes) mutex->unlock();
  listing.unlock();
}

}  // namespace

ForkSafeMutex::ForkSafeMutex(std::function<void()> in_child) : in_child_(std::move(in_child)) {
  std::call_once(once, [] {
    mutexes = new std::set<ForkSafeMutex*>;
    os::AtFork(LockAll, UnlockAll, [] {
      for (ForkSafeMutex* mutex : *mutexes) mutex->in_child_();
      UnlockAll();
    });
  });
  std::lock_guard lock(listing);
  mutexes->insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  std::lock_guard lock(listing);
  mutexes->erase(this);
}

}  // namespace shoehorn

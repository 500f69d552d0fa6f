#include "fork.h"

#include <pthread.h>

#include <set>

namespace shoehorn {
namespace {

std::mutex listing;
pthread_once_t once = PTHREAD_ONCE_INIT;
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
  pthread_once(&once, [] {
    mutexes = new std::set<ForkSafeMutex*>;
    pthread_atfork(LockAll, UnlockAll, [] {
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

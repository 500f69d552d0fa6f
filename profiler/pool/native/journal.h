// Records what every arena does, and during which call of Python's, for as long as a tape is open.
#pragma once

#include <cstddef>
#include <string>

#include "event.h"

namespace shoehorn {

class Arena;
class Tape;

namespace journal {

// Add gives the arena its number. Neither may be called under an arena's lock.
void Add(Arena& arena);
void Remove(Arena& arena);

// Returns null, and sets errno, if the first segment can't be made.
Tape* Open(std::string folder, size_t segment_events);
// Returns the errno value that cut the tape short, or 0.
int Close(Tape* tape);

// A site is Python's number for a place in a program. A thread's blocks get that of the latest call
// that it has entered. XLA's own threads enter none, and take the latest of any thread.
uint32_t Enter(uint32_t site);
// Ends a call. Its blocks get this site, since only now is it certain which executable ran. Returns
// whether it was refused a block.
bool Leave(uint32_t call, uint32_t site);
// The time, the site and the call of something that happens now on this thread.
Event Now(Kind kind);

// Fills in all but the kind, the tier, the address and the size.
void Note(Event event);
// A live block was an argument of the site's executable. Later ones rename it until one is final.
void NoteArgument(uint32_t tier, size_t address, uint32_t site, size_t argument, bool is_final);
// Waits for copies are timed only while this is set, since timing them is slow on a GPU.
void SetTimesWaits(bool times_waits);
bool TimesWaits();
// Records a wait that began at an event from Now.
void NoteWait(Event wait, uint64_t nanoseconds);
// Asks the system how much of each kind of memory is in use.
void Sample();

}  // namespace journal
}  // namespace shoehorn

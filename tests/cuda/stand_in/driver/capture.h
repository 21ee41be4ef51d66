// The rules of stream capture. A refusal invalidates the captures that it concerns. Graphs cannot be
// launched, so captured work is dropped.
#pragma once

#include "stream.h"

namespace stand_in {

bool is_capturing(const Stream& stream);
void invalidate_capture(const Stream& stream);

// Whether work for this stream goes into a graph. Refuses if a capture forbids the work.
bool captures_work(const Stream& stream);

// For calls that conflict with a capture there, whatever the thread's mode.
void refuse_if_capturing(const Stream& stream);
void refuse_if_capturing(const Context& context);

// For "potentially unsafe" calls, which the thread's mode may forbid. cuda.h has no list of those, so they
// are taken to be all that allocate, free, map, wait or poll.
void refuse_if_unsafe();

}  // namespace stand_in

// What launchers say about a process, and how much of that holds for the group that its program forms.
#pragma once

#include <string>

#include <tensorcall/options.h>

namespace tensorcall::agents {

// Sets the rank, the world size and the hints from the innermost launcher's variables. Throws UsageError.
void read_launcher(Options& options);

// Fills in what the program has left open. Throws UsageError.
void apply_hints(Options& options);

// Whether the launcher rules out members on other machines.
bool is_launched_on_one_machine(const Options& options);

// A sentence to append to an error about a rank or a world size that is missing or taken. It may be empty.
std::string advice_on_launcher(const Options& options);

// The launcher's number for this process among those of its machine, or 0 if it gives none.
int rank_on_this_machine();

}  // namespace tensorcall::agents

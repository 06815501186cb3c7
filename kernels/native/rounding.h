// Rounding weights on one thread, for the products that do so as they go.
#pragma once

#include "instruction_set.h"

namespace k3 {

// Writes rows [begin, end) of w, rounded, to y. `y` has room for kGroup floats more.
void SimulateRows(const InstructionSet& isa, const Matrix& w, Grid grid, int64_t begin, int64_t end, float* y);

}  // namespace k3

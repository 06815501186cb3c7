// Rounding weights: dividing a matrix's rows among the threads. A row stays in the L1 cache from step to step.
#include "rounding.h"

#include "threads.h"

namespace k3 {

void SimulateRows(const InstructionSet& isa, const Matrix& w, Grid grid, int64_t begin, int64_t end, float* y) {
  for (int64_t row = begin; row < end; ++row, y += w.columns) {
    isa.rounding.decode(w, row, y);
    const Denormals kept(Denormals::kKept);
    isa.rounding.round(grid, y, w.columns);
  }
}

void Simulate(const InstructionSet& isa, const Matrix& w, Grid grid, float* y) {
  PreferHugePages(y, w.rows * w.columns * sizeof(float));
  ParallelFor(w.rows, w.columns, [&](int64_t row) {
    float* values = ThreadScratch(w.columns + kGroup);
    SimulateRows(isa, w, grid, row, row + 1, values);
    std::copy_n(values, w.columns, y + row * w.columns);
  });
}

void Quantize(const InstructionSet& isa, const Matrix& w, Format format, uint8_t* codes, uint8_t* scales) {
  const Matrix one_row = {format, nullptr, nullptr, 1, w.columns};
  const int64_t code_bytes = CodeBytes(one_row), scale_bytes = ScaleBytes(one_row);
  PreferHugePages(codes, w.rows * code_bytes);
  ParallelFor(w.rows, w.columns, [&](int64_t row) {
    float* values = ThreadScratch(w.columns + kGroup);
    isa.rounding.decode(w, row, values);
    const Denormals kept(Denormals::kKept);
    isa.rounding.encode(format, values, w.columns, codes + row * code_bytes, scales + row * scale_bytes);
  });
}

}  // namespace k3

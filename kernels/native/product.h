// y = x Wᵀ for float32 activations and packed weights: what every instruction set provides.
//
// The summation order is the same for any number of rows or threads, and on every instruction set.
// An output has 16 partial sums. Columns are taken in groups of 32, a group in two steps of 16, and
// each step adds one column to each partial sum by a fused multiply-add. The sums are then folded in
// halves: 16 to 8, 4, 2, 1.
#pragma once

#include <cstdint>

namespace k3 {

constexpr int kLanes = 16;
constexpr int kGroup = 32;
constexpr int kBandRows = 32;        // weight rows whose partial sums are kept between blocks of columns
constexpr int kMostBatchRows = 132;  // activation rows likewise
constexpr int64_t kScratchFloats = int64_t{kBandRows} * kMostBatchRows * kLanes;

// Numbered as in cpu.py.
enum Format : int32_t { kF32 = 0, kBF16 = 1, kInt8 = 2, kMXFP4 = 3 };

// A row-major [rows, columns] matrix. Neither pointer need be aligned.
struct Matrix {
  Format format;
  const uint8_t* codes;
  const uint8_t* scales;  // int8: a float32 for each row; MXFP4: a byte for each group
  int64_t rows, columns;
};

// Activations in the order in which the kernels consume them: [tile][step][row of the tile][lane].
struct Activations {
  const float* values;
  int64_t rows;
};

struct InstructionSet {
  const char* name;
  int tile_height;
  // Writes columns [begin, end) of y, which is [x.rows, w.rows]. `scratch` holds kScratchFloats.
  void (*multiply)(const Matrix& w, const Activations& x, int64_t begin, int64_t end, float* y, float* scratch);
  // Reads `count` floats as fast as memory delivers them.
  float (*sum_squares)(const float* values, int64_t count);
};

// Runs task(context, 0 .. count - 1), in any order and on any threads, and returns when all are done.
struct Executor {
  virtual void Run(int64_t count, void (*task)(const void*, int64_t), const void* context) const = 0;
};

// The index-th instruction set that this CPU has, best first; null past the last.
const InstructionSet* Supported(int index);

int64_t CodeBytes(const Matrix& w);
int64_t ScaleBytes(const Matrix& w);

// x is [rows, w.columns] and y [rows, w.rows]. Trailing rows of zeros, which pad a tile, cost nothing.
void Multiply(const InstructionSet& isa, const Executor& executor, const Matrix& w, const float* x, int64_t rows,
              float* y);
float SumSquares(const InstructionSet& isa, const Executor& executor, const float* values, int64_t count);

// The value of an MXFP4 code under a scale byte.
float DecodeMXFP4(int code, int scale);

}  // namespace k3

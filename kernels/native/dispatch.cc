// What the instruction sets share: choosing one, laying out the activations, and dividing the work.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "product.h"

namespace k3 {

const InstructionSet& Avx512();
const InstructionSet& Avx2();
const InstructionSet& Neon();

namespace {

// Multiply-adds in a task: enough to pay for waking a thread, few enough that threads finish together.
constexpr int64_t kTaskWork = 1 << 19;

struct Free {
  void operator()(float* p) const { operator delete[](p, std::align_val_t{64}); }
};
using Floats = std::unique_ptr<float[], Free>;

Floats Allocate(int64_t count) {
  return Floats(static_cast<float*>(operator new[](count * sizeof(float), std::align_val_t{64})));
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Task>
void ParallelFor(const Executor& executor, int64_t count, const Task& task) {
  executor.Run(count, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

bool IsZero(const float* row, int64_t count) {
  uint32_t any = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, row + i, sizeof bits);
    any |= bits;
  }
  return any << 1 == 0;
}

// BF16 and MXFP4 unpack most cheaply into a group's even columns and then its odd ones.
void PackGroup(Format format, const float* __restrict group, float* __restrict first, float* __restrict second) {
  if (format == kBF16 || format == kMXFP4) {
    for (int lane = 0; lane < kLanes; ++lane) first[lane] = group[2 * lane], second[lane] = group[2 * lane + 1];
  } else {
    for (int lane = 0; lane < kLanes; ++lane) first[lane] = group[lane], second[lane] = group[kLanes + lane];
  }
}

Floats Pack(const Matrix& w, const float* x, int64_t rows, int64_t tile_height) {
  const int64_t padded = CeilDiv(w.columns, kGroup) * kGroup;
  Floats packed = Allocate(rows * padded);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t top = row - row % tile_height, step = std::min(tile_height, rows - top) * kLanes;
    const float* source = x + row * w.columns;
    float* target = packed.get() + top * padded + (row - top) * kLanes;
    int64_t left = w.columns;
    for (; left >= kGroup; left -= kGroup, source += kGroup, target += 2 * step) {
      PackGroup(w.format, source, target, target + step);
    }
    if (left) {
      float tail[kGroup] = {};
      std::copy_n(source, left, tail);
      PackGroup(w.format, tail, target, target + step);
    }
  }
  return packed;
}

}  // namespace

const InstructionSet* Supported(int index) {
  static const std::vector<const InstructionSet*> supported = [] {
    std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) sets.push_back(&Avx512());
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&Avx2());
#elif defined(__aarch64__)
    sets.push_back(&Neon());
#endif
    return sets;
  }();
  return index >= 0 && index < static_cast<int>(supported.size()) ? supported[index] : nullptr;
}

int64_t CodeBytes(const Matrix& w) {
  constexpr int kBits[] = {32, 16, 8, 4};
  return w.rows * w.columns * kBits[w.format] / 8;
}

int64_t ScaleBytes(const Matrix& w) {
  return w.format == kInt8 ? w.rows * 4 : w.format == kMXFP4 ? w.rows * (w.columns / kGroup) : 0;
}

float DecodeMXFP4(int code, int scale) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (scale == 255) return NAN;
  return std::ldexp(code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7], scale - 127);
}

void Multiply(const InstructionSet& isa, const Executor& executor, const Matrix& w, const float* x, int64_t rows,
              float* y) {
  int64_t live = rows;
  while (live > 0 && IsZero(x + (live - 1) * w.columns, w.columns)) --live;
  std::fill(y + live * w.rows, y + rows * w.rows, 0.0f);
  if (live == 0) return;

  const Floats packed = Pack(w, x, live, isa.tile_height);
  const int64_t task_rows = CeilDiv(kTaskWork, live * w.columns * kBandRows) * kBandRows;
  ParallelFor(executor, CeilDiv(w.rows, task_rows), [&](int64_t task) {
    thread_local const Floats scratch = Allocate(kScratchFloats);
    const int64_t begin = task * task_rows;
    isa.multiply(w, {packed.get(), live}, begin, std::min(begin + task_rows, w.rows), y, scratch.get());
  });
}

float SumSquares(const InstructionSet& isa, const Executor& executor, const float* values, int64_t count) {
  std::vector<float> sums(CeilDiv(count, kTaskWork));
  ParallelFor(executor, sums.size(), [&](int64_t task) {
    sums[task] = isa.sum_squares(values + task * kTaskWork, std::min(kTaskWork, count - task * kTaskWork));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0f);
}

}  // namespace k3

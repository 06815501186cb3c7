// Reading a matrix and its activations a group at a time, for an instruction set `V` that supplies:
//
//   Vec, kWidth                  a register and its number of 32-bit lanes
//   kSteps                       2 if a lane holds a float, or 1 if it holds a pair of bf16
//   Decode<F>(codes, scale, w)   a group of 32 weights as w[step][part], with 16 / kWidth parts
#pragma once

#include "instruction_set.h"

namespace k3 {
namespace {

template <class V, Format F>
struct Decoder {
  static constexpr int kParts = kLanes / V::kWidth, kGroupBytes = GroupBytes(F);
  using Group = typename V::Vec[V::kSteps][kParts];

  const Matrix& w;
  const int64_t row_bytes = w.columns * kGroupBytes / kGroup;
  const int64_t whole_groups = w.columns / kGroup;
  const int64_t groups = CeilDiv(w.columns, kGroup);

  struct Row {
    const uint8_t *codes, *scales;
  };

  // Rows past the last repeat it, so that the loops need no edge case; their results are not stored.
  K3_INLINE Row RowAt(int64_t row) const {
    row = Min(row, w.rows - 1);
    return {w.codes + row * row_bytes, F == kMXFP4 ? w.scales + row * groups : nullptr};
  }

  K3_INLINE void DecodeWhole(Row row, int64_t group, Group& out) const {
    V::template Decode<F>(row.codes + group * kGroupBytes, F == kMXFP4 ? row.scales[group] : 0, out);
  }

  K3_INLINE void Decode(Row row, int64_t group, Group& out) const {
    if (F == kMXFP4 || group < whole_groups) return DecodeWhole(row, group, out);
    uint8_t padded[kGroupBytes] = {};
    __builtin_memcpy(padded, row.codes + group * kGroupBytes, row_bytes - group * kGroupBytes);
    V::template Decode<F>(padded, 0, out);
  }

  K3_INLINE float RowScale(int64_t row) const {
    float scale = 1;
    if (F == kInt8) __builtin_memcpy(&scale, w.scales + row * sizeof scale, sizeof scale);
    return scale;
  }
};

// A group of a row of activations, in the order in which the weights of that format are decoded.
K3_INLINE void ReadGroup(Format format, const float* row, int64_t group, int64_t columns, float* __restrict first,
                         float* __restrict second) {
  float padded[kGroup];
  const float* values = row + group * kGroup;
  if (const int64_t left = columns - group * kGroup; left < kGroup) {
    for (int i = 0; i < kGroup; ++i) padded[i] = i < left ? values[i] : 0;
    values = padded;
  }
  if (IsInterleaved(format)) {
    for (int lane = 0; lane < kLanes; ++lane) first[lane] = values[2 * lane], second[lane] = values[2 * lane + 1];
  } else {
    for (int lane = 0; lane < kLanes; ++lane) first[lane] = values[lane], second[lane] = values[kLanes + lane];
  }
}

// Runs Kernel<V, w.format>.
template <template <class, Format> class Kernel, class V, class... Arguments>
void ForFormat(const Matrix& w, Arguments... arguments) {
  switch (w.format) {
    case kF32:
      if constexpr (V::kSteps == 2) Kernel<V, kF32>{{w}}.Run(arguments...);
      return;
    case kBF16: return Kernel<V, kBF16>{{w}}.Run(arguments...);
    case kInt8: return Kernel<V, kInt8>{{w}}.Run(arguments...);
    case kMXFP4: return Kernel<V, kMXFP4>{{w}}.Run(arguments...);
  }
}

}  // namespace
}  // namespace k3

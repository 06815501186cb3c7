// Rounding a row of weights, to the bits of quantize.py and simulated.py. The compiler vectorises the plain loops.
#pragma once

#include "decoding.h"

namespace k3 {
namespace {

constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
constexpr float kFP8Most = 448;

template <class V, Format F>
struct RowDecoder : Decoder<V, F> {
  void Run(int64_t row, float* __restrict values) const {
    const auto own = this->RowAt(row);
    const auto scale = V::Broadcast(this->RowScale(row));
    for (int64_t group = 0; group < this->groups; ++group, values += kGroup) {
      typename Decoder<V, F>::Group decoded;
      __builtin_prefetch(own.codes + group * this->kGroupBytes + 1024);
      this->Decode(own, group, decoded);
      float halves[2][kLanes];
      K3_UNROLL for (int half = 0; half < 2; ++half) K3_UNROLL for (int p = 0; p < this->kParts; ++p) {
        V::Store(halves[half] + p * V::kWidth, F == kInt8 ? decoded[half][p] * scale : decoded[half][p]);
      }
      if (IsInterleaved(F)) {
        _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) {
          values[2 * i] = halves[0][i];
          values[2 * i + 1] = halves[1][i];
        }
      } else {
        __builtin_memcpy(values, halves, sizeof halves);
      }
      // Only the least scales give denormal numbers, which XLA decodes as zeros.
      if (F == kMXFP4 && own.scales[group] < 2) {
        for (int i = 0; i < kGroup; ++i) values[i] *= (BitCast<int32_t>(values[i]) & kInfinity) != 0;
      }
    }
  }
};

// Magnitudes are in the order of their bits, with NaN last. GCC does not vectorise a loop that it has unrolled.
K3_INLINE float Largest(const float* values, int64_t count) {
  int32_t largest = 0;
  _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; ++i) {
    const int32_t magnitude = BitCast<int32_t>(values[i]) & kMagnitude;
    largest = magnitude > largest ? magnitude : largest;
  }
  return BitCast<float>(largest);
}

K3_INLINE float ScaleFor(float largest, float most) {
  const float scale = largest / most;
  return scale == 0 ? 1 : scale;
}

// A sum with 2^23 steps has no bits for less than a step, and ties go to the even one.
K3_INLINE float NearestMultiple(float x, float step) {
  const float rounder = step * (1 << 23);
  return __builtin_copysignf(__builtin_fabsf(x) + rounder - rounder, x);
}

K3_INLINE float NearestInteger(float x) { return NearestMultiple(x, 1); }

K3_INLINE float NearestFP8(float x) {
  const float power = BitCast<float>(BitCast<int32_t>(x) & kInfinity);
  const float nearest = NearestMultiple(x, (power > 0x1p-6f ? power : 0x1p-6f) / 8);
  return __builtin_fabsf(nearest) > kFP8Most ? __builtin_nanf("") : nearest;
}

// Each step is taken for many groups before the next, so that no group waits for its own sums and divisions.
template <float kNearest(float)>
K3_INLINE void RoundGroups(float* values, int64_t groups, int64_t size, float most) {
  constexpr int kRun = 32;
  for (int64_t first = 0; first < groups; first += kRun, values += kRun * size) {
    const int count = Min(kRun, groups - first);
    float scales[kRun];
    for (int g = 0; g < count; ++g) scales[g] = Largest(values + g * size, size);
    for (int g = 0; g < count; ++g) scales[g] = ScaleFor(scales[g], most);
    for (int g = 0; g < count; ++g) {
      float* own = values + g * size;
      const float scale = scales[g];
      for (int64_t i = 0; i < size; ++i) own[i] = kNearest(own[i] / scale) * scale;
    }
  }
}

template <float kNearest(float)>
void RoundScaled(Grid grid, float* values, int64_t columns) {
  const int64_t size = grid.group ? grid.group : columns, groups = columns / size;
  if (size == kGroup) RoundGroups<kNearest>(values, groups, kGroup, grid.most);  // the usual size, as a constant
  else RoundGroups<kNearest>(values, groups, size, grid.most);
  if (columns % size) RoundGroups<kNearest>(values + groups * size, 1, columns % size, grid.most);
}

// The last of them is set if any bit was cut off.
K3_INLINE int32_t UpperBits(float x) { return BitCast<uint32_t>(x) >> 16 | (BitCast<uint32_t>(x) << 16 != 0); }

// Writes a group's codes, and returns its scale. `quantize_mxfp4` has the reasons.
K3_INLINE int32_t MXFP4Codes(const float* __restrict values, int32_t* __restrict codes) {
  constexpr int32_t kLeastScale = 25, kTopScale = 253, kNaNScale = 255, kRaised = (kTopScale - 127) * 128;
  constexpr float kMidpoints[] = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5};
  const int32_t largest = UpperBits(Largest(values, kGroup)), exponent = (largest + 0x20) >> 7;
  const int32_t scale = exponent - 2 > kLeastScale ? exponent - 2 : kLeastScale;
  for (int i = 0; i < kGroup; ++i) {
    const int32_t bits = UpperBits(values[i]) + (kTopScale - scale) * 128;
    int32_t code = bits >> 12 & 8;
    K3_UNROLL for (const float midpoint : kMidpoints) code += (bits & 0x7fff) > UpperBits(midpoint) + kRaised;
    codes[i] = code;
  }
  return largest >= kInfinity >> 16 ? kNaNScale : scale;
}

void RoundToMXFP4(float* values, int64_t columns) {
  for (int64_t first = 0; first < columns; first += kGroup) {
    int32_t codes[kGroup];
    const float half_power = BitCast<float>((MXFP4Codes(values + first, codes) - 1) << 23);
    for (int i = 0; i < kGroup; ++i) {
      const int32_t step = codes[i] & 7, doubled = step <= 4 ? step : step == 7 ? 12 : 2 * step - 4;
      values[first + i] = doubled * (codes[i] & 8 ? -half_power : half_power);
    }
  }
}

void RoundRow(Grid grid, float* values, int64_t columns) {
  if (grid.codes == Grid::kIntegers) RoundScaled<NearestInteger>(grid, values, columns);
  if (grid.codes == Grid::kE4M3) RoundScaled<NearestFP8>(grid, values, columns);
  if (grid.codes == Grid::kE2M1) RoundToMXFP4(values, columns);
}

void EncodeRow(Format format, const float* __restrict values, int64_t columns, uint8_t* __restrict codes,
               uint8_t* __restrict scales) {
  if (format == kInt8) {
    const float scale = ScaleFor(Largest(values, columns), 127);
    __builtin_memcpy(scales, &scale, sizeof scale);
    for (int64_t i = 0; i < columns; ++i) {
      const float code = NearestInteger(values[i] / scale);
      codes[i] = static_cast<int32_t>(code != code ? 0 : code > 127 ? 127 : code < -127 ? -127 : code);
    }
    return;
  }
  for (int64_t group = 0; group < columns / kGroup; ++group) {
    int32_t own[kGroup];
    scales[group] = MXFP4Codes(values + group * kGroup, own);
    for (int i = 0; i < kLanes; ++i) codes[group * kLanes + i] = own[2 * i] | own[2 * i + 1] << 4;
  }
}

template <class V>
InstructionSet WithRounding(InstructionSet set) {
  set.rounding = {ForFormat<RowDecoder, V>, RoundRow, EncodeRow};
  return set;
}

}  // namespace
}  // namespace k3

// Reading activations, which may be bf16, for the kernels that compute in float32.
#pragma once

#include "instruction_set.h"

namespace k3 {
namespace {

constexpr int64_t kKeyBlock = 64;  // keys that are widened and multiplied at a time

// `count` values from `first` as floats: where they lie, or widened into `scratch`.
inline const float* Read(Values values, int64_t first, int64_t count, float* __restrict scratch) {
  if (!values.is_bf16) return static_cast<const float*>(values.data) + first;
  const uint16_t* narrow = static_cast<const uint16_t*>(values.data) + first;
  for (int64_t i = 0; i < count; ++i) scratch[i] = BitCast<float>(uint32_t{narrow[i]} << 16);
  return scratch;
}

// kSlab of a token's `heads`, from `first`, as [size, kSlab]. The last head fills any lanes that are left.
inline void HeadsToLanes(const float* query, int64_t first, int64_t heads, int64_t size, float* lanes) {
  for (int64_t h = 0; h < kSlab; ++h) {
    const float* head = query + Min(first + h, heads - 1) * size;
    for (int64_t i = 0; i < size; ++i) lanes[i * kSlab + h] = head[i];
  }
}

}  // namespace
}  // namespace k3

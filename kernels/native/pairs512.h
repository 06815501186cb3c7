// Weights as pairs of bf16 in AVX-512's lanes. BF16, int8 and MXFP4 are all exact in bf16.
#pragma once

#include "avx512.h"

namespace k3 {
namespace {

alignas(64) uint16_t word_table[256][16];  // [scale][code]

struct Pairs512 : Floats512 {
  static constexpr int kSteps = 1;

  static void FillTable() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) word_table[scale][code] = BitCast<uint32_t>(DecodeMXFP4(code, scale)) >> 16;
    }
  }

  // Of floats that are exact in bf16.
  static K3_INLINE Vec Pair(Vec first, Vec second) {
    return _mm512_castsi512_ps(_mm512_srli_epi32(_mm512_castps_si512(first), 16) | _mm512_castps_si512(second));
  }

  template <Format F>
  static K3_INLINE void Decode(const uint8_t* codes, int scale, Vec (&w)[1][1]) {
    if constexpr (F == kBF16) {
      w[0][0] = Load(codes);
    } else if constexpr (F == kInt8) {
      Vec halves[2][1];
      Floats512::Decode<kInt8>(codes, 0, halves);
      w[0][0] = Pair(halves[0][0], halves[1][0]);
    } else {
      // The permute reads five bits of an index, so the table stands in both halves of its register.
      const __m512i bytes = _mm512_cvtepu8_epi32(Bytes(codes));
      const __m512i values = _mm512_broadcast_i64x4(_mm256_load_si256(reinterpret_cast<__m256i*>(word_table[scale])));
      w[0][0] = _mm512_castsi512_ps(_mm512_permutexvar_epi16(bytes | _mm512_slli_epi32(bytes, 12), values));
    }
  }
};

}  // namespace
}  // namespace k3

// AVX-512 in float32.
#pragma once

// GCC 12 takes the undefined source operand inside its own intrinsics for a mistake of ours.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include "fold_x86.h"
#include "instruction_set.h"

namespace k3 {
namespace {

alignas(64) float table[256][16];  // [scale][code]

struct Floats512 {
  using Vec = __m512;
  static constexpr int kSteps = 2, kWidth = 16, kTileHeight = 6, kTileWidth = 4;
  static constexpr int kBlockGroups = 32, kBatchRows = 132;

  static K3_INLINE Vec Zero() { return _mm512_setzero_ps(); }
  static K3_INLINE Vec Broadcast(float x) { return _mm512_set1_ps(x); }
  static K3_INLINE Vec Load(const void* p) { return _mm512_loadu_ps(p); }
  static K3_INLINE void Store(float* p, Vec v) { _mm512_storeu_ps(p, v); }
  static K3_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

  static K3_INLINE float Fold(const Vec (&v)[1]) {
    const __m256 upper = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(v[0]), 1));
    return Fold8(_mm256_add_ps(_mm512_castps512_ps256(v[0]), upper));
  }

  // AMD's cores decode on pipes that the multiply-adds leave idle.
  static bool DecodesAgain(Format format, int64_t rows) {
    return rows <= 36 || (format != kMXFP4 && __builtin_cpu_is("amd"));
  }

  static inline void FillTable() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) table[scale][code] = DecodeMXFP4(code, scale);
    }
  }

  static K3_INLINE __m128i Bytes(const uint8_t* p) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(p)); }

  template <Format F>
  static K3_INLINE void Decode(const uint8_t* codes, int scale, Vec (&w)[2][1]) {
    if constexpr (F == kF32) {
      w[0][0] = Load(codes);
      w[1][0] = Load(codes + 64);
    } else if constexpr (F == kBF16) {
      const __m512i pairs = _mm512_loadu_si512(codes);
      w[0][0] = _mm512_castsi512_ps(_mm512_slli_epi32(pairs, 16));
      w[1][0] = _mm512_castsi512_ps(_mm512_and_si512(pairs, _mm512_set1_epi32(0xffff0000)));
    } else if constexpr (F == kInt8) {
      w[0][0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(Bytes(codes)));
      w[1][0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(Bytes(codes + 16)));
    } else {
      // The permute reads only the low four bits of an index.
      const __m512i pairs = _mm512_cvtepu8_epi32(Bytes(codes));
      const Vec values = Load(table[scale]);
      w[0][0] = _mm512_permutexvar_ps(pairs, values);
      w[1][0] = _mm512_permutexvar_ps(_mm512_srli_epi32(pairs, 4), values);
    }
  }
};

}  // namespace

}  // namespace k3

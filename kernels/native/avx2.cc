#include "fold_x86.h"
#include "kernel.h"

namespace k3 {
namespace {

// [scale][magnitude], each entry XOR-ed with its index << 28. XOR-ing a whole code << 28 into the
// looked-up entry then both restores the value and sets its sign.
alignas(32) uint32_t table[256][8];

struct V {
  using Vec = __m256;
  static constexpr int kWidth = 8, kTileHeight = 3, kTileWidth = 4;

  static K3_INLINE Vec Zero() { return _mm256_setzero_ps(); }
  static K3_INLINE Vec Load(const void* p) { return _mm256_loadu_ps(static_cast<const float*>(p)); }
  static K3_INLINE void Store(float* p, Vec v) { _mm256_storeu_ps(p, v); }
  static K3_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
  static K3_INLINE float Fold(const Vec (&v)[2]) { return Fold8(_mm256_add_ps(v[0], v[1])); }

  static bool DecodesAgain(Format, int64_t) { return false; }

  static void FillTable() {
    for (int scale = 0; scale < 256; ++scale) {
      for (uint32_t code = 0; code < 8; ++code) {
        const float value = DecodeMXFP4(code, scale);
        memcpy(&table[scale][code], &value, sizeof value);
        table[scale][code] ^= code << 28;
      }
    }
  }

  static K3_INLINE __m128i Bytes(const uint8_t* p) { return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)); }

  static K3_INLINE Vec LookUp(Vec values, __m256i codes) {
    return _mm256_xor_ps(_mm256_permutevar8x32_ps(values, codes), _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
  }

  template <Format F>
  static K3_INLINE void Decode(const uint8_t* codes, int scale, Vec (&w)[2][2]) {
    K3_UNROLL for (int p = 0; p < 2; ++p) {
      if constexpr (F == kF32) {
        w[0][p] = Load(codes + 32 * p);
        w[1][p] = Load(codes + 32 * p + 64);
      } else if constexpr (F == kBF16) {
        const __m256i pairs = _mm256_castps_si256(Load(codes + 32 * p));
        w[0][p] = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
        w[1][p] = _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(0xffff0000)));
      } else if constexpr (F == kInt8) {
        w[0][p] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(Bytes(codes + 8 * p)));
        w[1][p] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(Bytes(codes + 8 * p + 16)));
      } else {
        const __m256i pairs = _mm256_cvtepu8_epi32(Bytes(codes + 8 * p));
        const Vec values = Load(table[scale]);
        w[0][p] = LookUp(values, pairs);
        w[1][p] = LookUp(values, _mm256_srli_epi32(pairs, 4));
      }
    }
  }
};

}  // namespace

const InstructionSet& Avx2() { return Describe<V>("avx2"); }

}  // namespace k3

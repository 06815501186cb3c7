#include <arm_neon.h>

#include "byte_table.h"
#include "rounding_kernels.h"
#include "row_kernels.h"

namespace k3 {
namespace {

struct V {
  using Vec = float32x4_t;
  static constexpr int kSteps = 2, kWidth = 4, kTileHeight = 6, kTileWidth = 4;
  static constexpr int kBlockGroups = 32, kBatchRows = 132;

  static K3_INLINE Vec Zero() { return vdupq_n_f32(0); }
  static K3_INLINE Vec Broadcast(float x) { return vdupq_n_f32(x); }
  static K3_INLINE Vec Load(const void* p) { return vreinterpretq_f32_u8(vld1q_u8(static_cast<const uint8_t*>(p))); }
  static K3_INLINE void Store(float* p, Vec v) { vst1q_f32(p, v); }
  static K3_INLINE Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

  static K3_INLINE float Fold(const Vec (&v)[4]) {
    const Vec four = vaddq_f32(vaddq_f32(v[0], v[2]), vaddq_f32(v[1], v[3]));
    return vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
  }

  static bool DecodesAgain(Format, int64_t) { return false; }

  static void FillTable() { FillByteTable(); }

  static K3_INLINE void LookUp(int scale, uint8x16_t codes, Vec (&w)[4]) {
    const uint8x16_t low = vqtbl1q_u8(vld1q_u8(table[0][scale]), codes);
    const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table[1][scale]), codes);
    const uint16x8_t halves[] = {vreinterpretq_u16_u8(vzip1q_u8(low, high)),
                                 vreinterpretq_u16_u8(vzip2q_u8(low, high))};
    K3_UNROLL for (int h = 0; h < 2; ++h) {
      w[2 * h] = vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(halves[h]), 16));
      w[2 * h + 1] = vreinterpretq_f32_u32(vshll_high_n_u16(halves[h], 16));
    }
  }

  static K3_INLINE void Widen(int8x16_t codes, Vec (&w)[4]) {
    const int16x8_t halves[] = {vmovl_s8(vget_low_s8(codes)), vmovl_high_s8(codes)};
    K3_UNROLL for (int h = 0; h < 2; ++h) {
      w[2 * h] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves[h])));
      w[2 * h + 1] = vcvtq_f32_s32(vmovl_high_s16(halves[h]));
    }
  }

  template <Format F>
  static K3_INLINE void Decode(const uint8_t* codes, int scale, Vec (&w)[2][4]) {
    if constexpr (F == kF32) {
      K3_UNROLL for (int p = 0; p < 4; ++p) w[0][p] = Load(codes + 16 * p), w[1][p] = Load(codes + 16 * p + 64);
    } else if constexpr (F == kBF16) {
      K3_UNROLL for (int p = 0; p < 4; ++p) {
        const uint32x4_t pairs = vreinterpretq_u32_u8(vld1q_u8(codes + 16 * p));
        w[0][p] = vreinterpretq_f32_u32(vshlq_n_u32(pairs, 16));
        w[1][p] = vreinterpretq_f32_u32(vandq_u32(pairs, vdupq_n_u32(0xffff0000)));
      }
    } else if constexpr (F == kInt8) {
      Widen(vreinterpretq_s8_u8(vld1q_u8(codes)), w[0]);
      Widen(vreinterpretq_s8_u8(vld1q_u8(codes + 16)), w[1]);
    } else {
      const uint8x16_t pairs = vld1q_u8(codes);
      LookUp(scale, vandq_u8(pairs, vdupq_n_u8(15)), w[0]);
      LookUp(scale, vshrq_n_u8(pairs, 4), w[1]);
    }
  }
};

}  // namespace

InstructionSet Neon() { return WithRounding<V>(Describe<V>("neon")); }

}  // namespace k3

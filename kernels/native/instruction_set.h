// What an instruction set provides: the work of one thread. The files that divide the work are compiled for any CPU.
#pragma once

#include "kernels.h"

#define K3_INLINE inline __attribute__((always_inline))
#define K3_UNROLL _Pragma("GCC unroll 16")

namespace k3 {

constexpr int kLanes = 16;
constexpr int kMostRows = 512;           // of activations in one product
constexpr int kTransposedRows = 256;     // and in one transposed product
constexpr int kBandRows = 32;            // a thread's band of weight rows is a multiple of this
constexpr int kBandFloats = 128 * 1024;  // the most outputs of a band
constexpr int kScratchFloats = 512 * 1024;
constexpr int kSlab = 32;                // columns, or heads, that the kernels other than the products take at once
constexpr int kStripGroups = 8, kStripRows = 128;  // the piece of a matrix that the transposed product takes at once

// One way to multiply. Activations are first packed, a tile of rows at a time, in the order in which it reads them.
struct Method {
  int tile_rows;
  int group_bytes;  // of a packed row
  void (*pack)(Format format, const float* const* rows, int count, int64_t columns, void* tile);
  // y is [rows, end - begin]. `scratch` holds kScratchFloats.
  void (*multiply)(const Matrix& w, const void* packed, int64_t rows, int64_t begin, int64_t end, float* y,
                   float* scratch);
};

// A running softmax over some keys, for kSlab heads.
struct Softmax {
  float *peak, *mass;  // [kSlab]
  float* weighted;     // [value_size, kSlab]
};

struct RowKernels {
  float (*exp)(float x);
  void (*activate)(Activation activation, bool rounded, const float* gate, const float* up, int64_t count, float* y);
  float (*dot)(const float* a, const float* b, int64_t count);
  void (*rms_norm)(const float* x, int64_t width, const float* gain, float eps, float* y);
  // `scratch` holds a float for each entry.
  void (*blend)(const float* const* entries, int64_t count, int64_t width, const float* query, float eps, float* y,
                float* scratch);
  // Channels [begin, end). `scratch` holds their taps.
  void (*convolve)(const Convolution& convolution, const float* x, int64_t tokens, int64_t begin, int64_t end, float* y,
                   float* scratch);
  // `scratch` holds (kSlab + 1) * key_size.
  void (*delta_rule)(const DeltaTerms& terms, int64_t head, const float* before, float* after, float* read,
                     float* scratch);
  // `scratch` holds (tokens + 1) * (kSlab + 1) * (key_size + 1).
  void (*delta_rule_gradient)(const DeltaTerms& terms, int64_t head, const float* before,
                              const DeltaGradients& gradients, float* scratch);
  // `query` is [key_size, kSlab]. `scratch` holds kSlab for each key.
  void (*include_keys)(const float* query, const float* keys, int64_t count, int64_t key_size, int64_t value_size,
                       Softmax running, float* scratch);
  // Adds to each key's score what kSlab heads of an indexer give. `query` and `scratch` are as for `include_keys`.
  void (*score_keys)(const float* query, const float* weights, const float* keys, int64_t count, int64_t key_size,
                     float* scores, float* scratch);
  // y = x W, for the kStripGroups groups of columns from `first`. `scratch` holds TransposedFloats(rows).
  void (*multiply_transposed)(const Matrix& w, int64_t first, const float* x, int64_t x_stride, int64_t rows, float* y,
                              int64_t y_stride, float* scratch);
  float (*sum_squares)(const float* values, int64_t count);
};

// For one row of weights.
struct RoundingKernels {
  void (*decode)(const Matrix& w, int64_t row, float* values);  // it fills the last group with zeros
  void (*round)(Grid grid, float* values, int64_t columns);     // in place, after `decode`
  void (*encode)(Format format, const float* values, int64_t columns, uint8_t* codes, uint8_t* scales);
};

struct InstructionSet {
  const char* name;
  Method exact[4], rounded[4];  // for float32 activations and for bf16 ones, by the weights' format
  RowKernels rows;
  RoundingKernels rounding = {};
  // y = x W on tiles, if there are any, for weights that are exact in bf16. It leaves out an int8 matrix's scales.
  // `begin` and `end` are columns of W, at most kStripGroups groups apart.
  Method exact_transposed = {}, rounded_transposed = {};
};

InstructionSet Amx();
InstructionSet Avx512Bf16();
InstructionSet Avx512();
InstructionSet Avx2();
InstructionSet Neon();

// The value of an MXFP4 code under a scale byte.
float DecodeMXFP4(int code, int scale);

// Each file gets its own copy of these. The linker could otherwise give one that was compiled for AVX-512 to a caller
// on a CPU without it. For the same reason, the files of an instruction set call nothing inline from the library.
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t TransposedFloats(int64_t rows) { return kSlab * (kStripRows + kStripGroups * rows); }
constexpr int GroupBytes(Format format) { return 128 >> format; }

// A group is decoded as two halves of 16. BF16 and MXFP4 unpack most cheaply into its even columns and its odd ones.
constexpr bool IsInterleaved(Format format) { return format == kBF16 || format == kMXFP4; }

template <class To, class From>
K3_INLINE To BitCast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

K3_INLINE float RoundToBf16(float x) {
  const uint32_t bits = BitCast<uint32_t>(x);
  return x != x ? x : BitCast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

}  // namespace
}  // namespace k3

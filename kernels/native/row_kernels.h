// All but the products, written once over an instruction set `V` that also supplies Broadcast.
// The compiler vectorises the plain loops. It may not reorder or fuse them, so they round alike everywhere.
#pragma once

#include "product_kernel.h"

namespace k3 {
namespace {

// exp(x) = power * (1 + rest), with a power of two and |log(1 + rest)| <= log(2) / 2.
struct Exponential {
  float power, rest;

  K3_INLINE explicit Exponential(float x) {
    constexpr float kRounder = 12582912;  // 1.5 * 2^23: adding it leaves an integer in the low bits
    x = x < -88 ? -88 : x;                // where the power is 0
    x = x > 88 ? 88 : x;
    const float shifted = __builtin_fmaf(x, 1.44269504f, kRounder), n = shifted - kRounder;
    const float r = __builtin_fmaf(n, 2.12194440e-4f, __builtin_fmaf(n, -0.693359375f, x));
    constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2};
    float series = 1.0f / 5040;
    K3_UNROLL for (int i = 0; i < 5; ++i) series = __builtin_fmaf(series, r, kTaylor[i]);
    power = BitCast<float>((BitCast<uint32_t>(shifted) + 127) << 23);
    rest = __builtin_fmaf(series * r, r, r);
  }
};

K3_INLINE float Exp(float x) {
  const Exponential e(x);
  return __builtin_fmaf(e.power, e.rest, e.power);
}

// From exp(2x) - 1, which stays accurate near 0.
K3_INLINE float Tanh(float x) {
  const Exponential e(x > 20 ? 40 : 2 * x);
  const float less_one = __builtin_fmaf(e.power, e.rest, e.power - 1);
  return less_one / (less_one + 2);
}

void Activate(Activation activation, bool rounded, const float* __restrict gate, const float* __restrict up,
              int64_t count, float* __restrict y) {
  const float a = activation.gate_cap, b = activation.up_cap;
  const float over_a = a ? 1 / a : 0, over_b = b ? 1 / b : 0;
  constexpr int kPiece = 256;
  for (int64_t start = 0; start < count; start += kPiece, gate += kPiece, up += kPiece, y += kPiece) {
    const int size = Min(kPiece, count - start);
    float g[kPiece], u[kPiece];
    for (int i = 0; i < size; ++i) g[i] = gate[i], u[i] = up[i];
    if (rounded) for (int i = 0; i < size; ++i) g[i] = RoundToBf16(g[i]), u[i] = RoundToBf16(u[i]);
    for (int i = 0; i < size; ++i) y[i] = 1 + Exp(-g[i]);
    if (a) for (int i = 0; i < size; ++i) g[i] = a * Tanh(g[i] * over_a);
    if (b) for (int i = 0; i < size; ++i) u[i] = b * Tanh(u[i] * over_b);
    for (int i = 0; i < size; ++i) y[i] = g[i] / y[i] * u[i];
    if (rounded) for (int i = 0; i < size; ++i) y[i] = RoundToBf16(y[i]);
  }
}

template <class V>
float Dot(const float* a, const float* b, int64_t count) {
  constexpr int kParts = kLanes / V::kWidth;
  typename V::Vec sums[2][kParts];
  for (auto& parts : sums) for (auto& part : parts) part = V::Zero();
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    K3_UNROLL for (int p = 0; p < 2 * kParts; ++p) {
      auto& sum = sums[p / kParts][p % kParts];
      sum = V::Fma(V::Load(a + i + p * V::kWidth), V::Load(b + i + p * V::kWidth), sum);
    }
  }
  float total = V::Fold(sums[0]) + V::Fold(sums[1]);
  for (; i < count; ++i) total = __builtin_fmaf(a[i], b[i], total);
  return total;
}

template <class V>
K3_INLINE float InverseRms(const float* x, int64_t width, float eps) {
  return 1 / __builtin_sqrtf(Dot<V>(x, x, width) / width + eps);
}

template <class V>
void NormRow(const float* x, int64_t width, const float* gain, float eps, float* y) {
  const float scale = InverseRms<V>(x, width, eps);
  for (int64_t i = 0; i < width; ++i) y[i] = gain[i] * x[i] * scale;
}

template <class V>
void BlendRow(const float* const* entries, int64_t count, int64_t width, const float* query, float eps,
              float* __restrict y, float* shares) {
  float peak = -__builtin_inff(), mass = 0;
  for (int64_t n = 0; n < count; ++n) {
    shares[n] = Dot<V>(entries[n], query, width) * InverseRms<V>(entries[n], width, eps);
    peak = shares[n] > peak ? shares[n] : peak;
  }
  for (int64_t n = 0; n < count; ++n) mass += shares[n] = Exp(shares[n] - peak);
  for (int64_t i = 0; i < width; ++i) y[i] = 0;
  for (int64_t n = 0; n < count; ++n) {
    const float share = shares[n] / mass, *entry = entries[n];
    for (int64_t i = 0; i < width; ++i) y[i] = __builtin_fmaf(share, entry[i], y[i]);
  }
}

void ConvolveChannels(const Convolution& c, const float* x, int64_t tokens, int64_t begin, int64_t end, float* y,
                      float* __restrict taps) {
  const int64_t size = end - begin;
  for (int64_t tap = 0; tap < c.count; ++tap) {
    for (int64_t i = 0; i < size; ++i) taps[tap * size + i] = c.taps[(begin + i) * c.count + tap];
  }
  for (int64_t token = 0; token < tokens; ++token) {
    float* __restrict sums = y + token * c.channels + begin;
    for (int64_t i = 0; i < size; ++i) sums[i] = 0;
    for (int64_t tap = 0; tap < c.count; ++tap) {
      const int64_t row = token + tap - (c.count - 1);
      const float* values = (row < 0 ? c.history + (token + tap) * c.channels : x + row * c.channels) + begin;
      for (int64_t i = 0; i < size; ++i) sums[i] = __builtin_fmaf(taps[tap * size + i], values[i], sums[i]);
    }
    for (int64_t i = 0; i < size; ++i) sums[i] /= 1 + Exp(-sums[i]);
  }
}

K3_INLINE void CopyUpToSlab(float* to, const float* from, int64_t count) {
  if (count >= kSlab) __builtin_memcpy(to, from, kSlab * sizeof(float));
  else __builtin_memcpy(to, from, count * sizeof(float));
}

// The memory's columns do not mix. So a slab of them stays in the L1 cache while all the tokens pass.
template <class V>
void DeltaRuleHead(const DeltaTerms& terms, int64_t head, const float* before, float* after, float* read,
                   float* scratch) {
  constexpr int kParts = kSlab / V::kWidth;
  const int64_t keys = terms.key_size, values = terms.value_size;
  float *slab = scratch, *decay = scratch + keys * kSlab;
  for (int64_t column = 0; column < values; column += kSlab) {
    const int64_t left = values - column, origin = head * keys * values + column;
    if (left < kSlab || !before) __builtin_memset(slab, 0, keys * kSlab * sizeof(float));
    for (int64_t k = 0; before && k < keys; ++k) CopyUpToSlab(slab + k * kSlab, before + origin + k * values, left);
    for (int64_t at = head; at < terms.tokens * terms.heads; at += terms.heads) {
      const float *query = terms.query + at * keys, *key = terms.key + at * keys;
      for (int64_t k = 0; k < keys; ++k) decay[k] = Exp(terms.log_decay[at * keys + k]);
      // A head's next token lies too far on for the CPU to foresee.
      const int64_t next = at + terms.heads;
      for (int64_t k = 0; k < keys; k += kLanes) {
        const int64_t i = next * keys + k;
        __builtin_prefetch(terms.query + i), __builtin_prefetch(terms.key + i), __builtin_prefetch(terms.log_decay + i);
      }
      for (int64_t i = next * values + column; i < next * values + column + kSlab; i += kLanes) {
        __builtin_prefetch(terms.value + i), __builtin_prefetch(read + i, 1);
      }
      typename V::Vec recalled[kParts], correction[kParts], sums[kParts];
      K3_UNROLL for (int p = 0; p < kParts; ++p) recalled[p] = sums[p] = V::Zero();
      for (int64_t k = 0; k < keys; ++k) {
        const auto faded = V::Broadcast(key[k] * decay[k]);
        K3_UNROLL for (int p = 0; p < kParts; ++p) {
          recalled[p] = V::Fma(faded, V::Load(slab + k * kSlab + p * V::kWidth), recalled[p]);
        }
      }
      float row[kSlab] = {};
      CopyUpToSlab(row, terms.value + at * values + column, left);
      K3_UNROLL for (int p = 0; p < kParts; ++p) {
        correction[p] = V::Broadcast(terms.strength[at]) * (V::Load(row + p * V::kWidth) - recalled[p]);
      }
      for (int64_t k = 0; k < keys; ++k) {
        const auto fade = V::Broadcast(decay[k]), write = V::Broadcast(key[k]), ask = V::Broadcast(query[k]);
        K3_UNROLL for (int p = 0; p < kParts; ++p) {
          float* cell = slab + k * kSlab + p * V::kWidth;
          const auto updated = V::Fma(write, correction[p], fade * V::Load(cell));
          V::Store(cell, updated);
          sums[p] = V::Fma(ask, updated, sums[p]);
        }
      }
      K3_UNROLL for (int p = 0; p < kParts; ++p) V::Store(row + p * V::kWidth, sums[p]);
      CopyUpToSlab(read + at * values + column, row, left);
    }
    for (int64_t k = 0; after && k < keys; ++k) CopyUpToSlab(after + origin + k * values, slab + k * kSlab, left);
  }
}

template <class V>
K3_INLINE float SlabDot(const float* a, const float* b) {
  typename V::Vec sums[kLanes / V::kWidth];
  K3_UNROLL for (int i = 0; i < kLanes; i += V::kWidth) {
    sums[i / V::kWidth] = V::Fma(V::Load(a + i), V::Load(b + i), V::Load(a + kLanes + i) * V::Load(b + kLanes + i));
  }
  return V::Fold(sums);
}

// For each slab of the memory's columns: go forward and keep each token's faded memory, and then go back.
template <class V>
void DeltaRuleGradientHead(const DeltaTerms& terms, int64_t head, const float* before, const DeltaGradients& grad,
                           float* scratch) {
  const int64_t keys = terms.key_size, values = terms.value_size, tokens = terms.tokens, size = keys * kSlab;
  float *slab = scratch, *memories = slab + size, *errors = memories + tokens * size, *decays = errors + tokens * kSlab;
  for (int64_t t = 0, at = head; t < tokens; ++t, at += terms.heads) {
    grad.strength[at] = 0;
    for (int64_t k = 0, i = at * keys; k < keys; ++k, ++i) {
      decays[t * keys + k] = Exp(terms.log_decay[i]), grad.query[i] = grad.key[i] = grad.log_decay[i] = 0;
    }
  }
  for (int64_t column = 0; column < values; column += kSlab) {
    const int64_t left = values - column, origin = head * keys * values + column;
    __builtin_memset(slab, 0, size * sizeof(float));
    for (int64_t k = 0; k < keys; ++k) CopyUpToSlab(slab + k * kSlab, before + origin + k * values, left);
    for (int64_t t = 0, at = head; t < tokens; ++t, at += terms.heads) {
      float error[kSlab] = {};
      CopyUpToSlab(error, terms.value + at * values + column, left);
      for (int64_t k = 0; k < keys; ++k) {
        float *__restrict faded = memories + t * size + k * kSlab, *__restrict row = slab + k * kSlab;
        const float decay = decays[t * keys + k], key = terms.key[at * keys + k];
        for (int i = 0; i < kSlab; ++i) faded[i] = decay * row[i], error[i] -= key * faded[i];
      }
      for (int64_t k = 0; k < keys; ++k) {
        float *__restrict faded = memories + t * size + k * kSlab, *__restrict row = slab + k * kSlab;
        const float write = terms.key[at * keys + k] * terms.strength[at];
        for (int i = 0; i < kSlab; ++i) row[i] = faded[i] + write * error[i];
      }
      CopyUpToSlab(errors + t * kSlab, error, kSlab);
    }

    // From here on, the slab holds the memory's gradient.
    for (int64_t k = 0; k < keys; ++k) CopyUpToSlab(slab + k * kSlab, grad.after + origin + k * values, left);
    for (int64_t t = tokens - 1, at = t * terms.heads + head; t >= 0; --t, at -= terms.heads) {
      const float strength = terms.strength[at], *error = errors + t * kSlab;
      float of_read[kSlab] = {}, of_error[kSlab] = {};
      CopyUpToSlab(of_read, grad.read + at * values + column, left);
      for (int64_t k = 0; k < keys; ++k) {
        float* __restrict row = slab + k * kSlab;
        const float query = terms.query[at * keys + k], key = terms.key[at * keys + k];
        for (int i = 0; i < kSlab; ++i) row[i] += query * of_read[i], of_error[i] += key * row[i];
      }
      grad.strength[at] += SlabDot<V>(of_error, error);
      for (int i = 0; i < kSlab; ++i) of_error[i] *= strength;
      CopyUpToSlab(grad.value + at * values + column, of_error, left);
      const float written = strength * SlabDot<V>(error, of_read);
      for (int64_t k = 0, n = at * keys; k < keys; ++k, ++n) {
        float *__restrict faded = memories + t * size + k * kSlab, *__restrict row = slab + k * kSlab;
        const float key = terms.key[n], decay = decays[t * keys + k];
        grad.query[n] += SlabDot<V>(faded, of_read) + key * written;
        grad.key[n] += strength * SlabDot<V>(row, error) - SlabDot<V>(faded, of_error);
        for (int i = 0; i < kSlab; ++i) row[i] -= key * of_error[i];
        grad.log_decay[n] += SlabDot<V>(row, faded);
        for (int i = 0; i < kSlab; ++i) row[i] *= decay;
      }
    }
    for (int64_t k = 0; k < keys; ++k) CopyUpToSlab(grad.before + origin + k * values, slab + k * kSlab, left);
  }
}

// c[i][lane] += the sum over j of a[i * i_stride + j * j_stride] * b[j][lane], for kSlab lanes.
template <class V>
void AddSlabProduct(const float* a, int64_t i_stride, int64_t j_stride, int64_t rows, int64_t depth, const float* b,
                    float* c) {
  constexpr int kParts = kSlab / V::kWidth, kRows = V::kWidth == 16 ? 8 : 2;
  for (int64_t top = 0; top < rows; top += kRows) {
    typename V::Vec sums[kRows][kParts];
    const float* starts[kRows];
    K3_UNROLL for (int m = 0; m < kRows; ++m) {
      const int64_t i = Min(top + m, rows - 1);
      starts[m] = a + i * i_stride;
      K3_UNROLL for (int p = 0; p < kParts; ++p) sums[m][p] = V::Load(c + i * kSlab + p * V::kWidth);
    }
    for (int64_t j = 0; j < depth; ++j) {
      K3_UNROLL for (int m = 0; m < kRows; ++m) {
        const auto factor = V::Broadcast(starts[m][j * j_stride]);
        K3_UNROLL for (int p = 0; p < kParts; ++p) {
          sums[m][p] = V::Fma(factor, V::Load(b + j * kSlab + p * V::kWidth), sums[m][p]);
        }
      }
    }
    K3_UNROLL for (int m = 0; m < kRows; ++m) K3_UNROLL for (int p = 0; p < kParts; ++p) {
      V::Store(c + Min(top + m, rows - 1) * kSlab + p * V::kWidth, sums[m][p]);
    }
  }
}

// A head is a lane, so the softmax needs no sum across lanes.
template <class V>
void IncludeKeys(const float* query, const float* keys, int64_t count, int64_t key_size, int64_t value_size,
                 Softmax running, float* __restrict scores) {
  __builtin_memset(scores, 0, count * kSlab * sizeof(float));
  AddSlabProduct<V>(keys, key_size, 1, count, key_size, query, scores);
  float peak[kSlab], rescale[kSlab], mass[kSlab];
  for (int h = 0; h < kSlab; ++h) peak[h] = running.peak[h];
  for (float* row = scores; row < scores + count * kSlab; row += kSlab) {
    for (int h = 0; h < kSlab; ++h) peak[h] = row[h] > peak[h] ? row[h] : peak[h];
  }
  for (int h = 0; h < kSlab; ++h) rescale[h] = Exp(running.peak[h] - peak[h]), mass[h] = running.mass[h] * rescale[h];
  for (float* row = scores; row < scores + count * kSlab; row += kSlab) {
    for (int h = 0; h < kSlab; ++h) mass[h] += row[h] = Exp(row[h] - peak[h]);
  }
  for (int h = 0; h < kSlab; ++h) running.peak[h] = peak[h], running.mass[h] = mass[h];
  for (float* row = running.weighted; row < running.weighted + value_size * kSlab; row += kSlab) {
    K3_UNROLL for (int h = 0; h < kSlab; h += V::kWidth) V::Store(row + h, V::Load(row + h) * V::Load(rescale + h));
  }
  AddSlabProduct<V>(keys, 1, key_size, value_size, count, scores, running.weighted);
}

template <class V>
void ScoreKeys(const float* query, const float* weights, const float* keys, int64_t count, int64_t key_size,
               float* scores, float* __restrict products) {
  __builtin_memset(products, 0, count * kSlab * sizeof(float));
  AddSlabProduct<V>(keys, key_size, 1, count, key_size, query, products);
  for (int64_t i = 0; i < count * kSlab; ++i) products[i] = products[i] < 0 ? 0 : products[i];
  for (int64_t key = 0; key < count; ++key) scores[key] += SlabDot<V>(products + key * kSlab, weights);
}

template <class V, Format F>
struct TransposedProduct : Decoder<V, F> {
  void Run(int64_t first, const float* x, int64_t x_stride, int64_t rows, float* y, int64_t y_stride,
           float* scratch) const {
    static_assert(kSlab == kGroup);
    const Matrix& w = this->w;
    const int64_t count = Min(kStripGroups, this->groups - first);
    float *slab = scratch, *sums = scratch + kStripRows * kSlab;  // [group][row][lane]
    __builtin_memset(sums, 0, count * rows * kSlab * sizeof(float));
    for (int64_t top = 0; top < w.rows; top += kStripRows) {
      const int64_t depth = Min(kStripRows, w.rows - top);
      for (int64_t g = 0; g < count; ++g) {
        DecodeSlab(top, depth, first + g, slab);
        AddSlabProduct<V>(x + top, x_stride, 1, rows, depth, slab, sums + g * rows * kSlab);
      }
    }
    for (int64_t g = 0, column = first * kGroup; g < count; ++g, column += kGroup) {
      for (int64_t m = 0; m < rows; ++m) {
        const float* own = sums + (g * rows + m) * kSlab;
        float ordered[kSlab];
        for (int i = 0; i < kLanes; ++i) ordered[2 * i] = own[i], ordered[2 * i + 1] = own[kLanes + i];
        CopyUpToSlab(y + m * y_stride + column, IsInterleaved(F) ? ordered : own, w.columns - column);
      }
    }
  }

  K3_INLINE void DecodeSlab(int64_t top, int64_t depth, int64_t group, float* slab) const {
    for (int64_t r = 0; r < depth; ++r) {
      const auto next = this->RowAt(top + kStripRows + r);
      __builtin_prefetch(next.codes + group * this->kGroupBytes, 0, 2);
      if (F == kMXFP4) __builtin_prefetch(next.scales + group, 0, 2);
      typename Decoder<V, F>::Group decoded;
      this->Decode(this->RowAt(top + r), group, decoded);
      const auto scale = V::Broadcast(this->RowScale(top + r));
      K3_UNROLL for (int lane = 0; lane < kSlab; lane += V::kWidth) {
        V::Store(slab + r * kSlab + lane, decoded[lane / kLanes][lane % kLanes / V::kWidth] * scale);
      }
    }
  }
};

// Along four stretches of memory at once.
template <class V>
float SumOfSquares(const float* values, int64_t count) {
  constexpr int kAbreast = 4, kParts = kLanes / V::kWidth;
  const int64_t stretch = count / (kAbreast * kLanes) * kLanes;
  typename V::Vec sums[kAbreast][kParts];
  for (auto& parts : sums) for (auto& part : parts) part = V::Zero();
  for (int64_t i = 0; i < stretch; i += kLanes) {
    K3_UNROLL for (int r = 0; r < kAbreast; ++r) {
      __builtin_prefetch(values + r * stretch + i + 256);
      K3_UNROLL for (int p = 0; p < kParts; ++p) {
        const auto loaded = V::Load(values + r * stretch + i + p * V::kWidth);
        sums[r][p] = V::Fma(loaded, loaded, sums[r][p]);
      }
    }
  }
  float total = 0;
  for (auto& parts : sums) total += V::Fold(parts);
  for (int64_t i = kAbreast * stretch; i < count; ++i) total += values[i] * values[i];
  return total;
}

// An instruction set that multiplies everything in float32.
template <class V>
InstructionSet Describe(const char* name) {
  V::FillTable();
  const RowKernels rows = {
      Exp, Activate, Dot<V>, NormRow<V>, BlendRow<V>, ConvolveChannels, DeltaRuleHead<V>,
      DeltaRuleGradientHead<V>, IncludeKeys<V>, ScoreKeys<V>, ForFormat<TransposedProduct, V>, SumOfSquares<V>};
  constexpr Method kAny = kVectorMethod<V>;
  return {name, {kAny, kAny, kAny, kAny}, {kAny, kAny, kAny, kAny}, rows};
}

}  // namespace
}  // namespace k3

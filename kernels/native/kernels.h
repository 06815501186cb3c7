// The CPU's kernels, without XLA. All are row-major, and compute in float32.
//
// A row's result has the same bits whatever other rows come with it, and on any number of threads. It has the same
// bits on every instruction set too, except in products on AMX, and of bf16 activations on AVX512-BF16 and AVX2.
#pragma once

#include <cstdint>

namespace k3 {

constexpr int kGroup = 32;  // columns that are decoded together; in MXFP4 they share a scale

// Numbered as in cpu.py.
enum Format : int32_t { kF32 = 0, kBF16 = 1, kInt8 = 2, kMXFP4 = 3 };

// The values that simulated quantisation rounds to, as in simulated.py.
struct Grid {
  enum Codes : int64_t { kNone = 0, kIntegers = 1, kE4M3 = 2, kE2M1 = 3 } codes = kNone;
  int64_t most = 0;   // the largest code
  int64_t group = 0;  // columns that share a scale, or 0 for a whole row
};

// Neither pointer need be aligned.
struct Matrix {
  Format format;
  const uint8_t* codes;
  const uint8_t* scales;  // int8: a float32 for each row; MXFP4: a byte for each group
  int64_t rows, columns;
  Grid grid = {};  // `ApplyExperts` rounds the weights to this as it multiplies
};

int64_t CodeBytes(const Matrix& w);
int64_t ScaleBytes(const Matrix& w);

// Activations in either type.
struct Values {
  const void* data;
  bool is_bf16;
};

struct InstructionSet;

// The index-th instruction set that this CPU has, best first; null past the last.
const InstructionSet* Supported(int index);
const char* NameOf(const InstructionSet& isa);

// The threads that work on a call, the caller's included.
void SetThreads(int count);

// y[i] = x w[i]ᵀ, for `count` matrices that share the input. Rows of zeros, which are padding, cost nothing.
// `rounded` says that x holds bf16 values.
void Multiply(const InstructionSet& isa, const float* x, int64_t rows, bool rounded, const Matrix* w, float* const* y,
              int64_t count);

// y = x w, which takes a gradient back through `Multiply`. Rows of zeros cost nothing here too.
void MultiplyTransposed(const InstructionSet& isa, const float* x, int64_t rows, bool rounded, const Matrix& w,
                        float* y);

// The weights in float32, rounded to the grid.
void Simulate(const InstructionSet& isa, const Matrix& w, Grid grid, float* y);

// The weights in int8 or MXFP4. For MXFP4 the columns are whole groups.
void Quantize(const InstructionSet& isa, const Matrix& w, Format format, uint8_t* codes, uint8_t* scales);

// Each head owns an equal run of w's rows, and its input meets `count` of them from `first`, or their transpose.
// x is [rows, heads, inputs] and y is [rows, heads, outputs].
struct HeadRows {
  int64_t heads, first, count;
};
void MultiplyByHead(const InstructionSet& isa, const float* x, int64_t rows, const Matrix& w, HeadRows part,
                    bool transposed, float* y);

struct Expert {
  Matrix gate, up, down;
  int64_t first, count;  // its choices
};

// A row of x that chose an expert, and the row of the totals that the weighted output is added to.
struct Choices {
  const int32_t *sources, *targets;
  const float* weights;
};

// a tanh(g / a) sigmoid(g) * b tanh(u / b). A cap of 0 means none.
struct Activation {
  float gate_cap, up_cap;
};

// Adds to the totals in the order of the experts, and writes each choice's norm if `norms` is not null.
// With `rounded`, every product's output and the activation are rounded to bf16.
void ApplyExperts(const InstructionSet& isa, const float* x, bool rounded, const Expert* experts, int64_t count,
                  Activation activation, Choices choices, float* totals, float* norms);

// y = gain * x / sqrt(mean(x²) + eps), for each row.
void RmsNorm(const InstructionSet& isa, const float* x, int64_t rows, int64_t width, const float* gain, float eps,
             float* y);

// For each row, a softmax blend of its `filled` entries of bank [depth, rows, width] and of its row of `last`.
// An entry's score is the dot product of `query` with the entry over its root mean square.
void Blend(const InstructionSet& isa, Values bank, int64_t filled, Values last, int64_t rows, int64_t width,
           const float* query, float eps, float* y);

// y = silu of a causal convolution of each channel. `taps` is [channels, count], and its last meets the current token.
// `history` is the count - 1 rows before x.
struct Convolution {
  const float *taps, *history;
  int64_t channels, count;
};
void Convolve(const InstructionSet& isa, const Convolution& convolution, const float* x, int64_t tokens, float* y);

// All but the memory, which is [heads, key_size, value_size], are [tokens, heads, ...].
struct DeltaTerms {
  const float *query, *key, *value, *log_decay, *strength;
  int64_t tokens, heads, key_size, value_size;
};
// The gated delta rule, a token at a time. `before` and `after` may be the same memory, or both null for an empty one.
void DeltaRule(const InstructionSet& isa, const DeltaTerms& terms, const float* before, float* after, float* read);

// Given the gradients of `DeltaRule`'s two results, the others are written.
struct DeltaGradients {
  const float *after, *read;
  float *before, *query, *key, *value, *log_decay, *strength;
};
void DeltaRuleGradient(const InstructionSet& isa, const DeltaTerms& terms, const float* before,
                       const DeltaGradients& gradients);

// Every head attends to the same keys, whose first `value_size` entries are also the values.
struct Attention {
  const float* query;  // [tokens, heads, key_size]
  Values keys;         // [positions, key_size]
  int64_t heads, key_size, value_size;
  // If not null, it is [tokens, most_kept], and a token's keys are those that its row lists, counted from its first.
  const int32_t* kept = nullptr;
  int64_t most_kept = 0;
};
// `spans` has each token's first key and its number of keys. With none it gives zeros. y is [tokens, heads, value_size].
void Attend(const InstructionSet& isa, const Attention& attention, const int32_t* spans, int64_t tokens, float* y);

// A key's score is the sum over heads of weight * max(0, query · key).
struct Indexer {
  const float* query;    // [tokens, heads, size]
  const float* weights;  // [tokens, heads]
  Values keys;           // [positions, size]
  int64_t heads, size;
};
// The places in each token's span of its k best keys, in ascending order. The lower of two equal ones is the better.
// `kept` is [tokens, k]. A token with fewer than k keys gets zeros.
void ChooseKeys(const InstructionSet& isa, const Indexer& indexer, const int32_t* spans, int64_t tokens, int64_t k,
                int32_t* kept);

// Reads `count` floats as fast as memory delivers them.
float SumSquares(const InstructionSet& isa, const float* values, int64_t count);

}  // namespace k3

// Runs products without JAX, for a CPU that only an emulator has. Each request on standard input is four
// int64 (format, rows, columns, tokens), then x, the codes and the scales; y goes to standard output.
#include <cstdio>
#include <vector>

#include "product.h"

struct Serial : k3::Executor {
  void Run(int64_t count, void (*task)(const void*, int64_t), const void* context) const override {
    for (int64_t i = 0; i < count; ++i) task(context, i);
  }
};

template <class T>
std::vector<T> Read(int64_t count) {
  std::vector<T> values(count);
  if (count) values.resize(fread(values.data(), sizeof(T), count, stdin));
  return values;
}

int main() {
  const k3::InstructionSet& isa = *k3::Supported(0);
  fputs(isa.name, stderr);
  for (std::vector<int64_t> sizes; (sizes = Read<int64_t>(4)).size() == 4;) {
    k3::Matrix w = {static_cast<k3::Format>(sizes[0]), nullptr, nullptr, sizes[1], sizes[2]};
    const auto x = Read<float>(sizes[3] * w.columns);
    const auto codes = Read<uint8_t>(k3::CodeBytes(w)), scales = Read<uint8_t>(k3::ScaleBytes(w));
    w.codes = codes.data(), w.scales = scales.data();
    std::vector<float> y(sizes[3] * w.rows);
    k3::Multiply(isa, Serial(), w, x.data(), sizes[3], y.data());
    fwrite(y.data(), sizeof(float), y.size(), stdout);
  }
}

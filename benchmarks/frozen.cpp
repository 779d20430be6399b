// The models of frozen.py as a careful author writes them: fixed sizes, weights laid out for the
// vectors, and exp and tanh without a call, to the accuracy of float.

#include <stdint.h>
#include <string.h>

#include <chrono>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kUnits = 16, kVectors = kUnits / kLanes;
typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

inline Floats exponential(Floats x) {
  x = x > 80.f ? 80.f : x;
  x = x < -80.f ? -80.f : x;
  const Floats shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f, r2 = r * r;
  const Floats high = (1 / 24.f + r * (1 / 120.f)) + r2 * (1 / 720.f);
  const Floats sum = (1 + r) + r2 * ((0.5f + r * (1 / 6.f)) + r2 * high);
  return (Floats)((Ints)sum + ((Ints)shifted << 23));
}

inline Floats sigmoid(Floats x) {
  return 1 / (1 + exponential(-x));
}

inline Floats tangent(Floats x) {
  return 1 - 2 / (1 + exponential(2 * x));
}

// The layout of `laid_out` in frozen.py.
template <int kGates>
struct Weights {
  Floats from_x[kGates][kVectors], x_bias[kGates][kVectors], h_bias[kGates][kVectors];
  Floats from_h[kUnits][kGates][kVectors];
  float out[kUnits], out_bias;

  // Two sums take turns, so that neither waits for its last addition.
  void multiply(const float* h, Floats (&gates)[kGates][kVectors]) const {
    for (int g = 0; g < kGates; ++g) {
      for (int v = 0; v < kVectors; ++v) {
        Floats even = h_bias[g][v], odd = {};
        for (int k = 0; k < kUnits; k += 2) {
          even += h[k] * from_h[k][g][v];
          odd += h[k + 1] * from_h[k + 1][g][v];
        }
        gates[g][v] = even + odd;
      }
    }
  }

  float output(const float* h) const {
    float sum = out_bias;
    for (int k = 0; k < kUnits; ++k) {
      sum += h[k] * out[k];
    }
    return sum;
  }
};

}  // namespace

extern "C" {

int gru(const Weights<3>* w, int64_t length, const float* x, const float* h0, float* y, float* h1) {
  Floats h[kVectors], gates[3][kVectors];
  memcpy(h, h0, sizeof h);
  for (int64_t t = 0; t < length; ++t) {
    w->multiply((float*)h, gates);
    for (int v = 0; v < kVectors; ++v) {
      const auto of_x = [&](int g) { return x[t] * w->from_x[g][v] + w->x_bias[g][v]; };
      const Floats reset = sigmoid(of_x(0) + gates[0][v]), keep = sigmoid(of_x(1) + gates[1][v]);
      const Floats fresh = tangent(of_x(2) + reset * gates[2][v]);
      h[v] = fresh + keep * (h[v] - fresh);
    }
    y[t] = x[t] + w->output((float*)h);
  }
  memcpy(h1, h, sizeof h);
  return 0;
}

// The state is h and then c.
int lstm(const Weights<4>* w, int64_t length, const float* x, const float* s0, float* y,
         float* s1) {
  Floats state[2][kVectors], gates[4][kVectors];
  auto& [h, c] = state;
  memcpy(state, s0, sizeof state);
  for (int64_t t = 0; t < length; ++t) {
    w->multiply((float*)h, gates);
    for (int v = 0; v < kVectors; ++v) {
      const auto gate = [&](int g) {
        return x[t] * w->from_x[g][v] + w->x_bias[g][v] + gates[g][v];
      };
      c[v] = sigmoid(gate(1)) * c[v] + sigmoid(gate(0)) * tangent(gate(2));
      h[v] = sigmoid(gate(3)) * tangent(c[v]);
    }
    y[t] = x[t] + w->output((float*)h);
  }
  memcpy(s1, state, sizeof state);
  return 0;
}

// `w` has the gain, the rate and the mix of each stage.
int diodes(const Floats (*w)[kVectors], int64_t length, const float* x, const float* v0, float* y,
           float* v1) {
  Floats voltage[kVectors];
  memcpy(voltage, v0, sizeof voltage);
  for (int64_t t = 0; t < length; ++t) {
    Floats sum = {};
    for (int n = 0; n < kVectors; ++n) {
      const Floats old = voltage[n], drive = x[t] * w[0][n], rate = w[1][n];
      Floats v = old;
      for (int turn = 0; turn < 3; ++turn) {
        const Floats current = tangent(v);
        v -= (v - old + rate * (v - drive + current)) / (1 + rate * (2 - current * current));
      }
      voltage[n] = v;
      sum += v * w[2][n];
    }
    y[t] = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      y[t] += sum[lane];
    }
  }
  memcpy(v1, voltage, sizeof voltage);
  return 0;
}

// The seconds for one call, of many that each take the state of the one before.
using Model = int(void*, int64_t, const float*, const float*, float*, float*);
double time_calls(Model* model, void* memory, int64_t length, const float* x, float* state,
                  float* y, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t call = 0; call < calls; ++call) {
    model(memory, length, x, state, y, state);
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}
}

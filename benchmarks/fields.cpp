// Five loops of fields.py by hand, forward only. Each takes that problem's parameters and data, and
// returns its objective. The arrays are laid out so that the compiler can use its vectors.

#include <algorithm>
#include <cmath>
#include <complex>

extern "C" double burgers(const float* stencils, const float* velocity) {
  double total = 0;
  for (int flow = 0; flow < 4; ++flow) {
    float u[256], ring[260];
    std::copy_n(velocity + flow * 256, 256, u);
    for (int step = 0; step < 1000; ++step) {
      std::copy_n(u + 254, 2, ring);
      std::copy_n(u, 256, ring + 2);
      std::copy_n(u, 2, ring + 258);
      for (int n = 0; n < 256; ++n) {
        float first = 0, second = 0;
        for (int k = 0; k < 5; ++k) {
          first += stencils[k] * ring[n + k];
          second += stencils[5 + k] * ring[n + k];
        }
        u[n] += 0.02f * (second - u[n] * first);
      }
    }
    for (const float value : u) {
      total += value * value;
    }
  }
  return total / 1024;
}

using Amplitude = std::complex<double>;

extern "C" double qubits(const double* pulse, const Amplitude* rest, const Amplitude* coupling,
                         const Amplitude* ground) {
  Amplitude state[4], middle[4], energy[16];
  std::copy_n(ground, 4, state);
  const auto slope = [&](const Amplitude* at, int row) {
    Amplitude sum = 0;
    for (int k = 0; k < 4; ++k) {
      sum += energy[row * 4 + k] * at[k];
    }
    return Amplitude(sum.imag(), -sum.real());
  };
  for (int step = 0; step < 5000; ++step) {
    for (int n = 0; n < 16; ++n) {
      energy[n] = rest[n] + pulse[step] * coupling[n];
    }
    for (int n = 0; n < 4; ++n) {
      middle[n] = state[n] + 5e-4 * slope(state, n);
    }
    for (int n = 0; n < 4; ++n) {
      state[n] += 1e-3 * slope(middle, n);
    }
  }
  return std::norm(state[1]);
}

extern "C" double fdtd(const float* material, const float* drive) {
  float speed[94][94], ez[96][96] = {}, hx[96][96] = {}, hy[96][96] = {};
  for (int n = 0; n < 94 * 94; ++n) {
    speed[n / 94][n % 94] = 0.3f + 0.2f / (1 + std::exp(-material[n]));
  }
  double total = 0;
  for (int step = 0; step < 400; ++step) {
    for (int r = 0; r < 96; ++r) {
      for (int c = 0; c < 95; ++c) {
        hx[r][c] -= 0.5f * (ez[r][c + 1] - ez[r][c]);
      }
      for (int c = 0; c < 96 && r < 95; ++c) {
        hy[r][c] += 0.5f * (ez[r + 1][c] - ez[r][c]);
      }
    }
    for (int r = 1; r < 95; ++r) {
      for (int c = 1; c < 95; ++c) {
        ez[r][c] += speed[r - 1][c - 1] * (hy[r][c] - hy[r - 1][c] - hx[r][c] + hx[r][c - 1]);
      }
    }
    ez[20][48] += drive[step];
    total += ez[70][48] * ez[70][48];
  }
  return total;
}

extern "C" double orbits(const float* mass, const float* positions, const float* velocities) {
  constexpr int kBodies = 10000, kGroup = 400;
  double total = 0;
  for (int first = 0; first < kBodies; first += kGroup) {
    float x[3][kGroup], v[3][kGroup];
    for (int n = 0; n < 3 * kGroup; ++n) {
      x[n % 3][n / 3] = positions[3 * first + n];
      v[n % 3][n / 3] = velocities[3 * first + n];
    }
    for (int step = 0; step < 100; ++step) {
      for (int n = 0; n < kGroup; ++n) {
        const float square = x[0][n] * x[0][n] + x[1][n] * x[1][n] + x[2][n] * x[2][n] + 0.1f;
        const float pull = 0.01f * *mass / (square * std::sqrt(square));
        for (int axis = 0; axis < 3; ++axis) {
          v[axis][n] -= pull * x[axis][n];
          x[axis][n] += 0.01f * v[axis][n];
        }
      }
    }
    for (int n = 0; n < 3 * kGroup; ++n) {
      total += x[n / kGroup][n % kGroup] * x[n / kGroup][n % kGroup];
    }
  }
  return total / (3 * kBodies);
}

extern "C" double trackers(const double* motion, const double* log_noise, const double* positions) {
  constexpr int kTargets = 1000, kSteps = 200;
  const double a = motion[0], b = motion[1], c = motion[2], d = motion[3];
  const double noise[] = {std::exp(log_noise[0]), std::exp(log_noise[1])};
  double place[kTargets] = {}, speed[kTargets] = {}, cov[4][kTargets] = {}, total = 0;
  std::fill_n(cov[0], kTargets, 1);
  std::fill_n(cov[3], kTargets, 1);
  for (int step = 0; step < kSteps; ++step) {
    for (int n = 0; n < kTargets; ++n) {
      const double m0 = a * place[n] + b * speed[n], m1 = c * place[n] + d * speed[n];
      const double t0 = a * cov[0][n] + b * cov[2][n], t1 = a * cov[1][n] + b * cov[3][n];
      const double t2 = c * cov[0][n] + d * cov[2][n], t3 = c * cov[1][n] + d * cov[3][n];
      const double p0 = t0 * a + t1 * b + noise[0], p1 = t0 * c + t1 * d;
      const double p2 = t2 * a + t3 * b, p3 = t2 * c + t3 * d + noise[1];
      const double variance = p0 + 0.5, surprise = positions[step * kTargets + n] - m0;
      const double g0 = p0 / variance, g1 = p1 / variance;
      place[n] = m0 + g0 * surprise;
      speed[n] = m1 + g1 * surprise;
      cov[0][n] = p0 - g0 * p0;
      cov[1][n] = p1 - g0 * p1;
      cov[2][n] = p2 - g1 * p0;
      cov[3][n] = p3 - g1 * p1;
      total += surprise * surprise / variance + std::log(variance);
    }
  }
  return total / (kTargets * kSteps);
}

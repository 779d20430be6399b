"""Loops from physics, signals and control, in the form of applications.py."""

import numpy as np
from applications import Problem, mean_square

FIELDS = {}


def field(function):
    FIELDS[function.__name__] = function
    return function


@field
def burgers(m):
    """Four flows on a ring of 256 points. The two stencils are learned."""

    def objective(stencils, velocity):
        def advance(u, _):
            derivatives = m.correlate(m.pad(u, 2, wraps=True), stencils)
            first, second = derivatives[:, :1], derivatives[:, 1:]
            return u + 0.02 * (second - u * first), None

        return mean_square(m.scan(advance, velocity, None, 1000)[0])

    stencils = m.given(np.array([[[1, -8, 0, 8, -1]], [[0, 12, -24, 12, 0]]]) / 12, "float32")
    return Problem(objective, [stencils], [m.normal(4, 1, 256, dtype="float32", scale=0.3)])


@field
def heat(m):
    """Diffusion through a plate of 64 by 64 cells, each of its own material."""

    def objective(laplacian, material, temperature):
        def diffuse(u, _):
            curvature = m.correlate(m.pad(u, 1, wraps=False), laplacian)
            return u + 0.1 * m.sigmoid(material) * curvature, None

        return mean_square(m.scan(diffuse, temperature, None, 300)[0])

    laplacian = m.given([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]], "float32")
    material, temperature = (m.normal(*n, 64, 64, dtype="float32") for n in ((), (1, 1)))
    return Problem(objective, [laplacian, material], [temperature])


@field
def qubits(m):
    """The chance of a transition of two qubits under a pulse, by the midpoint rule."""

    def objective(pulse, rest, coupling, ground):
        def evolve(state, amplitude):
            def slope(state):
                return -1j * ((rest + amplitude * coupling) @ state)

            return state + 1e-3 * slope(state + 5e-4 * slope(state)), None

        return m.abs(m.scan(evolve, ground, pulse)[0][1]) ** 2

    halves = m.generator.standard_normal((2, 4, 4, 2)) @ [1, 1j]
    operators = [m.given(half + half.conj().T, "complex128") for half in halves]
    return Problem(objective, [m.normal(5000)], [*operators, m.given(np.eye(4)[0], "complex128")])


@field
def split_step(m):
    """A pulse in a nonlinear fibre, whose dispersion is taken in the frequency domain."""

    def objective(index, frequencies, envelope):
        def propagate(wave, _):
            intensity = wave.real**2 + wave.imag**2
            spectrum = m.fft.fft(wave * m.exp(-0.01j * (index + intensity)))
            return m.fft.ifft(m.exp(-0.01j * frequencies**2) * spectrum), None

        return mean_square(m.scan(propagate, envelope + 0j, None, 500)[0].real)

    data = [m.given(6 * np.fft.fftfreq(256)), m.normal(256, scale=0.3)]
    return Problem(objective, [m.normal(256)], data)


@field
def fdtd(m):
    """Yee's scheme on 96 by 96 cells, with a source and a probe. The material is learned."""

    def objective(material, drive):
        speed = 0.3 + 0.2 * m.sigmoid(material)

        columns, rows, inner = np.s_[:, :-1], np.s_[:-1], np.s_[1:-1, 1:-1]

        def leapfrog(fields, current):
            ez, hx, hy = fields
            hx = m.replaced(hx, columns, hx[:, :-1] - 0.5 * (ez[:, 1:] - ez[:, :-1]))
            hy = m.replaced(hy, rows, hy[:-1] + 0.5 * (ez[1:] - ez[:-1]))
            curl = hy[1:-1, 1:-1] - hy[:-2, 1:-1] - hx[1:-1, 1:-1] + hx[1:-1, :-2]
            ez = m.replaced(ez, inner, ez[1:-1, 1:-1] + speed * curl)
            ez = m.replaced(ez, (20, 48), ez[20, 48] + current)
            return (ez, hx, hy), ez[70, 48]

        return (m.scan(leapfrog, (dark, dark, dark), drive)[1] ** 2).sum()

    dark, drive = m.given(np.zeros((96, 96)), "float32"), np.sin(0.3 * np.arange(400))
    return Problem(objective, [m.normal(94, 94, dtype="float32")], [m.given(drive, "float32")])


@field
def orbits(m):
    """Ten thousand bodies that fall around a softened mass."""

    def objective(mass, positions, velocities):
        def fall(bodies, _):
            position, velocity = bodies
            square = (position * position).sum(-1)[:, None] + 0.1
            velocity = velocity - 0.01 * mass * position / (square * m.sqrt(square))
            return (position + 0.01 * velocity, velocity), None

        return mean_square(m.scan(fall, (positions, velocities), None, 100)[0][0])

    bodies = [m.normal(10_000, 3, dtype="float32") for _ in range(2)]
    return Problem(objective, [m.given(1.0, "float32")], bodies)


@field
def trackers(m):
    """A thousand Kalman filters of position and speed, which see only the position."""

    def objective(motion, log_noise, positions):
        def update(belief, position):
            mean, cov = belief
            mean, cov = mean @ motion.T, motion @ cov @ motion.T + m.diag(m.exp(log_noise))
            variance, surprise = cov[:, 0, 0] + 0.5, position - mean[:, 0]
            gain = cov[:, 0] / variance[:, None]
            belief = mean + gain * surprise[:, None], cov - gain[:, :, None] * cov[:, None, 0]
            return belief, (surprise**2 / variance + m.log(variance)).mean()

        return m.scan(update, prior, positions)[1].mean()

    prior = m.given(np.zeros((1000, 2))), m.given(np.broadcast_to(np.eye(2), (1000, 2, 2)))
    return Problem(objective, [m.given([[1, 0.1], [0, 1]]), m.normal(2)], [m.normal(200, 1000)])


@field
def advantages(m):
    """Discounted sums of 512 episodes, backwards along the second axis."""

    def objective(errors, goes_on):
        def discount(future, step):
            total = step[0] + 0.95 * step[1] * future
            return total, total

        totals = m.scan(discount, 0 * errors[:, 0], (errors.T, goes_on.T), reverse=True)[1]
        return (totals * totals).sum()

    goes_on = m.given(m.generator.random((512, 2048)) > 0.01, "float32")
    return Problem(objective, [], [m.normal(512, 2048, dtype="float32"), goes_on])


@field
def heston(m):
    """4,096 paths of a price whose variance is random too."""

    def objective(model, zeros):
        def trade(state, _):
            key, price, variance = state
            key, common = m.gaussian(key, price)
            key, own = m.gaussian(key, price)
            scale = m.sqrt(0.004 * m.abs(variance) + 1e-6)
            pull, kick = 0.004 * model[0] * (model[1] - variance), 0.8 * own - 0.6 * common
            variance = variance + pull + model[2] * scale * kick
            return (key, price - 0.002 * variance + scale * common, variance), None

        return mean_square(m.scan(trade, (m.first_key(), zeros, zeros + 0.04), None, 250)[0][1])

    model, zeros = m.given([2, 0.09, 0.1], "float32"), m.given(np.zeros(4096), "float32")
    return Problem(objective, [model], [zeros])


heston.tolerance = 0.25  # The frameworks draw different numbers.


@field
def resampling(m):
    """A particle filter with systematic resampling. Its noise is given."""

    def objective(particles, observations, noise, shifts):
        def observe(particles, step):
            observation, kicks, shift = step
            particles = 0.9 * particles + kicks
            weights = m.exp(-0.5 * (particles - observation) ** 2)
            parents = m.searchsorted(m.cumsum(weights, 0) / weights.sum(), comb + shift / 256)
            return particles[m.clip(parents, 0, 255)], m.log(weights.mean())

        return m.scan(observe, particles, (observations, noise, shifts))[1].sum()

    comb, data = m.given(np.arange(256) / 256), [m.normal(256), m.normal(2000), m.normal(2000, 256)]
    return Problem(objective, [], [*data, m.given(m.generator.random(2000))])

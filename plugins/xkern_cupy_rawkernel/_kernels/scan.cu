// Linear and rational recurrences, forward and backward. Both are bound by memory.
//
// A thread holds a run of K steps of one channel, with all Q levels, in registers. The threads of a
// channel cover a tile of consecutive runs. Level by level, they scan their runs' summaries to find
// the state in which each run begins, and then take the steps. Where channels alone fill the device
// a channel has one thread, and nothing is summarised. `walk` takes the tiles.
//
// G, X and S are the types of the gates, inputs and states; C, DG and DX those of the cotangents
// and of the gradients of gates and inputs. If `Packed`, X holds Q inputs and then Q gates at each
// step.
#include "scan_walk.cuh"

// What both passes read: the gates, the inputs and epsilon.
template <class Ring, class W, int Q, int K, bool Packed, Walk How, class G, class X>
struct Inputs {
  using Working = W;
  static constexpr int kOrder = Q, kRun = K, kWidth = Packed ? 2 * Q : 1;
  static constexpr Walk kWalk = How;

  const Addresses& at;
  const Problem& p;
  const Channel channel;
  Stream<G, K, 1, How> gates;
  Stream<X, K, kWidth, How> inputs;
  W epsilon = 0;

  DEVICE Inputs(const Addresses& at, const Problem& p, const Channel& channel, i64 first)
      : at(at),
        p(p),
        channel(channel),
        gates(at.gate, p.gate, channel, first),
        inputs(at.x, p.x, channel, first) {
    if (Q > 1 && p.epsilon.present) epsilon = read(at.epsilon, p.epsilon, 0);
  }

  DEVICE W read(const void* address, const Array& array, int level) const {
    return load_any<W>(address, DType(array.dtype), channel.in(array) + level * array.level);
  }

  DEVICE W link(W below) const {
    return p.epsilon.present ? Ring::template plus<W>(below, epsilon) : below;
  }

  DEVICE void write_end(int level, W state) const {
    store_any(at.end, DType(p.end.dtype), channel.in(p.end) + level * p.end.level, state);
  }
};

template <class Ring, class W, int Q, int K, bool Packed, Walk How, class G, class X, class S>
struct Forward : Inputs<Ring, W, Q, K, Packed, How, G, X> {
  using Base = Inputs<Ring, W, Q, K, Packed, How, G, X>;
  using Carried = Ring;
  static constexpr bool kBackward = false;

  Stream<S, K, Q, How> states;

  DEVICE Forward(const Addresses& at, const Problem& p, const Channel& channel, i64 first)
      : Base(at, p, channel, first), states(at.states, p.states, channel, first) {}

  DEVICE void skip(int steps) {
    this->gates.skip(steps), this->inputs.skip(steps), states.skip(steps);
  }

  // Takes a run's steps. A `phase` below Q stops after that level, and writes nothing.
  template <class Threads>
  DEVICE W take(const Run<K>& run, Threads& team, Map (&carry)[Q], int phase) const {
    W f[K][1], x[K][Base::kWidth], results[K][Q], level[K + 1];
    const auto raw_x = this->inputs.fetch(run);
    if constexpr (!Packed) this->gates.decode(this->gates.fetch(run), f);
    this->inputs.decode(raw_x, x);
#pragma unroll
    for (int j = 0; j < Q; ++j) {
      W gain[K], input[K];
#pragma unroll
      for (int k = 0; k < K; ++k) {
        gain[k] = Packed ? x[k][Packed ? Q + j : 0] : f[k][0];
        input[k] = j ? Ring::times(this->link(level[k]), x[k][j]) : x[k][0];
      }
      if (!run.whole()) run.pad(gain, W(Ring::kOne)), run.pad(input, W(Ring::zero()));
      team.advance(gain, input, carry[j], level);
      if (j == phase) return 0;
#pragma unroll
      for (int k = 0; k < K; ++k) results[k][j] = level[k + 1];
    }
    states.write(run, results);
    if (Packed && run.ends) {
#pragma unroll
      for (int j = 0; j < Q; ++j) this->write_end(j, results[K - 1][j]);
    }
    return 0;
  }
};

// Steps count from the forward pass's last, and levels are taken from the top. What is carried is
// the gradient of the state before a step, which is a real scan in every semiring.
template <class Ring, class W, int Q, int K, bool Packed, Walk How, class G, class X, class S,
          class C, class DG, class DX>
struct Backward : Inputs<Ring, W, Q, K, Packed, How, G, X> {
  using Base = Inputs<Ring, W, Q, K, Packed, How, G, X>;
  using Carried = Real;
  static constexpr bool kBackward = true;
  static constexpr bool kReadsX = Packed || !kSame<Ring, Real>;

  Stream<S, K, Q, How> states;
  Stream<C, K, Q, How> cotangents;
  Stream<DG, K, 1, How> d_gates;
  Stream<DX, K, Base::kWidth, How> d_inputs;

  DEVICE Backward(const Addresses& at, const Problem& p, const Channel& channel, i64 first)
      : Base(at, p, channel, first),
        states(at.states, p.states, channel, first),
        cotangents(at.cotangent, p.cotangent, channel, first),
        d_gates(at.d_gate, p.d_gate, channel, first),
        d_inputs(at.d_x, p.d_x, channel, first) {}

  DEVICE void skip(int steps) {
    this->gates.skip(steps), this->inputs.skip(steps), states.skip(steps);
    cotangents.skip(steps), d_gates.skip(steps), d_inputs.skip(steps);
  }

  DEVICE void prefetch(int steps) const {
    this->gates.prefetch(steps);
    if (kReadsX) this->inputs.prefetch(steps);
    if (this->p.cotangent.present) cotangents.prefetch(steps);
    states.prefetch(steps);
  }

  // Returns the run's part of the gradient that is summed over time.
  template <class Threads>
  DEVICE W take(const Run<K>& run, Threads& team, Map (&carry)[Q], int phase) const {
    const Problem& p = this->p;
    W f[K][1], x[K][Base::kWidth] = {}, previous[K][Q], seed[K][Q];
    {
      const auto raw_seed = cotangents.fetch(run, p.cotangent.present);
      const auto raw_states = states.fetch(run);
      const auto raw_x = this->inputs.fetch(run, kReadsX);
      const auto raw_f = this->gates.fetch(run, !Packed);
      S beyond[Q] = {};
#pragma unroll
      for (int j = 0; j < Q; ++j) {
        if (run.valid && !run.ends) beyond[j] = states.beyond(j);
      }
      W after[K][Q];
      cotangents.decode(raw_seed, seed);
      states.decode(raw_states, after);
      this->inputs.decode(raw_x, x);
      this->gates.decode(raw_f, f);
#pragma unroll
      for (int i = 0; i < K * Q; ++i) {
        const int k = i / Q, j = i % Q;
        previous[k][j] = k + 1 < K ? after[(k + 1) % K][j] : convert<W>(beyond[j]);
      }
    }
    if (run.ends) {
#pragma unroll
      for (int j = 0; j < Q; ++j) {
        const W initial =
            p.initial.present ? this->read(this->at.initial, p.initial, j) : Ring::zero();
#pragma unroll
        for (int k = 0; k < K; ++k) previous[k][j] = run.has(k + 1) ? previous[k][j] : initial;
      }
    }

    W d_f[K][1], d_x[K][Base::kWidth], from_above[K] = {}, ending[Q], total = 0;
#pragma unroll
    for (int j = Q - 1; j >= 0; --j) {
      W gain[K], input[K], link[K], carried[K + 1];
      Shares<W> shares[K];
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const W gate = Packed ? x[k][Packed ? Q + j : 0] : f[k][0];
        if (j) link[k] = this->link(previous[k][j - 1]);
        const W term = j ? Ring::times(link[k], x[k][j]) : x[k][0];
        shares[k] = Ring::shares(Ring::times(gate, previous[k][j]), term);
        gain[k] = Ring::through(shares[k].first, gate);
        input[k] = gain[k] * seed[k][j] + from_above[k];
      }
      if (!run.whole()) run.pad(gain, W(1)), run.pad(input, W(0));
      team.advance(gain, input, carry[Q - 1 - j], carried);
      if (Q - 1 - j == phase) return 0;
      ending[j] = carried[K];
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const W whole = seed[k][j] + carried[k], added = whole * shares[k].second;
        const W of_gate = Ring::through(whole * shares[k].first, previous[k][j]);
        (Packed ? d_x[k][Packed ? Q + j : 0] : d_f[k][0]) = of_gate;
        d_x[k][j] = j ? Ring::through(added, link[k]) : added;
        if (j) from_above[k] = Ring::through(added, x[k][j]);
        if (j && p.epsilon.present) {
          const Shares<W> split = Ring::shares(previous[k][j - 1], this->epsilon);
          if (run.has(k)) total += from_above[k] * split.second;
          from_above[k] *= split.first;
        }
      }
    }
    d_inputs.write(run, d_x);
    if (!Packed && p.d_gate.present) {
      d_gates.write(run, d_f);
    } else if (!Packed) {
#pragma unroll
      for (int k = 0; k < K; ++k) total += run.has(k) ? d_f[k][0] : 0;
    }
    if (run.ends) {
#pragma unroll
      for (int j = 0; j < Q; ++j) this->write_end(j, ending[j]);
    }
    return total;
  }
};

// Blocks that share their channels' time and still read it once. They take its tiles in turns. Each
// posts the summary of its tile, and appends to its state those of the tiles since its last one.
// The order of that is fixed, so results do not depend on which block is ahead.
#pragma once

#include "scan_block.cuh"

#ifdef XKERN_EMULATED
inline void let_others_run() { emulator::pass_turn(); }
inline void __threadfence() {}
#else
DEVICE void let_others_run() {}
#endif

// A team that is a whole block, and is one of `parts` neighbouring blocks with the same channels.
//
// They share boards, each with a map for every block and channel. A map is posted as four words,
// which each hold 32 of its bits and a tag, so it needs no fence. The Q levels of four rounds have
// boards of their own: a block that posts has seen every other block's post of two rounds before,
// so none still reads the round before that. One more board is for the totals.
template <class Ring, class W, int Q>
class Relay : public Team<Ring, W> {
  static constexpr int kWords = 4, kTurning = 4 * Q;

 public:
  DEVICE Relay(const Team<Ring, W>& block, void* scratch, int parts, int part, int slot)
      : Team<Ring, W>(block), parts_(parts), part_(part), slot_(slot) {
    boards_ = static_cast<u64*>(scratch) + (threadIdx.x & (this->lanes_ - 1)) +
              (blockIdx.x - part) * this->lanes_ * kWords * (kTurning + 1);
  }

  template <int K>
  DEVICE void advance(const W (&gain)[K], const W (&input)[K], Map& carry, W (&states)[K + 1]) {
    states[0] = W(carry.value);
    if (!this->alone()) {
      Map tile = identity<Ring>();
      const Map within = this->append(summary<Ring>(gain, input), tile);
      ++tag_;
      if (slot_ == 0) post(tag_ % kTurning, tag_, tile);
      // The blocks after this one took their tiles in the last round, if there was one.
      gather<Ring>(tag_ > Q ? part_ + 1 - parts_ : 0, part_, carry, [&](int part) {
        const u32 tag = part < 0 ? tag_ - Q : tag_;
        return await(tag % kTurning, tag, part < 0 ? part + parts_ : part);
      });
      states[0] = W(this->template join<Ring>(carry, within).value);
      carry = this->template join<Ring>(carry, tile);
    }
    this->take_steps(gain, input, carry, states);
  }

  // Gives the first block the sum of all totals. The block calls it after a barrier that follows
  // its writes, and the fences put those before whatever the first block writes after its next one.
  DEVICE double finish(double total) {
    Map sum = {1, total};
    if (part_ == 0) {
      gather<Real>(1, parts_, sum, [&](int part) { return await(kTurning, 1, part); });
      __threadfence();
    } else if (slot_ == 0) {
      __threadfence();
      post(kTurning, 1, sum);
    }
    return sum.value;
  }

 private:
  DEVICE volatile u64& word(int board, int n, int part) const {
    return boards_[((board * kWords + n) * parts_ + part) * this->lanes_];
  }

  DEVICE void post(int board, u32 tag, Map map) const {
    const int bits[] = {__double2hiint(map.gain), __double2loint(map.gain),
                        __double2hiint(map.value), __double2loint(map.value)};
#pragma unroll
    for (int n = 0; n < kWords; ++n) word(board, n, part_) = u64(tag) << 32 | u32(bits[n]);
  }

  DEVICE Map await(int board, u32 tag, int part) const {
    while (true) {
      int bits[kWords];
      bool posted = true;
#pragma unroll
      for (int n = 0; n < kWords; ++n) {
        const u64 found = word(board, n, part);
        bits[n] = int(found), posted &= u32(found >> 32) == tag;
      }
      if (posted) return {__hiloint2double(bits[0], bits[1]), __hiloint2double(bits[2], bits[3])};
      let_others_run();
    }
  }

  // Appends to `running` the maps that `get` gives from `first` to `stop`.
  template <class R, class Get>
  DEVICE void gather(int first, int stop, Map& running, Get get) {
    const int each = ((stop - first) * this->lanes_ + kScanThreads - 1) / kScanThreads;
    first += slot_ * each;
    Map own = identity<R>();
#pragma unroll 1
    for (int n = first; n < min(stop, first + each); ++n) own = this->template join<R>(own, get(n));
    this->template append<R>(own, running);
  }

  const int parts_, part_, slot_;
  u32 tag_ = 0;
  volatile u64* boards_;
};

// No tag is 0.
template <class Word>
__global__ void clear_boards(Word* boards, i64 count) {
  const i64 n = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (n < count) boards[n] = 0;
}

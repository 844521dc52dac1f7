// A depthwise causal convolution, either followed by SiLU or between two gates. A work item is up to BLOCK
// channels of one sequence.
#include "pool.h"
#include "sequences.h"
#include "simd.h"

enum { BLOCK = 768 };

struct causal_conv {
    struct sequences sequences;
    struct rows x;
    struct rows in_gate, out_gate;  // factors of the input and the output; with NULL data, SiLU applies
    float *out;                     // [rows][channels]
    const float *taps;              // [width][channels]
    const float *bias;              // [channels], or NULL
    void *state;                    // [slots][width - 1][channels], in bf16 or fp32
    long slot_stride, state_is_bf16, width, channels;
};
EXPORT_SIZE(causal_conv);

static void convolve(const void *job, long item, struct thread *thread) {
    const struct causal_conv c = *(const struct causal_conv *)job;
    long blocks = ceil_div(c.channels, BLOCK), s = item / blocks;
    long first = item % blocks * BLOCK, count = least(BLOCK, c.channels - first);
    long start = c.sequences.starts[s], length = c.sequences.starts[s + 1] - start;
    if (!length) return;
    long past = c.width - 1, slot = c.sequences.slots[s] * c.slot_stride + first;
    bf16 *state16 = (bf16 *)c.state + slot;
    float *state32 = (float *)c.state + slot;
    // Input j, counted from the oldest input in the state, is in row j % width.
    float (*ring)[BLOCK] = thread->scratch;

    for (long j = 0; j < past; j++)
        if (c.sequences.fresh[s])
            memset(ring[j], 0, sizeof ring[j]);
        else if (c.state_is_bf16)
            for (long i = 0; i < count; i++) ring[j][i] = widen(state16[j * c.channels + i]);
        else
            memcpy(ring[j], state32 + j * c.channels, count * sizeof(float));

    for (long t = 0; t < length; t++) {
        const float *x = row_of(c.x, start + t) + first;
        float *out = c.out + (start + t) * c.channels + first, *newest = ring[(t + past) % c.width];
        const float *out_gate = c.out_gate.data ? row_of(c.out_gate, start + t) + first : NULL;
        if (c.in_gate.data) {
            const float *in_gate = row_of(c.in_gate, start + t) + first;
            for (long i = 0; i < count; i++) newest[i] = in_gate[i] * x[i];
            if (c.state_is_bf16)
                for (long i = 0; i < count; i++) newest[i] = widen(narrow(newest[i]));
        } else if (c.state_is_bf16)
            for (long i = 0; i < count; i++) newest[i] = widen(narrow(x[i]));
        else
            memcpy(newest, x, count * sizeof(float));
        for (long i = 0, oldest = t % c.width; i < count; i += LANES) {
            prefetch(x + c.x.stride + i);
            prefetch(out + c.channels + i);
            vec sum = c.bias ? load_part(c.bias + first + i, count - i) : splat(0);
            for (long w = 0, j = oldest; w < c.width; w++, j = j == past ? 0 : j + 1)
                sum =
                    fmadd(load_part(c.taps + w * c.channels + first + i, count - i), load(ring[j] + i), sum);
            store_part(out + i, out_gate ? sum * load_part(out_gate + i, count - i) : silu(sum), count - i);
        }
    }

    if (is_trial(c.sequences, s)) return;
    for (long j = 0; j < past; j++) {
        const float *kept = ring[(length + j) % c.width];
        if (c.state_is_bf16)
            for (long i = 0; i < count; i++) state16[j * c.channels + i] = narrow(kept[i]);
        else
            memcpy(state32 + j * c.channels, kept, count * sizeof(float));
    }
}

EXPORT void causal_conv(struct pool *pool, const struct causal_conv *c) {
    long items = c->sequences.count * ceil_div(c->channels, BLOCK);
    pool->run(pool, convolve, c, items, c->width * BLOCK * sizeof(float));
}

/* All statistics of a block, in chunks that stay in the first-level cache. */

enum { CHUNK = 4096, LANES = 32 };

/* The mean is pivot + offset, which keeps the digits that one double would lose. */
typedef struct { double count, pivot, offset, deviation, squares; } Moments;
typedef struct { double sum, squares; } Sums;
typedef struct {
    long long nan, posinf, neginf, zeros, subnormal;
    double low, high;           /* of a float type */
    uint64_t low_int, high_int; /* of an integer type, in two's complement */
    Moments moments;
} Scan;

/* Half the sums are computed as x * 1 + sum on the CPU's multiply-add units, since the conversions need its adders.
   `volatile` keeps the compiler from removing the multiplication. */
static volatile const double unity = 1;

/* A fixed number of lanes gives the same order of additions, and so the same sum, for any vector width N. Four
   vectors of lanes fit in the registers, so a narrow CPU goes over the values several times. Meanwhile the memory at
   `ahead` is fetched, `pace` bytes for each value. */
#define DEFINE_SUMS(T, N, TARGET) \
    TARGET static Sums sums_##T##_##N(const T *x, int n, const char *ahead, int pace) { \
        typedef double Vector __attribute__((vector_size(8 * N))); \
        Vector sums[LANES / N], squares[LANES / N]; \
        for (int first = 0; first < LANES / N; first += 4) { \
            Vector sum[4] = {0}, square[4] = {0}, one = sum[0] + unity; \
            for (const T *at = x + first * N, *end = at + n / LANES * LANES; at < end; at += LANES, ahead += 4 * N * pace) { \
                __builtin_prefetch(ahead); \
                if (N == 8) __builtin_prefetch(ahead + 2 * N * pace); \
                for (int k = 0; k < 4; k++) { \
                    Vector value = {FIRST_##N((at + k * N))}; \
                    sum[k] = k % 2 ? sum[k] + value : (Vector)MULTIPLY_ADD_##N(value, one, sum[k]); \
                    /* A float's square is exact as a double, so fusing changes no bit. */ \
                    if (sizeof(T) == 4) square[k] = MULTIPLY_ADD_##N(value, value, square[k]); \
                    else square[k] += value * value; \
                } \
            } \
            for (int k = 0; k < 4; k++) sums[first + k] = sum[k], squares[first + k] = square[k]; \
        } \
        Sums total = {0, 0}; \
        for (int i = n - n % LANES; i < n; i++) total.sum += x[i], total.squares += (double)x[i] * x[i]; \
        for (int half = LANES / N / 2; half; half /= 2) \
            for (int k = 0; k < half; k++) sums[k] += sums[k + half], squares[k] += squares[k + half]; \
        for (int half = N / 2; half; half /= 2) \
            for (int j = 0; j < half; j++) sums[0][j] += sums[0][j + half], squares[0][j] += squares[0][j + half]; \
        total.sum += sums[0][0], total.squares += squares[0][0]; \
        return total; \
    }
#if defined(__x86_64__)
#define MULTIPLY_ADD_4 _mm256_fmadd_pd
#define MULTIPLY_ADD_8 _mm512_fmadd_pd
#else
#define MULTIPLY_ADD_4 MULTIPLY_ADD_2
#define MULTIPLY_ADD_8 MULTIPLY_ADD_2
#endif
#define MULTIPLY_ADD_2(a, b, c) (a * b + c)
#define FIRST_2(p) p[0], p[1]
#define FIRST_4(p) FIRST_2(p), p[2], p[3]
#define FIRST_8(p) FIRST_4(p), p[4], p[5], p[6], p[7]
#define DEFINE_ALL_SUMS(T) \
    DEFINE_SUMS(T, 2, ) DEFINE_SUMS(T, 4, AVX2) DEFINE_SUMS(T, 8, AVX512) \
    KERNEL Sums sums_fetching_##T(const T *x, int n, const void *ahead, int pace) { \
        return (level == 2 ? sums_##T##_8 : level == 1 ? sums_##T##_4 : sums_##T##_2)(x, n, ahead, pace); \
    } \
    KERNEL Sums sums_##T(const T *x, int n) { return sums_fetching_##T(x, n, x, 0); }
DEFINE_ALL_SUMS(f32)
DEFINE_ALL_SUMS(f64)

KERNEL Moments moments_about(double pivot, double rest, Sums centred, double squares, int count) {
    double mean = centred.sum / count;
    return (Moments){count, pivot, rest + mean, MAX(centred.squares - centred.sum * mean, 0), squares};
}

/* Whether the mean is so much larger than the spread (16 times) that the variance has lost digits. The chunk is
   then summed again with its minimum subtracted. */
KERNEL int cancels(Moments m) { return m.deviation * 256 < m.squares; }

KERNEL void merge(Moments *into, Moments m) {
    if (!into->count) { *into = m; return; }
    double gap = (m.pivot - into->pivot) + (m.offset - into->offset), share = m.count / (into->count + m.count);
    into->offset += gap * share;
    into->deviation += m.deviation + gap * gap * into->count * share;
    into->squares += m.squares;
    into->count += m.count;
}

/* A narrow float shifted into a float32 is its value times 2^(bias - 127), subnormals included. */
#define SHIFTED(b, W) as_float(((uint32_t)(int32_t)(int##W##_t)(b) << shift) & keep)
#define VALUE_8(b) (SHIFTED(b, 8) * unit)
#define VALUE_16(b) (SHIFTED(b, 16) * unit)
#define VALUE_32(b) ((double)as_float(b))
#define VALUE_64(b) as_double(b)

#define TAKE_EXTREMES(value, top, signed_top, least) \
    { U b = value, size = b & magnitude; top = MAX(top, b), signed_top = MAX(signed_top, (S)b), least = MIN(least, size); }
#define COUNT_SMALL(value, zeros, small) { S size = value & magnitude; zeros += size == 0, small += size < (S)normal; }

/* Fills `out` with narrow floats as SHIFTED gives them, in any order. Taking them from words needs no shuffles. */
KERNEL void shift_into_floats(const void *x, int n, int bits, int shift, uint32_t keep, float *restrict out) {
    const int per_word = 32 / bits, words = n / per_word, back = 32 - bits - shift;
    if (bits == 16 && !back) /* bfloat16 */
#pragma GCC unroll 4
        for (int i = 0; i < words; i++) out[i] = as_float(((const u32 *)x)[i] << 16), out[words + i] = as_float(((const u32 *)x)[i] & keep);
    else
        for (int k = 0; k < per_word; k++)
#pragma GCC unroll 4
            for (int i = 0; i < words; i++)
                out[k * words + i] = as_float((uint32_t)((int32_t)(((const u32 *)x)[i] << k * bits) >> back) & keep);
    for (int i = words * per_word; i < n; i++) out[i] = bits == 8 ? SHIFTED(((const u8 *)x)[i], 8) : SHIFTED(((const u16 *)x)[i], 16);
}

/* Returns whether the chunk held a NaN or Inf. `suspect` skips the fast first attempt, which assumes none. */
#define DEFINE_SCAN_FLOAT(W, Count) \
    KERNEL int scan_float##W(const u##W *x, int n, const Layout *layout, double unit, int suspect, Scan *out) { \
        typedef uint##W##_t U; \
        typedef int##W##_t S; \
        const U sign = (U)1 << (W - 1), magnitude = sign - 1, largest = layout->largest; \
        const U normal = (U)1 << layout->mantissa, inf = layout->inf, negative_inf = inf | sign; \
        const int fnuz = W == 8 && nan_is_negative_zero(layout), shift = W < 32 ? 23 - layout->mantissa : 0; \
        const U odd_nan = fnuz ? sign : magnitude; \
        const uint32_t keep = 1u << 31 | (uint32_t)magnitude << shift; \
        U cleaned[CHUNK], top = 0, bottom = (U)-1; \
        S signed_top = (S)sign; \
        Count zeros = 0, small = 0, bad = 0, posinf = 0, neginf = 0; \
        const u##W *finite = x; \
        if (!suspect && !fnuz) { \
            /* Each lane has its own results, so that no step waits for the one before. */ \
            enum { WIDE = MAX(1024 / W, 32) }; \
            const int whole = n - n % WIDE; \
            U tops[WIDE] = {0}, leasts[WIDE], least = (U)-1; \
            S signed_tops[WIDE]; \
            for (int k = 0; k < WIDE; k++) leasts[k] = least, signed_tops[k] = signed_top; \
            for (int i = 0; i < whole; i += WIDE) \
                for (int k = 0; k < WIDE; k++) TAKE_EXTREMES(x[i + k], tops[k], signed_tops[k], leasts[k]) \
            for (int k = 0; k < WIDE; k++) \
                top = MAX(top, tops[k]), signed_top = MAX(signed_top, signed_tops[k]), least = MIN(least, leasts[k]); \
            for (int i = whole; i < n; i++) TAKE_EXTREMES(x[i], top, signed_top, least) \
            bottom = least | (signed_top & sign); /* It is used only if all values have one sign. */ \
            suspect = (top & magnitude) > largest || signed_top > (S)largest; \
            if (least < normal && !suspect) { \
                U zero_counts[WIDE] = {0}, small_counts[WIDE] = {0}; \
                for (int i = 0; i < whole; i += WIDE) \
                    for (int k = 0; k < WIDE; k++) COUNT_SMALL(x[i + k], zero_counts[k], small_counts[k]) \
                for (int k = 0; k < WIDE; k++) zeros += zero_counts[k], small += small_counts[k]; \
                for (int i = whole; i < n; i++) COUNT_SMALL(x[i], zeros, small) \
            } \
        } \
        if (suspect || fnuz) { \
            top = zeros = small = 0, bottom = (U)-1, signed_top = (S)sign, finite = cleaned; \
            for (int i = 0; i < n; i++) { \
                U b = x[i], size = b & magnitude, mask = -(U)((size > largest) | (W == 8 && b == odd_nan)); \
                U kept = cleaned[i] = b & ~mask, raised = b | mask; \
                S lowered = kept | (mask & sign); \
                top = MAX(top, kept), bottom = MIN(bottom, raised), signed_top = MAX(signed_top, lowered); \
                size = kept & magnitude; \
                zeros += size == 0, small += size < normal, bad += mask & 1; \
                posinf += b == inf, neginf += b == negative_inf; \
            } \
            if (!inf) posinf = neginf = 0; \
        } \
        out->nan += bad - posinf - neginf, out->posinf += posinf, out->neginf += neginf; \
        out->zeros += zeros - bad, out->subnormal += small - zeros; \
        int count = n - (int)bad; \
        if (!count) return 1; \
        /* Bit patterns sort by magnitude, so their extremes give those of the values. */ \
        double low = VALUE_##W(top & sign ? top : bottom), high = VALUE_##W(signed_top < 0 ? bottom : (U)signed_top); \
        out->low = MIN(out->low, low), out->high = MAX(out->high, high); \
        Sums sums; \
        if (W < 32) { \
            _Alignas(64) float shifted[CHUNK]; \
            shift_into_floats(finite, n, W, shift, keep, shifted); \
            sums = sums_fetching_f32(shifted, n, x + n, W / 8), sums.sum *= unit, sums.squares *= unit * unit; \
        } else if (W == 32) sums = sums_fetching_f32((const f32 *)finite, n, x + n, 4); \
        else sums = sums_fetching_f64((const f64 *)finite, n, x + n, 8); \
        Moments moments = moments_about(0, 0, sums, sums.squares, count); \
        if (low == high) moments = (Moments){count, low, 0, 0, sums.squares}; \
        else if (cancels(moments)) { \
            double centred[CHUNK]; \
            for (int i = 0; i < n; i++) centred[i] = x[i] == finite[i] ? VALUE_##W(x[i]) - low : 0; \
            moments = moments_about(low, 0, sums_f64(centred, n), sums.squares, count); \
        } \
        merge(&out->moments, moments); \
        return bad != 0; \
    }
DEFINE_SCAN_FLOAT(8, uint16_t)
DEFINE_SCAN_FLOAT(16, uint16_t)
DEFINE_SCAN_FLOAT(32, uint32_t)
DEFINE_SCAN_FLOAT(64, uint64_t)

#define DEFINE_SCAN_INT(T, Wide) \
    KERNEL void scan_##T(const T *x, int n, Scan *out) { \
        T low = x[0], high = x[0]; \
        int zeros = 0; \
        double values[CHUNK]; \
        for (int i = 0; i < n; i++) \
            low = MIN(low, x[i]), high = MAX(high, x[i]), zeros += x[i] == 0, values[i] = (double)x[i]; \
        out->zeros += zeros; \
        if (!out->moments.count || low < (Wide)out->low_int) out->low_int = (Wide)low; \
        if (!out->moments.count || high > (Wide)out->high_int) out->high_int = (Wide)high; \
        Sums sums = sums_f64(values, n); \
        Moments moments = moments_about(0, 0, sums, sums.squares, n); \
        if (cancels(moments)) { \
            /* Without its last 11 bits, a 64-bit integer is exact as a double. */ \
            int rest = low & 2047; \
            for (int i = 0; i < n; i++) values[i] = (double)((uint64_t)x[i] - (uint64_t)low); \
            moments = moments_about((double)((Wide)low - rest), rest, sums_f64(values, n), sums.squares, n); \
        } \
        merge(&out->moments, moments); \
    }
DEFINE_SCAN_INT(i8, int64_t) DEFINE_SCAN_INT(u8, uint64_t)
DEFINE_SCAN_INT(i16, int64_t) DEFINE_SCAN_INT(u16, uint64_t)
DEFINE_SCAN_INT(i32, int64_t) DEFINE_SCAN_INT(u32, uint64_t)
DEFINE_SCAN_INT(i64, int64_t) DEFINE_SCAN_INT(u64, uint64_t)

KERNEL void scan(const char *data, size_t count, const Layout *layout, Scan *out) {
    *out = (Scan){.low = INFINITY, .high = -INFINITY};
    const double unit = ldexp(1, 127 - layout->bias);
    int suspect = 0;
    for (size_t done = 0; done < count; done += CHUNK) {
        const void *x = data + done * item_size(layout);
        int n = (int)MIN(count - done, CHUNK);
#define SCAN_WIDTH(W) \
        if (layout->bits == W) { \
            if (layout->kind == 'f') suspect = scan_float##W(x, n, layout, unit, suspect, out); \
            else if (layout->kind == 'i') scan_i##W(x, n, out); \
            else scan_u##W(x, n, out); \
        }
        SCAN_WIDTH(8) SCAN_WIDTH(16) SCAN_WIDTH(32) SCAN_WIDTH(64)
    }
}

/* Moving values between layouts. */
#include <unistd.h>

KERNEL void interleave(const u8 *restrict planes, u8 *restrict out, size_t count, int size) {
    for (size_t i = 0; i < count; i++)
        for (int byte = 0; byte < size; byte++) out[i * size + byte] = planes[byte * count + i];
}

/* Undoes HDF5's shuffle filter. Only a constant size is vectorised. */
KERNEL void unshuffle(const u8 *planes, u8 *out, size_t count, int size) {
    if (size == 2) interleave(planes, out, count, 2);
    else if (size == 4) interleave(planes, out, count, 4);
    else if (size == 8) interleave(planes, out, count, 8);
    else interleave(planes, out, count, size);
}

/* Square by square, through a buffer, so that every cache line is used whole, whatever the strides. */
KERNEL void transpose_items(const char *restrict x, char *restrict out, size_t rows, size_t width, int size) {
    enum { SIDE = 32, WIDEST = 16 };
    char square[SIDE][SIDE * WIDEST];
    for (size_t top = 0; top < rows; top += SIDE)
        for (size_t left = 0; left < width; left += SIDE) {
            const size_t down = MIN(rows - top, SIDE), across = MIN(width - left, SIDE);
            for (size_t i = 0; i < down; i++)
                for (size_t j = 0; j < across; j++) memcpy(square[j] + i * size, x + ((top + i) * width + left + j) * size, size);
            for (size_t j = 0; j < across; j++) memcpy(out + ((left + j) * rows + top) * size, square[j], down * size);
        }
}

/* For items of up to 16 bytes. */
KERNEL void transpose(const char *x, char *out, size_t rows, size_t width, int size) {
    if (size == 2) transpose_items(x, out, rows, width, 2);
    else if (size == 4) transpose_items(x, out, rows, width, 4);
    else if (size == 8) transpose_items(x, out, rows, width, 8);
    else transpose_items(x, out, rows, width, size);
}

/* Reads a run of `size` bytes at each offset. Returns how many were read whole. */
static size_t gather(int descriptor, const i64 *offsets, size_t count, char *out, size_t size) {
    size_t done = 0;
    while (done < count && pread(descriptor, out + done * size, size, offsets[done]) == (ssize_t)size) done++;
    return done;
}

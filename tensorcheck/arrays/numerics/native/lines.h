/* The sum of squares of each row and each column of a float32 matrix. */

KERNEL void line_squares(const f32 *x, size_t rows, size_t width, f64 *restrict of_rows, f64 *restrict of_columns) {
    enum { WAYS = 16 }; /* Separate sums, which the compiler keeps in vectors. */
    memset(of_columns, 0, width * sizeof(f64));
    for (size_t row = 0; row < rows; row++, x += width) {
        double sums[WAYS] = {0};
        for (size_t done = 0; done < width; done += WAYS)
            for (size_t i = 0; i < MIN(width - done, WAYS); i++) {
                const double square = (double)x[done + i] * x[done + i];
                sums[i] += square, of_columns[done + i] += square;
            }
        of_rows[row] = 0;
        for (int i = 0; i < WAYS; i++) of_rows[row] += sums[i];
    }
}
